"""Reads the training's progress off a launcher's seats, once a second, and folds it into what the tracker is told.

Lines are read here, and not as they stream past, so that a flood of them costs no more than a trickle.
"""

import itertools
import math
import time
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tracker.agent.watch import step_lines
from tracker.agent.watch.rising_numbers import RisingNumbers
from tracker.agent.watch.seat import WatchedSeat
from tracker.core.progress.count import Count, Reading, Trust
from tracker.core.progress.losses import Losses
from tracker.logs.patterns import StepPattern
from tracker_proto.kinds import WarningKind
from tracker_proto.limits import steps_interval
from tracker_proto.v1 import tracker_pb2 as pb

_SEATS_AT_EACH_END = 8
_OLDEST_READ, _NEWEST_READ = 4, 28
_COUNTED_LINES = 16
_PATTERN_SECONDS = 0.02
_PATTERN_STRIKES = 3
_RISES = 3
_WITH_LOSS = (Trust.EPOCH_LINES, Trust.LINES_WITH_LOSS)
_MOST_SERIES = 32
_LONGEST_INTERLUDE = 900.0

Dated = tuple[str, float]


@dataclass(eq=False)
class _Series:
    count: Count
    is_believed: bool
    seconds: float = 0
    """For how long it has been the one that rose last."""
    lead: float = 0
    """For how long it has advanced while the chosen count stood."""


class _StepCounts:
    """All the counts that one seat shows, and which of them is the training's.

    A script also counts its downloads, its evaluations and its retries. So a guessed count is believed only once it has
    risen, and gives way only to a more trusted one, to one that has outlasted it, or to the phase that follows its end.
    """

    def __init__(self, believed: set[str]) -> None:
        """`believed` holds the shapes that have proved themselves, in this generation or an earlier one."""
        self.rose_at = -math.inf
        """When a believed count last rose."""
        self._believed = believed
        self._series: dict[str, _Series] = {}
        self._chosen: _Series | None = None
        self._latest: _Series | None = None
        self._heading = Reading(0)

    @property
    def latest(self) -> Reading | None:
        """The step that the chosen count has reached."""
        return Reading(self._chosen.count.latest.step) if self._chosen else None

    def read(self, text: str, at: float) -> Reading | None:
        """Takes a `plain` line, and returns the step that it shows."""
        guess = step_lines.guess(text)
        if (not guess or guess.counts_epochs) and (heading := step_lines.heading(text)):
            self._heading = heading if heading.epochs else self._heading._replace(lap=heading.lap)
        if not guess:
            return None
        shape, reading = guess.shape, guess.reading
        usual, heading = self._series.get(shape), self._heading
        if not guess.counts_epochs and reading.epoch is None:
            reading = reading._replace(lap=reading.lap or heading.lap or reading.lap)
            # A count that began before any heading is summed up by them, and they name the epoch that has ended.
            if not usual or usual.count.first.epoch is not None:
                reading = reading._replace(epoch=heading.epoch, epochs=heading.epochs)
        other = f"{shape} of {reading.total}"
        if usual and usual.count.is_interrupted_by(reading, other in self._series):
            shape = other
        self.take(shape, guess.trust, reading, at)
        return reading

    def take(self, shape: str, trust: Trust, reading: Reading, at: float) -> bool:
        """Returns whether the count is new or has advanced."""
        if series := self._series.get(shape):
            earlier = max(series.count.latest.at, (self._latest or series).count.latest.at)
            if not series.count.take(reading, at):
                return False
            series.seconds += at - earlier
            series.lead += at - earlier
            if series.is_believed:
                self.rose_at = max(self.rose_at, at)
        else:
            self._make_room()
            count = Count(trust, zlib.crc32(shape.encode(errors="replace")), reading, at)
            series = self._series[shape] = _Series(count, trust >= Trust.FRAMEWORK or shape in self._believed)
        series.count.trust = max(series.count.trust, trust)
        if not series.is_believed and series.count.rises >= (1 if trust in _WITH_LOSS else _RISES):
            series.is_believed = True
            if len(self._believed) < _MOST_SERIES:
                self._believed.add(shape)
        if series.is_believed:
            self._choose(series)
        return True

    def told(self, now: float) -> pb.Steps | None:
        if not (self._chosen and self._latest):
            return None
        chosen, latest = self._chosen.count, self._latest.count
        # One bar has ended and another runs. Either may be the training's, and the other its preparation or its test.
        is_unsure = latest is not chosen and latest.trust == chosen.trust == Trust.PLAIN_BAR and chosen.is_finished
        return pb.Steps(weight=chosen.trust) if is_unsure else chosen.told(now)

    def _choose(self, latest: _Series) -> None:
        self._latest, chosen = latest, self._chosen or latest
        new, old = latest.count, chosen.count
        has_outlasted = new.trust == old.trust and latest.lead > min(chosen.seconds, _LONGEST_INTERLUDE)
        is_next_phase = new.trust >= Trust.LINES_WITH_LOSS and old.is_finished and new.first.at >= old.latest.at
        is_next_phase &= old.trust != Trust.PATTERN
        self._chosen = latest if new.trust > old.trust or has_outlasted or is_next_phase else chosen
        if self._chosen is latest:
            for series in self._series.values():
                series.lead = 0

    def _make_room(self) -> None:
        if len(self._series) >= _MOST_SERIES:
            others = [shape for shape, series in self._series.items() if series is not self._chosen]
            del self._series[min(others, key=lambda shape: self._series[shape].count.latest.at)]


class ProgressReader:
    def __init__(self, ranks: range, world_size: int, host: str, pattern: str, believed: set[str], now: float) -> None:
        self._ranks = ranks
        self._host = host
        self._pattern = StepPattern(pattern) if pattern else None
        self._strikes = 0
        ends = [*range(len(ranks))[:_SEATS_AT_EACH_END], *range(len(ranks))[-_SEATS_AT_EACH_END:]]
        self._seats = {seat: _StepCounts(believed) for seat in ends}
        self._losses = Losses()
        self._numbers = [RisingNumbers() for _ in ranks]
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
            self._numbers[view.seat].take((step_lines.plain(line), at) for line, at in lines[-_COUNTED_LINES:])
            if view.seat in self._seats:
                self._read_seat(view, lines, now, deadline)

    def rose_at(self, seat: int) -> float:
        """When any counter or bar of the seat last rose, whatever it counts, or -inf."""
        steps_rose_at = self._seats[seat].rose_at if seat in self._seats else -math.inf
        return max(self._numbers[seat].rose_at, steps_rose_at)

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
                if numbers := self._pattern.read(text):
                    found.append((Reading(*numbers), at))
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
