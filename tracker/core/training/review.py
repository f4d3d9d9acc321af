"""Gathers what a generation's ranks tell of their training, and runs the checks on it."""

import math

from tracker.core.group.seats import Seats
from tracker.core.model.context import Alarm, Context
from tracker.core.progress.steps import JobSteps
from tracker.core.progress.warnings import Warnings
from tracker.core.training.checks import CHECKS, Reports, not_resumed
from tracker_proto.limits import pace_interval
from tracker_proto.v1 import tracker_pb2 as pb
from tracker_proto.v1.training_pb2 import Training

_GATHERING_SECONDS = 2.5  # Ranks begin their windows within a sample and a check of each other.


class Review:
    def __init__(
        self,
        context: Context,
        window: float,
        seats: Seats,
        steps: JobSteps,
        earlier: pb.Steps,
        warnings: Warnings,
        generation: int,
    ) -> None:
        """`earlier` is how far the job had come before this generation."""
        self._ranks: dict[int, Training] = {}
        self._reports = Reports(self._ranks, seats, window)
        self._steps = steps
        self._earlier = earlier
        self._warnings = warnings
        self._generation = generation
        self._alarm, self._resume_alarm = Alarm(context), Alarm(context)
        self._has_news = self._has_judged_resume = False
        self._is_on = window < math.inf
        if earlier.source:
            self._resume_alarm.set(window, self._await_steps)

    def hear(self, rank: int, training: Training) -> None:
        """A judgement reads every rank, so the larger the job, the longer it gathers news for one."""
        self._ranks[rank] = training
        if self._is_on and not self._has_news:
            self._has_news = True
            self._alarm.set(pace_interval(_GATHERING_SECONDS, len(self._reports.seats)), self._judge)

    def conclude(self) -> None:
        """At the generation's end, it goes by whatever it has."""
        if self._is_on:
            self._judge()
            self._judge_resume()
        self.stop()

    def reached(self) -> pb.Steps:
        """For the next generation. A count that has once begun again with an epoch may do so at any start."""
        steps = self._steps.now()
        steps.is_epoch_counted |= self._earlier.is_epoch_counted and self._earlier.series == steps.series
        return steps if steps.source > pb.Steps.COLLECTIVES else self._earlier

    def stop(self) -> None:
        self._is_on = False
        self._alarm.cancel()
        self._resume_alarm.cancel()

    def _judge(self) -> None:
        self._has_news = False
        for check in CHECKS:
            self._warn(check(self._reports))

    def _await_steps(self) -> None:
        steps, window = self._steps.now(), self._reports.window
        if (left := window - steps.first.age) > 0 or steps.series != self._earlier.series:
            self._resume_alarm.set(max(left, 1), self._await_steps)
        else:
            self._judge_resume()

    def _judge_resume(self) -> None:
        if not self._has_judged_resume:  # Only once, since the history forgets how the count began.
            self._has_judged_resume = True
            self._warn(not_resumed(self._earlier, self._steps.now(), self._steps.history, self._reports.window))

    def _warn(self, warning: pb.Warning | None) -> None:
        if warning:
            self._warnings.hear(warning, "", self._generation)
