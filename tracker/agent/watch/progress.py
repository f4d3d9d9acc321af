"""Reads the training's progress off a launcher's seats, once a second, and folds it into what the tracker is told.

Lines are read here, and not as they stream past, so that a flood of them costs no more than a trickle.
"""

import itertools
import math
import time
from collections.abc import Callable, Iterable, Sequence

from tracker.agent.watch import step_lines
from tracker.agent.watch.counters import Counters
from tracker.agent.watch.counts import Counts
from tracker.agent.watch.losses import Losses
from tracker.agent.watch.seat import WatchedSeat
from tracker.core.progress.count import Count, Reading
from tracker.core.progress.steps import PATTERN_WEIGHT
from tracker.logs.step_pattern import StepPattern
from tracker_proto import limits
from tracker_proto.kinds import WarningKind
from tracker_proto.pacing import steps_interval
from tracker_proto.v1 import tracker_pb2 as pb
from worker._common.text import cut, encodable

_SEATS_AT_EACH_END = 8
_OLDEST_READ, _NEWEST_READ = 4, 28
_COUNTED_LINES = 16
_PATTERN_SECONDS = 0.02
_PATTERN_STRIKES = 3
_COLLECTIVES_WEIGHT, _FRAMEWORK_WEIGHT = 1, 50

Dated = tuple[str, float]


class Progress:
    def __init__(self, ranks: range, world_size: int, host: str, pattern: str, believed: set[str], now: float) -> None:
        self._ranks = ranks
        self._host = host
        self._pattern = StepPattern(pattern) if pattern else None
        self._strikes = 0
        ends = [*range(len(ranks))[:_SEATS_AT_EACH_END], *range(len(ranks))[-_SEATS_AT_EACH_END:]]
        self._seats = {seat: (Counts(believed), Losses()) for seat in ends}
        self._counters = [Counters() for _ in ranks]
        self._collectives: Count | None = None
        self._interval = steps_interval(ranks, world_size)
        self._due = now + self._interval * ranks.start / world_size
        self._told: object = None
        self._warnings: dict[str, pb.Warning] = {}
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
        steps_rose_at = self._seats[seat][0].rose_at if seat in self._seats else -math.inf
        return max(self._counters[seat].rose_at, steps_rose_at)

    def news(self, now: float, is_urgent: bool = False) -> pb.Seen | None:
        """Returns what the tracker does not know yet, unless it is too soon to tell."""
        seen = pb.Seen(warnings=list(self._warnings.values())[self._warnings_told :])
        self._warnings_told = len(self._warnings)
        if (is_urgent or now >= self._due) and (steps := self._best(now)):
            summary = steps.seat, steps.source, steps.series, steps.latest.position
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
            best.weight = _COLLECTIVES_WEIGHT
        for seat, (counts, _) in self._seats.items():
            if (steps := counts.told(now)) and (best is None or steps.weight > best.weight):
                best, steps.seat = steps, seat
        return best

    def _read_seat(self, view: WatchedSeat, lines: Sequence[Dated], now: float, deadline: float) -> None:
        counts, losses = self._seats[view.seat]
        for reading, at in self._match(lines, deadline):
            counts.given(pb.Steps.PATTERN, PATTERN_WEIGHT, reading, at)
        if loop := view.loop:
            counts.given(pb.Steps.FRAMEWORK, _FRAMEWORK_WEIGHT, loop, now)
        for line, text, at in _telling(lines, lambda text: "loss" in text or step_lines.may_count(text)):
            if guess := step_lines.guess(text):
                counts.guessed(guess, at)
            if "loss" in text and "nan" not in self._warnings and losses.is_nan(text):
                self._warn_of_nan(view.seat, line, guess, now)
        if self._ranks[view.seat] == 0 and (begun := sum(view.observer.sample.counts.values())):
            self._collectives = self._collectives or Count(pb.Steps.COLLECTIVES, 0, Reading(begun), view.heard_at)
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
            self._warnings["pattern"] = pb.Warning(kind=WarningKind.PATTERN, text=text, is_jobs=True)

    def _warn_of_nan(self, seat: int, line: str, guess: step_lines.Guess | None, now: float) -> None:
        steps = self._best(now)
        step = steps.latest.step if steps and steps.source > pb.Steps.COLLECTIVES else guess and guess.reading.step
        when = "" if step is None else f" at step {step:,}"
        text = f"the loss is nan{when}, on rank {self._ranks[seat]} on {self._host}: {line.strip()}"
        self._warnings["nan"] = pb.Warning(
            kind=WarningKind.NAN, text=encodable(cut(text, 8 * limits.LAST_LINE_CHARS)), is_jobs=True
        )


def _telling(lines: Sequence[Dated], may_tell: Callable[[str], bool]) -> list[tuple[str, str, float]]:
    """The first few and the latest of the lines that are worth a closer look, each with its plain form too."""

    def pick(some: Iterable[Dated], most: int) -> list[tuple[str, str, float]]:
        plain = ((line, step_lines.plain(line), at) for line, at in some)
        return list(itertools.islice((one for one in plain if may_tell(one[1])), most))

    if not may_tell("\n".join(line for line, _ in lines).lower()):
        return []
    newest = pick(reversed(lines), _NEWEST_READ + _OLDEST_READ)[::-1]
    return newest if len(newest) < _NEWEST_READ + _OLDEST_READ else pick(lines, _OLDEST_READ) + newest[_OLDEST_READ:]
