"""The launcher's one clock. It stands still while the launcher is suspended, so that nobody is late because of that."""

import time
from collections.abc import Callable

READ_SECONDS = 0.25
"""The loop reads the clock this often, so a much longer gap between two readings was a suspension."""
_LONGEST_GAP = 1.0
_WITH_SLEEP = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)  # A machine's sleep is a suspension too.


class Clock:
    def __init__(self, read: Callable[[], float] = lambda: time.clock_gettime(_WITH_SLEEP)) -> None:
        self.suspended_seconds = 0.0
        """The total of all suspensions, up to the latest reading."""
        self._read = read
        self._read_at = read()

    def now(self) -> float:
        earlier, self._read_at = self._read_at, self._read()
        if (gap := self._read_at - earlier) > _LONGEST_GAP:
            self.suspended_seconds += gap - READ_SECONDS
        return self._read_at - self.suspended_seconds
