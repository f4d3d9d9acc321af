"""Logging through the tracker."""

import time
from typing import Any

from tracker_proto import limits
from worker import _process
from worker._client.outbox import as_local_text
from worker._common import console
from worker._common.fields import as_text, encode_fields, warn_once
from worker._common.text import LEVEL_NUMBERS, LEVELS
from worker._common.timeouts import limit

_INFO = LEVEL_NUMBERS["info"]


def log_tracker(message: object, *, level: str | int = "info", **fields: Any) -> None:
    """Sends a line to the tracker, and returns at once unless the queue is full.

    It never raises for its content or for a lost tracker: a line that cannot be delivered goes to stderr.
    """
    text = message if type(message) is str and len(message) <= limits.LOG_LINE_CHARS else as_text(message)
    number = _INFO if level == "info" else _level_number(level)
    encoded = encode_fields(fields) if fields else ""
    if group := _process.current():
        group._link.outbox.put(text, number, encoded)
    else:
        console.write_now(as_local_text([(text, time.time(), number, 0, encoded)], None))


def flush_logs(timeout: float | None = None) -> bool:
    """Waits until the tracker has written this process's lines. False if time ran out, or some went to stderr."""
    deadline = time.monotonic() + limit(timeout)
    flushed = [group._link.outbox.flush(deadline - time.monotonic()) for group in list(_process.groups)]
    return all(flushed)


def _level_number(level: object) -> int:
    if isinstance(level, int):
        return max(0, min(level // 10 - 1, len(LEVELS) - 1))
    name = as_text(level).strip().lower()
    if name not in LEVEL_NUMBERS:
        warn_once(f"level {name}", f"unknown log level {name[:40]!r} is sent as info; use one of {', '.join(LEVELS)}")
    return LEVEL_NUMBERS.get(name, _INFO)
