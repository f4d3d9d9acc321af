"""Asks workers for their stacks, and groups the ranks whose stacks are alike."""

import asyncio
import contextlib
import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from tracker.core.generation import Generation
from tracker.core.members import OPEN
from tracker.server.term import Term
from tracker_proto import limits
from tracker_proto.text import cut_middle
from tracker_proto.v1 import tracker_pb2 as pb


@dataclass
class _Poll:
    unanswered: dict[str, int] = field(default_factory=dict)
    ranks_by_text: defaultdict[str, list[int]] = field(default_factory=lambda: defaultdict(list))
    complete: asyncio.Event = field(default_factory=asyncio.Event)


class Stacks:
    def __init__(self) -> None:
        self._polls: dict[int, _Poll] = {}
        self._numbers = itertools.count(1)

    async def collect(self, term: Term, ranks: Sequence[int], timeout: float) -> list[pb.StackGroup]:
        if not (group := term.job.group):
            raise ValueError("no group has formed yet; `tracker status` shows who is missing")
        if ranks and max(ranks) >= len(group.owner_of):
            raise ValueError(f"there is no rank {max(ranks)} in a group of {len(group.owner_of)}")
        number, poll = next(self._numbers), _Poll()
        request = pb.Down(stack_request=number)
        data = request.SerializeToString()
        excuses: defaultdict[str, list[int]] = defaultdict(list)
        for rank in set(ranks) or range(len(group.owner_of)):
            speaker = group.speaker(rank).id
            recipient = term.engine.recipients.get(speaker)
            if (excuse := _excuse(group, rank)) or not recipient:
                excuses[excuse or "not connected"].append(rank)
            else:
                poll.unanswered[speaker] = rank
                recipient.deliver(request, data)
        self._polls[number] = poll
        try:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(poll.complete.wait(), timeout if poll.unanswered else 0)
        finally:
            del self._polls[number]
        excuses[f"no answer in {timeout:g} s: frozen, or in native code that holds the GIL"] += poll.unanswered.values()
        stacks = sorted(poll.ranks_by_text.items(), key=lambda item: (len(item[1]), min(item[1])))
        return [
            *(pb.StackGroup(ranks=sorted(who), text=term.relay.flow.hide(text), answered=True) for text, who in stacks),
            *(pb.StackGroup(ranks=sorted(who), text=excuse) for excuse, who in excuses.items() if who),
        ]

    def hear(self, member_id: str, stack: pb.Stack) -> None:
        poll = self._polls.get(stack.request)
        if poll and member_id in poll.unanswered:
            text = cut_middle(stack.text, limits.TRACEBACK_CHARS + 100)
            poll.ranks_by_text[text].append(poll.unanswered.pop(member_id))
            if not poll.unanswered:
                poll.complete.set()


def _excuse(group: Generation, rank: int) -> str:
    speaker = group.speaker(rank)
    if group.outcome(rank) != OPEN:
        return "has left the group"
    if speaker.is_launcher:
        return "has not called bootstrap()"
    return "" if speaker.has_stream else "speaks only XGBoost's protocol"
