"""What a record's steps say of each generation: when it trained, and how much of that a later one did again."""

import bisect
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tracker.records.events import Event


class StepPoint(NamedTuple):
    time: float
    step: int
    epoch: int
    position: int


@dataclass
class StepRun:
    """One count in one generation."""

    series: int
    counts_steps: bool
    is_comparable: bool = True
    """Its steps mean the same in every generation."""
    stride: int = 1
    points: list[StepPoint] = field(default_factory=list)
    lead: int = 1
    """The steps that it had made when it first showed one."""

    @property
    def seconds_per_step(self) -> float:
        first, last = self.points[0], self.points[-1]
        return (last.time - first.time) / max(last.position - first.position, 1)

    @property
    def began(self) -> float:
        return self.points[0].time - self.lead * self.seconds_per_step

    @property
    def ended(self) -> float:
        """It may have gone on for this long without showing another step."""
        return self.points[-1].time + 1.5 * self.stride * self.seconds_per_step

    @property
    def resumed_from(self) -> tuple[int, int]:
        return self.points[0].epoch, self.points[0].step - self.lead

    def time_of(self, epoch: int, step: int) -> float:
        """When it had made that step. Between recorded points, it is taken to have run evenly."""
        index = bisect.bisect_left(self.points, (epoch, step), key=lambda point: (point.epoch, point.step))
        before, after = self.points[max(index - 1, 0)], self.points[min(index, len(self.points) - 1)]
        if near := next((point for point in (before, after) if point.epoch == epoch), None):
            position: float = near.position + step - near.step
        elif before is after:
            return math.inf if index else -math.inf
        else:
            share = (epoch - before.epoch) / (after.epoch - before.epoch)
            position = before.position + share * (after.position - before.position)
        if after.position <= before.position:
            return before.time + (position - before.position) * self.seconds_per_step
        share = (position - before.position) / (after.position - before.position)
        return before.time + share * (after.time - before.time)


def runs_of(events: Sequence[Event]) -> dict[int, list[StepRun]]:
    """By generation, with the count that it ended by last."""
    runs: dict[int, dict[int, StepRun]] = {}
    for event in events:
        if event["event"] == "progress":
            own, series = runs.setdefault(event["generation"], {}), event["series"]
            run = own.pop(series, None) or StepRun(
                series, event["source"] != "collectives", points=[_point(event["first"])]
            )
            own[series], run.stride, point = run, max(event["stride"], 1), _point(event["latest"])
            run.is_comparable = run.counts_steps and not event.get("is_epoch_counted")
            if point.position > run.points[-1].position and point.time >= run.points[-1].time:
                run.points.append(point)
    leads: dict[int, int] = {}
    for run in (run for own in runs.values() for run in own.values()):
        # A script shows its step at the start of each stride, or at its end. A run from the first step tells which.
        if run.points[0].step <= run.stride:
            leads[run.series] = max(min(run.points[0].step + 1, run.stride), 1)
        run.lead = leads.get(run.series, run.stride)
    return {generation: list(own.values()) for generation, own in runs.items()}


def lost_from(runs: dict[int, list[StepRun]], ends_in_loop: bool) -> dict[int, float]:
    """By generation, the time from which a later one did its work again. It is NaN where that cannot be known."""
    lost: dict[int, float] = {}
    resumes: dict[int, tuple[int, int]] = {}  # By series, the earliest step that a later generation began from.
    for generation in sorted(runs, reverse=True):
        run = runs[generation][-1]
        if not lost:  # It is the last.
            lost[generation] = -math.inf if ends_in_loop else math.inf
        elif run.is_comparable and run.series in resumes:
            lost[generation] = run.time_of(*resumes[run.series])
        else:
            lost[generation] = math.nan
        if run.is_comparable:
            resumes[run.series] = min(resumes.get(run.series, run.resumed_from), run.resumed_from)
    return lost


def has_steps(runs: dict[int, list[StepRun]]) -> bool:
    return any(run.counts_steps for own in runs.values() for run in own)


def rates(runs: dict[int, list[StepRun]]) -> Iterator[dict[str, Any]]:
    """Each is the mean between two recorded points. Collectives count only in a job that has shown no steps."""
    by_steps = has_steps(runs)
    for generation, own in runs.items():
        if own[-1].counts_steps != by_steps:
            continue
        for before, after in itertools.pairwise(own[-1].points):
            if after.time > before.time:
                rate = (after.position - before.position) / (after.time - before.time)
                facts = {"generation": generation, "step": after.step if by_steps else None}
                yield {"start": before.time, "end": after.time, "per_second": rate, **facts}


def _point(stored: dict[str, Any]) -> StepPoint:
    return StepPoint(*(stored[key] for key in StepPoint._fields))
