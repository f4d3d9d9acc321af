"""One logged message, and how it is read from the wire and from a saved log."""

import itertools
import json
from dataclasses import dataclass, field
from typing import Any, NoReturn

from tracker_proto import limits
from tracker_proto.v1 import tracker_pb2 as pb
from worker._common.text import LEVELS, QUIET, STREAMS, cut

_LATEST_TIME = 1e11
_LONGEST_SENT = limits.LOG_LINE_CHARS + 100  # With the sender's own mark of a cut.
_ORIGINS = (*STREAMS, None, *STREAMS)  # By the byte on the wire.
_TYPES: dict[str, Any] = {
    "time": (int, float),
    "rank": int,
    "host": str,
    "level": str,
    "seq": int,
    "message": str,
    "fields": dict,
}


@dataclass(slots=True)
class Record:
    """`time` is in seconds since 1970, by the sender's clock. `seq` counts one sender's lines for one rank, from 1."""

    time: float
    rank: int
    host: str
    level: str
    seq: int
    message: str
    fields: dict[str, Any] = field(default_factory=dict)
    stream: str | None = None
    """It is stdout or stderr for what a launcher's child has printed."""
    _is_quiet: bool = field(default=False, repr=False, compare=False)


@dataclass(frozen=True)
class Sender:
    id: str
    ranks: range
    host: str
    generation: int = 0


def is_sound(record: object) -> bool:
    """Whether every sink can write it."""
    return (
        isinstance(record, Record)
        and all(isinstance(getattr(record, name), kind) for name, kind in _TYPES.items())
        and record.level in LEVELS
        and record.stream in STREAMS
        and 0 <= record.time < _LATEST_TIME
    )


def from_json(line: str) -> Record:
    """Raises ValueError. Keys that a later version may add are ignored."""
    data = _load_object(line)
    record = Record(*(data.get(name) for name in _TYPES))  # type: ignore[arg-type]
    record.stream = data.get("stream") if data.get("stream") in STREAMS else None
    if not is_sound(record):
        raise ValueError(f"a record needs {', '.join(_TYPES)}")
    return record


def from_batch(batch: pb.LogBatch, sender: Sender, counts: dict[int, int]) -> list[Record]:
    """Numbers the lines on from `counts`, by seat, and updates it. Raises ValueError, before any update."""
    messages, times, seats = batch.messages[:], batch.times[:], batch.seats[:] or [0] * len(batch.messages)
    if not len(messages) == len(times) == len(seats) == len(batch.levels) <= limits.LOG_BATCH_LINES:
        raise ValueError(f"the columns of a log batch must have one length, of at most {limits.LOG_BATCH_LINES:,}")
    if not messages:
        return []
    if max(seats) >= len(sender.ranks) or max(batch.levels) >= len(LEVELS):
        raise ValueError("a log line names a seat or a level that its sender does not have")
    streams = batch.streams or bytes(len(messages))
    if len(streams) != len(messages) or max(streams) >= len(_ORIGINS):
        raise ValueError("a log line names a stream that does not exist")
    if not (min(times) >= 0 and max(times) < _LATEST_TIME and sum(times) >= 0):  # The sum finds a nan.
        raise ValueError("a log line has an impossible time")
    if max(map(len, messages)) > _LONGEST_SENT:
        messages = [cut(message, limits.LOG_LINE_CHARS) for message in messages]
    if any(index >= len(messages) or len(text) > limits.LOG_FIELDS_CHARS + 2 for index, text in batch.fields.items()):
        raise ValueError("a log line's fields are too large, or belong to no line")
    fields = {index: _load_object(text) for index, text in batch.fields.items()}

    numbers: list[int] = []
    for seat, run in itertools.groupby(seats):
        first, length = counts.get(seat, 0) + 1, len(list(run))
        numbers += range(first, first + length)
        counts[seat] = first + length - 1
    rank, host = sender.ranks.start, sender.host
    records = [
        Record(time, rank + seat, host, LEVELS[level], seq, message, {}, _ORIGINS[stream], stream >= QUIET)
        for time, seat, level, seq, message, stream in zip(
            times, seats, batch.levels, numbers, messages, streams, strict=True
        )
    ]
    for index, values in fields.items():
        records[index].fields = values
    return records


def _load_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text, parse_constant=_refuse)
    except RecursionError:
        value = None
    if not isinstance(value, dict) or _too_deep(value, limits.LOG_FIELD_DEPTH + 3):
        raise ValueError("expected a JSON object of modest depth")
    return value


def _too_deep(value: object, depth: int) -> bool:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return depth < 0 or any(_too_deep(item, depth - 1) for item in items)


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")
