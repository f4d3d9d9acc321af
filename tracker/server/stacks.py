"""Asks workers for their stacks, and groups the ranks whose stacks are alike."""

import asyncio
import contextlib
import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from tracker.core import queries
from tracker.server.runtime import JobRuntime
from tracker_proto import limits
from tracker_proto.errors import ProtocolError
from tracker_proto.v1 import tracker_pb2 as pb
from worker._common.text import cut_middle


@dataclass
class _Poll:
    unanswered: dict[str, int] = field(default_factory=dict)
    ranks_by_text: defaultdict[str, list[int]] = field(default_factory=lambda: defaultdict(list))
    complete: asyncio.Event = field(default_factory=asyncio.Event)


class Stacks:
    def __init__(self) -> None:
        self._polls: dict[int, _Poll] = {}
        self._numbers = itertools.count(1)

    async def collect(self, runtime: JobRuntime, ranks: Sequence[int], timeout: float) -> list[pb.StackGroup]:
        if not (size := queries.group_size(runtime.job)):
            raise ProtocolError("no group has formed yet; `tracker status` shows who is missing")
        if ranks and max(ranks) >= size:
            raise ProtocolError(f"there is no rank {max(ranks)} in a group of {size}")
        number, poll = next(self._numbers), _Poll()
        request = pb.Down(stack_request=number)
        data = request.SerializeToString()
        excuses: defaultdict[str, list[int]] = defaultdict(list)
        for rank in set(ranks) or range(size):
            speaker = queries.speaker(runtime.job, rank)
            assert speaker is not None
            recipient = runtime.engine.recipients.get(speaker.id)
            if (excuse := _excuse(speaker, queries.is_open(runtime.job, rank))) or not recipient:
                excuses[excuse or "not connected"].append(rank)
            else:
                poll.unanswered[speaker.id] = rank
                recipient.deliver(request, data)
        self._polls[number] = poll
        try:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(poll.complete.wait(), timeout if poll.unanswered else 0)
        finally:
            del self._polls[number]
        excuses[f"no answer in {timeout:g} s: frozen, or in native code that holds the GIL"] += poll.unanswered.values()
        stacks = sorted(poll.ranks_by_text.items(), key=lambda item: (len(item[1]), min(item[1])))
        texts = await runtime.redact(*(text for text, _ in stacks))
        return [
            *(
                pb.StackGroup(ranks=sorted(who), text=text, answered=True)
                for text, (_, who) in zip(texts, stacks, strict=True)
            ),
            *(pb.StackGroup(ranks=sorted(who), text=excuse) for excuse, who in excuses.items() if who),
        ]

    def hear(self, member_id: str, stack: pb.Stack) -> None:
        poll = self._polls.get(stack.request)
        if poll and member_id in poll.unanswered:
            text = cut_middle(stack.text, limits.TRACEBACK_CHARS + 100)
            poll.ranks_by_text[text].append(poll.unanswered.pop(member_id))
            if not poll.unanswered:
                poll.complete.set()


def _excuse(speaker: queries.Seated, is_open: bool) -> str:
    if not is_open:
        return "has left the group"
    if speaker.role == pb.Join.LAUNCHER:
        return "has not called bootstrap()"
    return "speaks only XGBoost's protocol" if speaker.role == pb.Join.XGBOOST else ""
