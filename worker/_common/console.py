"""This process's own stderr. A thread writes it, so a full pipe holds up no signal, kill, restart or error."""

import atexit
import collections
import contextlib
import math
import os
import queue
import sys
import threading
import time
import traceback

from tracker_proto import limits
from worker._common.output import write_text
from worker._common.settings import settings
from worker._common.text import count, inert
from worker._common.threads import Background, Latch

_BLOCKED_SECONDS = 0.5
_PIECE_CHARS = 4096  # So that a slow reader is seen to make progress.


class _Console:
    def __init__(self) -> None:
        self.unprinted_chars = self.dropped = 0
        self.holds_lines = False
        self.progress_at = time.monotonic()
        self.items: collections.deque[str | Latch] = collections.deque()
        self._wakes: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._unstarted = [Background("console", self._write_forever, self._write_again, carries_logs=True)]
        self._has_thread = True
        self.writing = threading.RLock()

    def put(self, item: str | Latch) -> None:
        if not self.items:
            self.progress_at = time.monotonic()
        self.unprinted_chars += len(item) if isinstance(item, str) else 0
        self.items.append(item)
        self._wakes.put(None)
        with contextlib.suppress(IndexError):  # Only one caller can get the thread, and none needs a lock.
            self._has_thread = self._unstarted.pop().try_start()
        if not self._has_thread:
            self._write_all()

    def _write_forever(self) -> None:
        while True:
            self._wakes.get()
            self._write_all()

    def _write_again(self, error: BaseException) -> None:
        """A stand-in for stderr has raised SystemExit or the like. There is nowhere to say so."""
        self._wakes.put(None)
        Background("console", self._write_forever, self._write_again, carries_logs=True).try_start()

    def _write_all(self) -> None:
        while self.items:
            item = self.items[0]
            try:
                if isinstance(item, Latch):
                    item.set()
                    continue
                with self.writing:
                    for start in range(0, len(item), _PIECE_CHARS):
                        write_now(item[start : start + _PIECE_CHARS])
                        self.progress_at = time.monotonic()
                self.unprinted_chars -= len(item)
            finally:
                self.items.popleft()
        self.unprinted_chars, self.holds_lines = 0, False
        if dropped := self.dropped:
            self.dropped = 0
            write_now(f"tracker: {count(dropped, 'message')} dropped while stderr was blocked\n")


_console = _Console()


def say(text: str) -> None:
    quote(f"tracker: {inert(text)}")


def warn(text: str) -> None:
    """For the user's own thread, which expects to find it printed afterwards. It waits only briefly."""
    say(text)
    drain()


def quote(text: str) -> None:
    """Returns at once. `text` must be safe for a terminal already."""
    if is_full():
        _console.dropped += 1
    else:
        _console.put(f"{text}\n")


def report_crash(error: BaseException) -> None:
    quote("".join(["tracker: a background thread has failed\n", *traceback.format_exception(error)]).rstrip())


def trace(topic: str, item: str, text: str = "") -> None:
    """Says it if TRACKER_DEBUG asks for it."""
    items = settings.debug.get(topic)
    if items is not None and (not items or item in items):
        say(f"{topic}[{item}] {text}")


def if_slow(step: str, seconds: float) -> None:
    if 0 < settings.slow_ms < seconds * 1000:
        say(f"slow: {step} took {seconds * 1000:,.0f} ms")


class Harmless:
    """Surrounds work that the job does not depend on. An error costs only that piece, and only the first is shown."""

    def __init__(self) -> None:
        self._has_crashed = False

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        if not isinstance(error, Exception):
            return False
        if not self._has_crashed:
            report_crash(error)
        self._has_crashed = True
        return True


def keep(lines: str) -> None:
    """For users' log lines, which are never dropped. Whoever has many waits while `is_full()`."""
    _console.put(lines)
    _console.holds_lines = True


def exclusively() -> contextlib.AbstractContextManager[object]:
    """For another thread that writes there. A pipe takes a long write in pieces, so two would mix within a line."""
    return _console.writing


def is_full() -> bool:
    return _console.unprinted_chars >= limits.UNPRINTED_CHARS


def write_now(text: str) -> None:
    """Blocks as `print` would. In a daemon, or at interpreter exit, stderr may be closed or None."""
    with contextlib.suppress(Exception):
        write_text(sys.stderr, text)


def drain(*, wait_for_lines: bool = False) -> None:
    """Waits while stderr takes what is queued. Users' lines may be worth any wait, as any program's output is."""
    if _console.items:
        _console.put(written := Latch())
        blocked_after = math.inf if wait_for_lines and _console.holds_lines else _BLOCKED_SECONDS
        while not written.wait(0.05) and time.monotonic() - _console.progress_at < blocked_after:
            pass


atexit.register(drain, wait_for_lines=True)
os.register_at_fork(after_in_child=_console.__init__)  # type: ignore[misc]
