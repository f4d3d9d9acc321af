"""Whether the whole job has become slower than it usually is.

An evaluation or a checkpoint is one long gap between steps that are as quick as ever. A slowdown makes most of the gaps
long. So the job's mean rate alone proves nothing. Nor does the rate of other work: a new count, total or place in the
code is a new phase, with a usual rate of its own.
"""

import itertools
import math
import statistics
from collections import Counter, deque
from collections.abc import Sequence

from tracker.core.model.notices import SlowdownOver, SlowedDown
from tracker.core.progress.steps import JobSteps, Milestone
from tracker.core.progress.stragglers import mean_shares
from tracker_proto.v1 import tracker_pb2 as pb

_SLOW, _RECOVERED = 2 / 3, 0.8
_MOST_GAPS = 0.75
_FEWEST_GAPS = 4
_USUAL_WINDOWS = 30
_NOTABLE_GROWTH = 0.1
_SAME_CODE, _SAME_CODE_WITHOUT_STEPS = 0.25, 0.75


class Slowdown:
    def __init__(self, window: float, steps: JobSteps) -> None:
        self.current: SlowedDown | None = None
        self._window = window
        self._steps = steps
        self._phase_began = -math.inf
        self._usual = deque[tuple[float, Counter[int]]](maxlen=_USUAL_WINDOWS)
        """The rate in each of the last ordinary windows, and its lines' shares."""
        self._since = self._judged_until = 0.0

    def judge(self, paces: Sequence[pb.Pace], laggard: tuple[str, pb.Pace] | None) -> SlowedDown | SlowdownOver | None:
        """Call it once a window, with a fair sample of that window's paces, and the rank that the others wait for."""
        if self._phase_began != self._steps.phase_began:
            self._phase_began, self.current = self._steps.phase_began, None
            self._usual.clear()
        points, counts_steps = self._latest(), self._steps.series[0] != pb.Steps.COLLECTIVES
        if len(points) <= _FEWEST_GAPS or points[-1].at == self._judged_until:
            return None
        (start, began), (end, reached) = points[0], points[-1]
        self._judged_until, rate, shares = end, (reached - began) / (end - start), mean_shares(paces)
        gaps = sorted((b.position - a.position) / (b.at - a.at) for a, b in itertools.pairwise(points))
        typical, brisk = statistics.median(gaps), gaps[int(len(gaps) * _MOST_GAPS)]
        by_rate = sorted(self._usual, key=lambda one: one[0])
        usual, usual_shares = by_rate[len(by_rate) // 2] if by_rate else (0, shares)
        if self.current:
            if typical < _RECOVERED * usual:
                return None
            self.current = None
            return SlowdownOver(end - self._since, typical, counts_steps)
        if max(rate, brisk) < _SLOW * usual:
            # Over all ranks, the line that has grown most would be the one at which its victims wait.
            who, culprits = (laggard[0], [laggard[1]]) if laggard else ("", paces)
            where, share, usual_share = _grown(culprits, usual_shares)
            # Any loop has collectives, at its own rate. So without steps, only a line that has grown shows a slowdown.
            has_cause = counts_steps or share - usual_share >= _NOTABLE_GROWTH
            if has_cause and self._is_same_code(shares, _SAME_CODE if counts_steps else _SAME_CODE_WITHOUT_STEPS):
                self._since, self.current = start, SlowedDown(rate, usual, counts_steps, where, share, usual_share, who)
                return self.current
            self._usual.clear()
        if typical >= _SLOW * usual:  # The beginning of a slowdown must not lower the usual rate.
            self._usual.append((typical, shares))
        return None

    def _is_same_code(self, shares: Counter[int], least: float) -> bool:
        """Whether the lines that still run used to take the `least` share of the time."""
        usual = sum((earlier for _, earlier in self._usual), Counter[int]())
        return not shares or sum(share for line, share in usual.items() if line in shares) >= least * usual.total()

    def _latest(self) -> list[Milestone]:
        """Those of the last window, or as many of this phase as it takes to have a few gaps."""
        points = [point for point in self._steps.history if point.at >= self._phase_began]
        within = sum(at >= points[-1].at - self._window for at, _ in points)
        covers_window = within < len(points) or (points and points[-1].at - points[0].at >= self._window / 2)
        return points[-max(within, _FEWEST_GAPS + 1) :] if covers_window else []


def _grown(paces: Sequence[pb.Pace], usual: Counter[int]) -> tuple[str, float, float]:
    """The line whose share has grown most, with that share now and usually."""
    shares = mean_shares(paces)
    growth = (shares - usual).most_common(1)
    if not growth or growth[0][1] < _NOTABLE_GROWTH:
        line = next((line for line, share in shares.items() if share > 1 - _NOTABLE_GROWTH), None)
    else:
        line = growth[0][0]
    where = next((place.where for pace in paces for place in pace.places if place.line == line), "")
    return (where, shares[line], usual[line]) if line is not None else ("", 0, 0)
