"""Asks for the ranks' stacks, on behalf of `tracker stacks`."""

import asyncio
import contextlib
import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from tracker.core import queries
from tracker.server.runtime import JobRuntime
from tracker_proto.errors import ProtocolError
from tracker_proto.v1 import tracker_pb2 as pb

_FIRST_REQUEST = 2**32  # Above the core's own.
_NO_STACK = {
    pb.Activity.STOPPED: "stopped by a signal; py-spy (the extra [spy]) could show where",
    pb.Activity.SILENT: "in native code that holds the GIL; py-spy (the extra [spy]) could show where",
}


@dataclass
class _Poll:
    unanswered: dict[str, queries.Seated] = field(default_factory=dict)
    answers: dict[int, pb.Activity] = field(default_factory=dict)
    complete: asyncio.Event = field(default_factory=asyncio.Event)


class Stacks:
    def __init__(self) -> None:
        self._polls: dict[int, _Poll] = {}
        self._numbers = itertools.count(_FIRST_REQUEST)

    async def collect(self, runtime: JobRuntime, ranks: Sequence[int], timeout: float) -> list[pb.StackGroup]:
        job, size = runtime.job, queries.group_size(runtime.job)
        if (queries.ending(job) or not size) and (last := queries.last_stacks(job)):
            return [group for group in last if not ranks or set(ranks) & set(group.ranks)]
        if not size:
            raise ProtocolError("no group has formed yet; `tracker status` shows who is missing")
        if ranks and max(ranks) >= size:
            raise ProtocolError(f"there is no rank {max(ranks)} in a group of {size}")
        number, poll, wanted = next(self._numbers), _Poll(), sorted(set(ranks)) or range(size)
        self._polls[number] = poll
        try:
            asked = self._ask(runtime, number, wanted)
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(poll.complete.wait(), timeout if poll.unanswered else 0)
        finally:
            del self._polls[number]
        excuses: defaultdict[str, list[int]] = defaultdict(list)
        for rank in wanted:
            if answer := poll.answers.get(rank):
                if not answer.stack:
                    excuses[_NO_STACK.get(answer.state, "runs no Python that can be read")].append(rank)
            elif rank in asked:
                excuses[f"no answer in {timeout:g} s: frozen, or in native code that holds the GIL"].append(rank)
            else:
                excuses[_why_unasked(runtime, rank)].append(rank)
        return [
            *queries.group_stacks(poll.answers),
            *(pb.StackGroup(ranks=who, text=why) for why, who in excuses.items()),
        ]

    def hear(self, member_id: str, seen: pb.Seen) -> None:
        if not ((poll := self._polls.get(seen.request)) and (member := poll.unanswered.get(member_id))):
            return
        for activity in seen.seats:
            rank = member.ranks.start + activity.seat
            if rank in member.ranks and not poll.answers.get(rank, pb.Activity()).stack:
                poll.answers[rank] = activity
        if not seen.more:
            del poll.unanswered[member_id]
            if not poll.unanswered:
                poll.complete.set()

    def _ask(self, runtime: JobRuntime, number: int, ranks: Sequence[int]) -> set[int]:
        seats: defaultdict[tuple[queries.Seated, bool], list[int]] = defaultdict(list)
        for rank in ranks:
            for source in queries.stack_sources(runtime.job, rank):
                seats[source].append(rank - source[0].ranks.start)
        asked: set[int] = set()
        for (member, takes_look), some in seats.items():
            if recipient := runtime.engine.recipients.get(member.id):
                request = (
                    pb.Down(look=pb.Look(request=number, seats=some)) if takes_look else pb.Down(stack_request=number)
                )
                recipient.deliver(request, request.SerializeToString())
                self._polls[number].unanswered[member.id] = member
                asked.update(member.ranks.start + seat for seat in some)
        return asked


def _why_unasked(runtime: JobRuntime, rank: int) -> str:
    speaker = queries.speaker(runtime.job, rank)
    if not speaker or queries.has_ended(runtime.job, rank):
        return "has left the group"
    if speaker.role == pb.Join.XGBOOST:
        return "speaks only XGBoost's protocol"
    is_connected = speaker.id in runtime.engine.recipients
    return "has not called bootstrap(), and its launcher is too old to look" if is_connected else "not connected"
