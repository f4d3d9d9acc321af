"""What the library says on this process's own stderr."""

import contextlib
import sys

from tracker_proto.text import inert
from worker._settings import settings


def write(text: str) -> None:
    # At interpreter exit, or in a daemon, stderr may be closed or None.
    with contextlib.suppress(OSError, ValueError, AttributeError, RuntimeError):
        sys.stderr.write(text)
        sys.stderr.flush()


def say(text: str) -> None:
    write(f"tracker: {inert(text)}\n")


def trace(topic: str, item: str, text: str = "") -> None:
    items = settings.debug.get(topic)
    if items is not None and (not items or item in items):
        say(f"{topic}[{item}] {text}")


def if_slow(step: str, seconds: float) -> None:
    if 0 < settings.slow_ms < seconds * 1000:
        say(f"slow: {step} took {seconds * 1000:,.0f} ms")
