"""What happens to members' text on its way to the core.

A report is classified, then redacted, and then cut to size. Of a log line's fields, only the step is taken.
"""

import asyncio
import hashlib
import json
import time
from collections.abc import Sequence
from typing import Any

from tracker.core.blame import causes
from tracker.core.model.events import LoggedSteps
from tracker.logs.batch import Sender
from tracker.logs.ops import REDACTED_WHOLE
from tracker.logs.pipeline import Flow
from tracker.tasks import first_of, in_thread
from tracker_proto import limits
from tracker_proto.v1 import tracker_pb2 as pb
from tracker_proto.v1.debug_pb2 import Hold
from worker._common.text import cut, cut_middle

_STACK_FIELDS = ("where", "within", "stack", "more_stacks", "lock_file", "last_line", "clues")
_RAISED_FIELDS = ("cause", "traceback", "clues")
_GLANCES_FIELDS = ("stack", "leaf", "source")
_SLACK_CHARS = 100  # The sender's own cut has added a note, and redaction can make a text longer.
_REDACTING_SECONDS = 2 * limits.PATTERN_SECONDS  # One hard text leaves time for the others.
_RESPITE_SECONDS = 10.0
_LONGEST_LOSS = 40


class Intake:
    def __init__(self, flow: Flow) -> None:
        self._flow = flow
        self._tries_lines_from = 0.0

    async def report(self, report: pb.Exit) -> None:
        started = time.monotonic()
        del report.last_lines[: -limits.LAST_LINES]
        lines = [line.text for line in report.last_lines]
        causes.classify(report, lines)
        # Ranks print alike, and a launcher's reports are read in turn. So after hard lines, no more are tried for now.
        tried = lines[::-1] if started >= self._tries_lines_from else []
        cause, traceback, clues, *texts = await self._redact([report.cause, report.traceback, report.clues, *tried])
        if REDACTED_WHOLE in texts:
            self._tries_lines_from = time.monotonic() + _RESPITE_SECONDS
        report.cause = cut(cause, limits.CAUSE_CHARS + _SLACK_CHARS)
        report.clues = cut(clues, limits.CAUSE_CHARS + _SLACK_CHARS)
        report.traceback = cut_middle(traceback, limits.TRACEBACK_CHARS + _SLACK_CHARS)
        for line, text in zip(report.last_lines, texts[::-1] or [REDACTED_WHOLE] * len(lines), strict=True):
            line.text = cut(text, limits.LAST_LINE_CHARS)
        report.age += time.monotonic() - started

    async def seen(self, seen: pb.Seen) -> None:
        for activity in seen.seats:
            if activity.raised.cause:
                causes.classify_raised(activity.raised)
            if activity.where and self._flow.redacts:
                activity.digest = hashlib.blake2b(activity.where.encode(), digest_size=8).hexdigest()
        parts: list[tuple[Any, Sequence[str]]] = [(warning, ("text",)) for warning in seen.warnings]
        for activity in seen.seats:
            parts += [(activity, _STACK_FIELDS), (activity.raised, _RAISED_FIELDS)]
            parts += [(glances, _GLANCES_FIELDS) for glances in activity.profile]
            parts += [(scope, ("where", "text")) for scope in activity.scopes]
        if self._flow.redacts:
            parts += [(disk, ("mount",)) for disk in seen.vitals.disks]
            parts += [(place, ("where",)) for pace in seen.paces for place in pace.places]
            for one in seen.trainings:
                parts += [(part, ("where",)) for part in (*one.replicas, *one.orders, one.data, one.loader)]
                parts += [(one.meeting, ("where", "address")), *((part, ("called_at",)) for part in one.replicas)]
        fields = [(part, name) for part, names in parts for name in names if getattr(part, name)]
        texts = await self._redact([getattr(part, name) for part, name in fields])
        for (part, name), text in zip(fields, texts, strict=True):
            setattr(part, name, cut_middle(text, limits.TRACEBACK_CHARS + _SLACK_CHARS))
        for warning in seen.warnings:
            warning.text = cut(warning.text, limits.CAUSE_CHARS)

    async def holds(self, holds: Sequence[Hold]) -> None:
        texts = iter(await self._redact([text for hold in holds for text in (hold.where, hold.cause)]))
        for hold in holds:
            hold.where, hold.cause = (cut(next(texts), limits.CAUSE_CHARS + _SLACK_CHARS) for _ in range(2))

    async def _redact(self, texts: list[str]) -> list[str]:
        """The texts have one time limit between them, and those that are not done within it are hidden whole."""
        if not (self._flow.redacts and any(texts)):
            return texts
        hidden, deadline = {"": ""}, time.monotonic() + _REDACTING_SECONDS

        def hide_all() -> None:
            for text in texts:
                if text not in hidden and time.monotonic() < deadline:
                    hidden[text] = self._flow.hide(text)

        await first_of(in_thread(hide_all), asyncio.sleep(_REDACTING_SECONDS))
        return [hidden.get(text, REDACTED_WHOLE) for text in texts]


def logged_steps(member_id: str, sender: Sender, batch: pb.LogBatch) -> LoggedSteps | None:
    """The first two and the last `log_tracker(…, step=N, total=M, loss=L)` of a batch that the relay has checked."""
    indexes = sorted(index for index, text in batch.fields.items() if '"step"' in text)
    lines = [json.loads(batch.fields[index]) for index in sorted({*indexes[:2], *indexes[-1:]})]
    steps = [
        (line["step"], _whole(line.get("total")) or 0, f"loss={line.get('loss')}"[:_LONGEST_LOSS])
        for line in lines
        if _whole(line.get("step")) is not None
    ]
    if not steps:
        return None
    return LoggedSteps(member_id, sender.ranks[batch.seats[indexes[-1]] if batch.seats else 0], sender.host, steps)


def _whole(value: Any) -> int | None:
    return value if type(value) is int and 0 <= value <= limits.LARGEST_STEP else None
