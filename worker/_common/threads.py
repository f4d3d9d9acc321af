"""Background threads, none of which can die unnoticed, and a way to wait for them that a signal cannot break."""

import contextlib
import math
import queue
import threading
import time
from collections.abc import Callable
from typing import TypeVar

_T = TypeVar("_T")
_RECHECK_SECONDS = 0.25


class Background(threading.Thread):
    """A daemon thread of ours. Its name is only for people who read stacks."""

    def __init__(
        self,
        name: str,
        work: Callable[[], object],
        on_crash: Callable[[BaseException], object],
        *,
        carries_logs: bool = False,
    ) -> None:
        """`on_crash` gets whatever ends `work`, SystemExit too, and must release everyone who waits for it."""
        super().__init__(name=f"tracker-{name}", daemon=True)
        self.carries_logs = carries_logs
        self._work = work
        self._on_crash = on_crash

    def run(self) -> None:
        try:
            self._work()
        except BaseException as error:
            self._on_crash(error)

    def try_start(self) -> bool:
        """False at interpreter exit, where Python 3.12 starts no thread."""
        try:
            self.start()
        except RuntimeError:
            return False
        return True


def current_background() -> Background | None:
    thread = threading.current_thread()
    return thread if isinstance(thread, Background) else None


def take(items: "queue.SimpleQueue[_T]") -> _T:
    """Like `items.get()`, which never runs the handler of a signal that comes just before it, or to another thread."""
    if threading.current_thread() is not threading.main_thread():
        return items.get()  # It runs no handlers, and thousands of threads that kept waking would starve the rest.
    while True:
        try:
            return items.get(timeout=_RECHECK_SECONDS)
        except queue.Empty:
            pass


class Latch:
    """Like `threading.Event`, whose lock a signal handler can meet or leave locked. This has none, and stays set."""

    __slots__ = ("_tokens", "is_set")

    def __init__(self) -> None:
        self.is_set = False
        self._tokens: queue.SimpleQueue[None] = queue.SimpleQueue()

    def set(self) -> None:
        self.is_set = True
        self._tokens.put(None)

    def wait(self, seconds: float = math.inf) -> bool:
        deadline = time.monotonic() + seconds
        while not self.is_set and (left := deadline - time.monotonic()) > 0:
            # Each waiter passes the token on. One that is interrupted may drop it, so the flag is checked again.
            with contextlib.suppress(queue.Empty):
                self._tokens.put(self._tokens.get(timeout=max(min(left, _RECHECK_SECONDS), 0.001)))
        return self.is_set
