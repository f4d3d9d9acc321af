"""The launcher's one clock. It stands still while the launcher is suspended, so that nobody is late because of that."""

import math
import time
from collections.abc import Callable

READ_SECONDS = 0.25
"""The loop reads the clock this often, so a much longer gap between two readings was a suspension."""
PROMPT_SECONDS = 2 * READ_SECONDS
"""Unless the launcher is held up, it reads what reaches it within this time."""
_LONGEST_GAP = 1.0
_WITH_SLEEP = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)  # A machine's sleep is a suspension too.


class Clock:
    def __init__(self, read: Callable[[], float] = lambda: time.clock_gettime(_WITH_SLEEP)) -> None:
        self.suspended_seconds = 0.0
        """The total of all suspensions, up to the latest reading."""
        self._read = read
        self._read_at = read()
        self._held_from = self._held_until = -math.inf

    def now(self) -> float:
        earlier, self._read_at = self._read_at, self._read()
        if (gap := self._read_at - earlier) > _LONGEST_GAP:
            self.suspended_seconds += gap - READ_SECONDS
        if gap > PROMPT_SECONDS:
            self._held_from, self._held_until = earlier, self._read_at
        return self._read_at - self.suspended_seconds

    def real(self) -> float:
        """With the suspensions. The ranks may have gone on in those, so their failures are dated by this."""
        return self.now() + self.suspended_seconds

    def held_for(self) -> float:
        """Just after the launcher was suspended or starved, what it reads may be this old. Otherwise it is 0."""
        self.now()
        return self._read_at - self._held_from if self._read_at - self._held_until < PROMPT_SECONDS else 0
