"""Steps in the fields of log lines, as from `log_tracker(…, step=N, total=M, loss=L)`."""

import json
from typing import Any

from tracker.core.model.events import Event, LoggedSteps
from tracker.logs.batch import Sender
from tracker_proto import limits
from tracker_proto.v1 import tracker_pb2 as pb

_LONGEST_LOSS = 40


def events_of(member_id: str, sender: Sender, batch: pb.LogBatch) -> list[Event]:
    """For a batch that the relay has checked. Only its first and its latest steps are read."""
    indexes = sorted(index for index, text in batch.fields.items() if '"step"' in text)
    lines = [json.loads(batch.fields[index]) for index in sorted({*indexes[:2], *indexes[-1:]})]
    steps = [
        (line["step"], _whole(line.get("total")) or 0, f"loss={line.get('loss')}"[:_LONGEST_LOSS])
        for line in lines
        if _whole(line.get("step")) is not None
    ]
    if not steps:
        return []
    return [LoggedSteps(member_id, sender.ranks[batch.seats[indexes[-1]] if batch.seats else 0], sender.host, steps)]


def _whole(value: Any) -> int | None:
    return value if type(value) is int and 0 <= value <= limits.LARGEST_STEP else None
