"""Reading a record. A line is one event, and the first says what the job is."""

import enum
import json
import math
import mmap
import os
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

from tracker.records import migrate
from tracker_proto import limits
from tracker_proto.kinds import OF_TRAINING

FORMAT = migrate.FORMAT
Event = dict[str, Any]
ENDED = ("finished", "failed")

_NUMBER, _TEXT, _MAYBE = (int, float), (str,), (type(None),)
_COMMON: dict[str, tuple[type, ...]] = {
    "time": _NUMBER,
    "event": _TEXT,
    "phase": _TEXT,
    "generation": (int,),
    "world_size": (int,),
}
_REQUIRED: dict[str, dict[str, tuple[type, ...]]] = {
    "started": {"format": (int,), "id": _TEXT, "job": _TEXT, "command": _TEXT, "host": _TEXT, "addresses": (list,)},
    "formed": {"hosts": (list,)},
    "failure": {"since": _NUMBER, "rank": (int, *_MAYBE), "host": (str, *_MAYBE), "cause": _TEXT, "text": _TEXT},
    "stall": {"since": _NUMBER, "ranks": (list,), "host": (str, *_MAYBE), "text": _TEXT},
    "progress": {"source": _TEXT, "series": (int,), "stride": (int,), "first": (dict,), "latest": (dict,)},
    "reading": {"host": _TEXT, "memory_used": (int,), "memory_limit": (int,), "text": _TEXT},
    "provenance": {"role": _TEXT, "host": _TEXT, "line": _TEXT, "folder": _TEXT, "commit": _TEXT, "python": _TEXT},
    "excluded": {"host": _TEXT, "text": _TEXT},
}
_POINT = ("time", "step", "epoch", "position")
_PROGRESS = ("step", "total", "epoch", "epochs", "steps_per_second", "collectives_per_second", "eta_seconds")
_LATEST_TIME = 1e11


class Outcome(str, enum.Enum):
    """How a job has ended. Its phase is `failed` for all but the first."""

    FINISHED = "finished"
    FAILED = "failed"
    STOPPED = "stopped"
    TIMED_OUT = "timed_out"
    REQUEUED = "requeued"


class Damaged(ValueError):
    def __init__(self, path: Path, why: str) -> None:
        super().__init__(f"the record {path} {why}")


def read_ends(path: Path) -> tuple[Event, Event]:
    """The first event and the last whole one, however long the file is. Raises Damaged or OSError."""
    with open(path, "rb") as file:
        if not os.fstat(file.fileno()).st_size:
            raise Damaged(path, "is empty")
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            first, end = _first(path, content.readline()), len(content)
            while end > 0:
                start = content.rfind(b"\n", 0, end - 1) + 1
                if last := _parse(path, content[start:end]):
                    return first, last
                end = start
    return first, first


def read(path: Path) -> tuple[list[Event], int]:
    """With the number of lines that are damaged. A last line that a kill cut short is not counted."""
    with open(path, "rb") as file:
        return read_from(file, path)


def read_from(file: IO[bytes], path: Path) -> tuple[list[Event], int]:
    """The same, where `path` is only for the words of an error."""
    lines = [line for line in file.read(2 * limits.RECORD_BYTES).splitlines(keepends=True) if line.strip()]
    if not lines:
        raise Damaged(path, "is empty")
    parsed = [_first(path, lines[0]), *(_parse(path, line) for line in lines[1:])]
    whole = parsed if lines[-1].endswith(b"\n") else parsed[:-1]
    return [event for event in parsed if event], whole.count(None)


def outcome_of(last: Event) -> str | None:
    return str(last.get("outcome") or last["phase"]) if last["phase"] in ENDED else None


def as_progress(stored: object) -> dict[str, Any] | None:
    if not (isinstance(stored, dict) and all(_is_number(stored.get(key) or 0) for key in _PROGRESS)):
        return None
    loss = stored.get("loss")
    is_loss = loss == "NaN" or (isinstance(loss, float) and math.isfinite(loss))
    return {key: stored.get(key) for key in (*_PROGRESS, "source")} | {"loss": loss if is_loss else None}


def faults_of(events: Iterable[Event]) -> list[str]:
    """The kinds of warning about its training that a job has had, in their order."""
    kinds: list[object] = []
    for event in events:
        if isinstance(event.get("warnings"), list):
            kinds += event["warnings"]
        if event.get("event") == "warning":
            kinds.append(event.get("kind"))
    return list(dict.fromkeys(kind for kind in kinds if isinstance(kind, str) and kind in OF_TRAINING))


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and 0 <= value < 1e30


def _first(path: Path, line: bytes) -> Event:
    if not (event := _parse(path, line)) or event["event"] != "started":
        raise Damaged(path, "is damaged in its first line")
    return event


def _parse(path: Path, line: bytes) -> Event | None:
    """None for a damaged line. Raises Damaged for one of a newer format, since what follows it would be misread."""
    try:
        event = migrate.upgrade(json.loads(line))
        required = {**_COMMON, **_REQUIRED.get(event["event"], {})}
        is_sound = all(isinstance(event[key], kinds) for key, kinds in required.items())
        is_sound &= isinstance(event.get("text", ""), str) and 0 <= event["time"] < _LATEST_TIME
        is_sound &= all(isinstance(event.get(key), str | None) for key in ("kind", "outcome", "cleared_host", "role"))
        is_sound &= all([type(part) for part in row] == [str, int, int] for row in event.get("hosts", ()))
        ranks = [event.get("rank") or 0, *event.get("ranks", ())]
        is_sound &= all(isinstance(rank, int) and 0 <= rank < 2**32 for rank in ranks)
        is_sound &= all(type(role) is str for role in event.get("roles", ()))
        is_sound &= all([type(part) for part in row] == [str, str] for row in event.get("packages", ()))
        if event["event"] == "progress":
            is_sound &= all(_is_number(event[point][key]) for point in ("first", "latest") for key in _POINT)
            is_sound &= as_progress(event) is not None
        is_sound &= all(isinstance(event.get(key), int | None) for key in ("step", "repeats"))
        return event if is_sound else None
    except migrate.TooNew as error:
        raise Damaged(path, str(error)) from None
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        return None
