"""The job's step in one generation: which member's count to go by, and how fast it rises."""

import collections
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from tracker.core.model.context import Context
from tracker.core.model.notices import Advanced
from tracker.core.progress.count import Count, Reading, Trust
from tracker.core.progress.losses import Losses
from tracker_proto.v1 import tracker_pb2 as pb

_RATE_SECONDS = 60.0
_POINTS_PER_WINDOW, _WINDOWS_KEPT = 60, 4
_OVERDUE_GAPS, _OVERDUE_SECONDS = 3, 5.0
_OLDEST = 1e9


class Milestone(NamedTuple):
    at: float
    position: int


class JobSteps:
    def __init__(self, context: Context, window: float) -> None:
        self._context = context
        self._spacing = max(window if window < math.inf else _RATE_SECONDS, 1) / _POINTS_PER_WINDOW
        self._rate_seconds = min(window, _RATE_SECONDS)
        self.history = collections.deque[Milestone](maxlen=_POINTS_PER_WINDOW * _WINDOWS_KEPT)
        self.stepped_at = -math.inf
        """When a step last rose. Collectives do not count here."""
        self.phase_began = -math.inf
        """When the count, or its total, was last a new one. Rates from before then are those of other work."""
        self._steps = pb.Steps()
        self._rank = 0
        self._heard_at = self._reached_at = -math.inf
        self._logged: tuple[int, Count] | None = None
        self._losses: dict[int, Losses] = {}

    @property
    def series(self) -> tuple[int, int]:
        return self._steps.source, self._steps.series

    def hear(self, rank: int, steps: pb.Steps) -> None:
        """Goes by the most trusted count, and among equals by the lowest rank's."""
        held = self._steps
        if rank != self._rank and (steps.weight, -rank) < (held.weight, -self._rank):
            return
        is_same = (steps.source, steps.series) == self.series and steps.latest.position >= held.latest.position
        if is_same and rank == self._rank and steps.latest.position == held.latest.position:
            if steps.HasField("loss") and str(steps.loss) != str(held.loss):  # It may be shown after its step.
                held.loss = steps.loss
                self._context.emit(Advanced(self.now()))
            return
        now = self._context.awake
        self._steps, self._rank, self._heard_at = steps, rank, now
        self._reached_at = now - _seconds(steps.latest.age)
        if not is_same:
            self.history.clear()
            self.history.append(Milestone(now - _seconds(steps.first.age), steps.first.position))
            self.phase_began = self.history[0].at
        elif steps.total != held.total or (steps.is_epoch_counted and steps.latest.epoch != held.latest.epoch):
            self.phase_began = self._reached_at  # What begins again and names no epoch may be a sweep's next trial.
        self._remember(Milestone(self._reached_at, steps.latest.position))
        if steps.source > pb.Steps.COLLECTIVES and steps.latest.position > steps.first.position:
            self.stepped_at = self._reached_at
        self._context.emit(Advanced(self.now()))

    def hear_logged(self, rank: int, host: str, readings: Sequence[Reading]) -> list[pb.Warning]:
        """Takes what `log_tracker(…, step=N)` has said, and returns new warnings. It follows the lowest rank."""
        now = self._context.awake
        if self._logged is None or rank < self._logged[0]:
            self._logged = rank, Count(Trust.LOG_TRACKER, 0, readings[0], now)
        followed, count = self._logged
        losses = self._losses.setdefault(rank, Losses())
        warnings = [warning for one in readings if (warning := losses.take(rank, host, one.losses, one))]
        if rank == followed:
            for reading in readings:
                count.take(reading, now)
            steps = count.told(now)
            steps.MergeFrom(pb.Steps(loss=losses.latest(rank)))
            self.hear(rank, steps)
        return warnings

    def now(self) -> pb.Steps:
        """Its source is NONE while nothing is known."""
        steps = pb.Steps()
        if self._steps.source:
            steps.CopyFrom(self._steps)
            for point in (steps.first, steps.latest):
                point.age = _seconds(point.age) + self._context.awake - self._heard_at
            steps.ClearField("per_second")
            steps.ClearField("due_in")
            if len(self.history) > 1:
                steps.per_second, steps.due_in = self._pace()
        return steps

    def longest_gap(self, seconds: float) -> float:
        """The longest time without a rise that reaches into the last `seconds`."""
        now = self._context.awake
        times = [-math.inf, *(at for at, _ in self.history), now]
        gaps = itertools.pairwise(times)
        return max(end - max(start, now - seconds) for start, end in gaps if end > now - seconds)

    def _remember(self, point: Milestone) -> None:
        history = self.history
        if len(history) > 2 and history[-1].at - history[-2].at < self._spacing:
            history.pop()
        if point.at > history[-1].at and point.position > history[-1].position:
            history.append(point)

    def _pace(self) -> tuple[float, float]:
        """The rate, and how soon the next step is overdue. From then on the wait counts, and the rate falls to 0."""
        *earlier, (end, reached) = self.history
        recent = [point for point in earlier if point.at >= end - self._rate_seconds] or earlier[-1:]
        (start, began), now = recent[0], self._context.awake
        due = end + _OVERDUE_GAPS * (end - start) / len(recent) + _OVERDUE_SECONDS
        return (reached - began) / ((now if now > due else end) - start), due - now


def _seconds(age: float) -> float:
    return age if 0 < age < _OLDEST else 0
