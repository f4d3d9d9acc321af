"""A reading that may never return, as from a dead mount or a wedged driver. It then costs only itself."""

import math
import time
from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

from worker._common import console
from worker._common.threads import Background

_T = TypeVar("_T")
_CPU_SHARE, _LONGEST_GAP = 0.001, 30.0
_URGENT_SECONDS = 0.2


def rationed(gap: float, cpu_seconds: float) -> float:
    """The time until the next reading. One that is costly is taken less often."""
    return max(gap, min(cpu_seconds / _CPU_SHARE, _LONGEST_GAP))


class Gauge(Generic[_T]):
    """It reads on a thread, and never on two, so a source that hangs is not asked again until it has answered."""

    def __init__(self, read: Callable[[], _T], gap: float = math.inf) -> None:
        self.latest: _T | None = None
        """None until the first answer, and after one that was an error."""
        self.gap = gap
        self._read = read
        self._thread: Background | None = None
        self._asked_at: float | None = None
        self._cpu_seconds = 0.0
        self._has_read = self._is_news = self._is_late = self._is_broken = False

    @property
    def is_reading(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def poll(self, now: float) -> _T | None:
        """Returns each reading once, and begins the next when that is due."""
        is_news, self._is_news = self._is_news, False
        latest = self.latest
        is_due = self._asked_at is None or now >= self._asked_at + rationed(self.gap, self._cpu_seconds)
        if is_due and not self.is_reading:
            self._asked_at = now
            self._begin()
        return latest if is_news else None

    def wait(self, seconds: float) -> bool:
        """Blocks until the reading that is under way has ended, and returns whether it has."""
        if self._thread and self.is_reading:
            self._thread.join(max(seconds, 0))
        return not self.is_reading

    def unanswered_for(self, now: float) -> float:
        return now - self._asked_at if self.is_reading and self._asked_at is not None else 0

    def _begin(self) -> None:
        if not (self._is_broken or self.is_reading):
            self._thread, self._is_late = Background("vitals", self._take, self._crashed), False
            self._thread.try_start()

    def _take(self) -> None:
        try:
            self.latest = self._read()
        except OSError:
            self.latest = None
        self._cpu_seconds = time.thread_time() if self._has_read else 0  # The first may have had to load a library.
        self._has_read = self._is_news = True

    def _crashed(self, error: BaseException) -> None:
        self.latest, self._is_broken = None, True
        console.report_crash(error)

    def _await(self, deadline: float) -> None:
        if not self._is_late:
            self._is_late = not self.wait(deadline - time.monotonic())


def refresh(gauges: Iterable[Gauge[Any]]) -> None:
    """Reads them now, for the report of a failure. A gauge that is late once is not waited for again.

    This holds up the caller's loop, and that is meant: nothing that the launcher says later may overtake the report.
    """
    gauges, deadline = list(gauges), time.monotonic() + _URGENT_SECONDS
    begun_earlier = [gauge for gauge in gauges if gauge.is_reading]  # What they bring may date from before the failure.
    for gauge in gauges:
        gauge._begin()
    for gauge in begun_earlier:
        gauge._await(deadline)
        gauge._begin()
    for gauge in gauges:
        gauge._await(deadline)
