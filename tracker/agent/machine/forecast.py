"""Whether something will run out at its present rate. It has no clock of its own.

Loading a model or writing a checkpoint looks like a leak for as long as it lasts. So growth is believed only a little
further ahead than it has already gone on, and short growth only where little is left. Each span of time counts by its
lowest reading, so what is taken and given back is no growth.
"""

import collections
import itertools
import math
from typing import NamedTuple


class _Scale(NamedTuple):
    span: float
    """Growth must hold through four of these in a row."""
    horizon: float
    least_share: float


_SCALES = (
    *(_Scale(span, 10 * span, 0.85) for span in (1, 4, 16, 64)),
    *(_Scale(span, 50 * span, 0.5) for span in (256, 1024, 4096)),
)
_SPANS = 4
_UNEVENNESS = 3  # No span may grow this many times more slowly than all do together.


class _Floors:
    """The lowest reading of each of the last few spans."""

    def __init__(self, span: float) -> None:
        self._span = span
        self._floors: collections.deque[tuple[float, float]] = collections.deque(maxlen=_SPANS)
        self._began = -math.inf
        self._lowest: float | None = None

    def add(self, used: float, now: float) -> None:
        if self._lowest is not None and now - self._began < self._span:
            self._lowest = min(self._lowest, used)
            return
        if self._lowest is not None:
            self._floors.append((self._began, self._lowest))
        self._began, self._lowest = now, used

    def rate(self) -> float:
        """For each second. It is 0 unless the growth is steady, and has gone on into the present span."""
        if len(self._floors) < _SPANS or self._lowest is None or self._lowest <= self._floors[-1][1]:
            return 0
        (start, first), (end, last) = self._floors[0], self._floors[-1]
        rate = (last - first) / (end - start)
        slowest = min((b[1] - a[1]) / (b[0] - a[0]) for a, b in itertools.pairwise(self._floors))
        return rate if rate > 0 and slowest * _UNEVENNESS >= rate else 0


class Forecast:
    def __init__(self) -> None:
        self._floors = {scale: _Floors(scale.span) for scale in _SCALES}

    def seconds_left(self, used: float, limit: float, now: float) -> float | None:
        """Takes a reading. None unless the end is near enough to warn of."""
        for floors in self._floors.values():
            floors.add(used, now)
        for scale, floors in self._floors.items():
            rate = floors.rate() if used >= scale.least_share * limit else 0
            if rate and (left := max(limit - used, 0) / rate) <= scale.horizon:
                return left
        return None


def roughly(seconds: float) -> str:
    if seconds < 100:
        return f"about {max(seconds, 1):.0f} s"
    return f"about {seconds / 60:.0f} min" if seconds < 6000 else f"about {seconds / 3600:.0f} h"
