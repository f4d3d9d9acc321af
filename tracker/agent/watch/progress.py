"""Reads the training's progress off a launcher's seats, once a second, and folds it into what the tracker is told.

Lines are read here, and not as they stream past, so that a flood of them costs no more than a trickle.
"""

import itertools
import math
import time
from collections.abc import Iterable, Sequence

from tracker.agent.watch import step_lines
from tracker.agent.watch.counters import Counters
from tracker.agent.watch.counts import Counts
from tracker.agent.watch.seat import WatchedSeat
from tracker.core.progress.count import Count, Reading, Trust
from tracker.core.progress.losses import Losses
from tracker.logs.step_pattern import StepPattern
from tracker_proto.kinds import WarningKind
from tracker_proto.pacing import steps_interval
from tracker_proto.v1 import tracker_pb2 as pb

_SEATS_AT_EACH_END = 8
_OLDEST_READ, _NEWEST_READ = 4, 28
_COUNTED_LINES = 16
_PATTERN_SECONDS = 0.02
_PATTERN_STRIKES = 3

Dated = tuple[str, float]


class Progress:
    def __init__(self, ranks: range, world_size: int, host: str, pattern: str, believed: set[str], now: float) -> None:
        self._ranks = ranks
        self._host = host
        self._pattern = StepPattern(pattern) if pattern else None
        self._strikes = 0
        ends = [*range(len(ranks))[:_SEATS_AT_EACH_END], *range(len(ranks))[-_SEATS_AT_EACH_END:]]
        self._seats = {seat: Counts(believed) for seat in ends}
        self._losses = Losses()
        self._counters = [Counters() for _ in ranks]
        self._collectives: Count | None = None
        self._interval = steps_interval(ranks, world_size)
        self._due = now + self._interval * ranks.start / world_size
        self._told: object = None
        self._warnings: list[pb.Warning] = []
        self._warnings_told = 0

    def read(self, views: Iterable[WatchedSeat], now: float) -> None:
        deadline = time.thread_time() + _PATTERN_SECONDS
        for view in views:
            lines = [(text, now - age) for text, age in view.take_lines()]
            self._counters[view.seat].take((step_lines.plain(line), at) for line, at in lines[-_COUNTED_LINES:])
            if view.seat in self._seats:
                self._read_seat(view, lines, now, deadline)

    def rose_at(self, seat: int) -> float:
        """When any counter or bar of the seat last rose, whatever it counts, or -inf."""
        steps_rose_at = self._seats[seat].rose_at if seat in self._seats else -math.inf
        return max(self._counters[seat].rose_at, steps_rose_at)

    def news(self, now: float, is_urgent: bool = False) -> pb.Seen | None:
        """Returns what the tracker does not know yet, unless it is too soon to tell."""
        seen = pb.Seen(warnings=self._warnings[self._warnings_told :])
        self._warnings_told = len(self._warnings)
        if (is_urgent or now >= self._due) and (steps := self._best(now)):
            summary = steps.seat, steps.source, steps.series, steps.latest.position, str(steps.loss)
            if summary != self._told:
                self._told, self._due = summary, now + self._interval
                seen.steps.CopyFrom(steps)
        return seen if seen.warnings or seen.HasField("steps") else None

    def forget_told(self) -> None:
        self._told, self._warnings_told = None, 0

    def _best(self, now: float) -> pb.Steps | None:
        best = None
        if self._collectives and self._collectives.rises > 2:
            best = self._collectives.told(now)
        for seat, counts in self._seats.items():
            if (steps := counts.told(now)) and (best is None or steps.weight > best.weight):
                best, steps.seat = steps, seat
        if best and (loss := self._losses.latest(self._ranks[best.seat])) is not None:
            best.loss = loss
        return best

    def _read_seat(self, view: WatchedSeat, lines: Sequence[Dated], now: float, deadline: float) -> None:
        counts, rank = self._seats[view.seat], self._ranks[view.seat]
        for reading, at in self._match(lines, deadline):
            counts.take(str(pb.Steps.PATTERN), Trust.PATTERN, reading, at)
        if (loop := view.loop) and counts.take(str(pb.Steps.FRAMEWORK), Trust.FRAMEWORK, loop, now):
            self._take_losses(rank, step_lines.plain(loop.losses), loop, loop.losses)
        for line, text, at in _telling(lines):
            own = counts.read(text, at)
            if "loss" in text:
                self._take_losses(rank, text, own or counts.latest, line)
        if rank == 0 and (begun := sum(view.observer.sample.counts.values())):
            self._collectives = self._collectives or Count(Trust.COLLECTIVES, 0, Reading(begun), view.heard_at)
            self._collectives.take(Reading(begun), view.heard_at)

    def _match(self, lines: Sequence[Dated], deadline: float) -> list[tuple[Reading, float]]:
        """From the newest line back, for as long as the time allows."""
        found: list[tuple[Reading, float]] = []
        for text, at in reversed(lines):
            if not self._pattern or len(found) >= _NEWEST_READ or time.thread_time() > deadline:
                break
            try:
                found += [(Reading(*numbers), at)] if (numbers := self._pattern.read(text)) else []
            except TimeoutError:
                self._strike()
                break
        return found[::-1]

    def _strike(self) -> None:
        self._strikes += 1
        if self._strikes >= _PATTERN_STRIKES:
            self._pattern = None
            text = f"--progress is too slow on the lines of {self._host}, and is no longer used there; simplify it"
            self._warnings.append(pb.Warning(kind=WarningKind.PATTERN, text=text, job_wide=True))

    def _take_losses(self, rank: int, text: str, reading: Reading | None, line: str) -> None:
        if warning := self._losses.take(rank, self._host, text, reading, line):
            self._warnings.append(warning)


def _telling(lines: Sequence[Dated]) -> list[tuple[str, str, float]]:
    """The first few and the latest of the lines that are worth a closer look, each with its plain form too."""

    def pick(some: Iterable[Dated], most: int) -> list[tuple[str, str, float]]:
        plain = ((line, step_lines.plain(line), at) for line, at in some)
        return list(itertools.islice((one for one in plain if step_lines.may_count(one[1])), most))

    if not step_lines.may_count("\n".join(line for line, _ in lines).lower()):
        return []
    newest = pick(reversed(lines), _NEWEST_READ + _OLDEST_READ)[::-1]
    return newest if len(newest) < _NEWEST_READ + _OLDEST_READ else pick(lines, _OLDEST_READ) + newest[_OLDEST_READ:]
