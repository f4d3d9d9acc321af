"""One logged message, and how it is read from a saved log."""

import json
from dataclasses import dataclass, field
from typing import Any, NoReturn

from tracker_proto import limits
from worker._common.text import LEVELS, STREAMS

LATEST_TIME = 1e11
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
    role: str = ""
    """The rank's --role, in a job of several."""


def is_sound(record: object) -> bool:
    """Whether every sink can write it."""
    return (
        isinstance(record, Record)
        and all(isinstance(getattr(record, name), kind) for name, kind in _TYPES.items())
        and isinstance(record.role, str)
        and record.level in LEVELS
        and record.stream in STREAMS
        and 0 <= record.time < LATEST_TIME
    )


def from_json(line: str) -> Record:
    """Raises ValueError. Keys that a later version may add are ignored."""
    data = load_object(line)
    record = Record(*(data.get(name) for name in _TYPES))  # type: ignore[arg-type]
    record.stream = data.get("stream") if data.get("stream") in STREAMS else None
    record.role = data.get("role", "")
    if not is_sound(record):
        raise ValueError(f"a record needs {', '.join(_TYPES)}")
    return record


def load_object(text: str) -> dict[str, Any]:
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
