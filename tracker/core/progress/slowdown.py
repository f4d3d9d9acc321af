"""Whether the whole job has become slower than it usually is.

An evaluation or a checkpoint is one long gap between steps that are as quick as ever. A slowdown makes most of the gaps
long. So the job's mean rate alone proves nothing.
"""

import collections
import itertools
import statistics
from collections.abc import Sequence

from tracker.core.model.notices import SlowdownOver, SlowedDown
from tracker.core.progress.steps import Point
from tracker.core.progress.stragglers import mean_shares
from tracker_proto.v1 import tracker_pb2 as pb

_SLOW, _RECOVERED = 2 / 3, 0.8
_MOST_GAPS = 0.75
_FEWEST_GAPS = 4
_USUAL_WINDOWS = 30
_NOTABLE_GROWTH = 0.1


class Slowdown:
    """Follows one count."""

    def __init__(self, window: float, counts_steps: bool) -> None:
        self.current: SlowedDown | None = None
        self._window = window
        self._counts_steps = counts_steps
        self._usual: collections.deque[tuple[float, collections.Counter[int]]] = collections.deque(
            maxlen=_USUAL_WINDOWS
        )
        self._since = self._judged_until = 0.0

    def judge(
        self, history: Sequence[Point], paces: Sequence[pb.Pace], laggard: tuple[str, pb.Pace] | None
    ) -> SlowedDown | SlowdownOver | None:
        """Call it once a window, with a fair sample of that window's paces, and the rank that the others wait for."""
        points = self._latest(history)
        if len(points) <= _FEWEST_GAPS or points[-1][0] == self._judged_until:
            return None
        (start, began), (end, reached) = points[0], points[-1]
        self._judged_until, rate, shares = end, (reached - began) / (end - start), mean_shares(paces)
        gaps = sorted((b[1] - a[1]) / (b[0] - a[0]) for a, b in itertools.pairwise(points))
        typical, brisk = statistics.median(gaps), gaps[int(len(gaps) * _MOST_GAPS)]
        usual, usual_shares = (
            sorted(self._usual, key=lambda one: one[0])[len(self._usual) // 2 :][0] if self._usual else (0, shares)
        )
        if self.current:
            if typical < _RECOVERED * usual:
                return None
            self.current = None
            return SlowdownOver(end - self._since, typical, self._counts_steps)
        if max(rate, brisk) < _SLOW * usual and (self._counts_steps or _is_same_work(shares, usual_shares)):
            self._since = start
            # Over all ranks, the line that has grown most would be the one at which its victims wait.
            who, culprits = (laggard[0], [laggard[1]]) if laggard else ("", paces)
            self.current = SlowedDown(rate, usual, self._counts_steps, *_grown(culprits, usual_shares), who)
            return self.current
        if typical >= _SLOW * usual:  # The beginning of a slowdown must not lower the usual rate.
            self._usual.append((typical, shares))
        return None

    def _latest(self, history: Sequence[Point]) -> list[Point]:
        """Those of the last window, or as many as it takes to have a few gaps."""
        points = list(history)
        within = sum(at >= points[-1][0] - self._window for at, _ in points)
        covers_window = within < len(points) or (points and points[-1][0] - points[0][0] >= self._window / 2)
        return points[-max(within, _FEWEST_GAPS + 1) :] if covers_window else []


def _is_same_work(shares: collections.Counter[int], usual: collections.Counter[int]) -> bool:
    """An evaluation has collectives too, at its own rate. But the lines of the training do not run in it."""
    return sum(share for line, share in usual.items() if line in shares) > usual.total() * _MOST_GAPS


def _grown(paces: Sequence[pb.Pace], usual: collections.Counter[int]) -> tuple[str, float, float]:
    """The line whose share has grown most, with that share now and usually."""
    shares = mean_shares(paces)
    growth = (shares - usual).most_common(1)
    if not growth or growth[0][1] < _NOTABLE_GROWTH:
        line = next((line for line, share in shares.items() if share > 1 - _NOTABLE_GROWTH), None)
    else:
        line = growth[0][0]
    where = next((place.where for pace in paces for place in pace.places if place.line == line), "")
    return (where, shares[line], usual[line]) if line is not None else ("", 0, 0)
