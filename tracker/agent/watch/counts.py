"""All the counts that one seat shows, and which of them is the training's. It has no I/O.

A script also counts its downloads, its evaluations and its retries. So a guessed count is believed only after several
rises, and gives way only to one with better evidence, or to one that has outlasted it.
"""

import math
import zlib
from dataclasses import dataclass

from tracker.agent.watch.step_lines import Evidence, Guess
from tracker.core.progress.count import Count, Reading, Source
from tracker_proto.v1 import tracker_pb2 as pb

_RISES = 3
_AGREEMENTS = 3
_MOST_SERIES = 32
_LONGEST_INTERLUDE = 900.0
_FRAME_SECONDS = 3.0


@dataclass(eq=False)
class _Series:
    count: Count
    weight: int
    is_believed: bool
    seconds: float = 0
    """For how long it has been the one that rose last."""
    lead: float = 0
    """The same, since the chosen one last rose."""
    agreements: int = 0


class Counts:
    def __init__(self, believed: set[str]) -> None:
        """`believed` holds the shapes that have proved themselves, in this generation or an earlier one."""
        self.rose_at = -math.inf
        """When a believed count last rose."""
        self._believed = believed
        self._series: dict[str, _Series] = {}
        self._chosen: _Series | None = None
        self._latest: _Series | None = None

    def guessed(self, guess: Guess, at: float) -> None:
        source = pb.Steps.TQDM if guess.is_bar else pb.Steps.LINES
        shape, other = guess.shape, f"{guess.shape} of {guess.reading.total}"
        if (usual := self._series.get(shape)) and usual.count.is_interrupted_by(guess.reading, other in self._series):
            shape = other
        series = self._take(shape, source, guess.evidence, guess.reading, at)
        if series and not guess.is_bar:
            self._confirm_bars(series.count, at)

    def given(self, source: Source, weight: int, reading: Reading, at: float) -> None:
        """For a count that is no guess."""
        self._believed.add(shape := str(source))
        self._take(shape, source, weight, reading, at)

    def told(self, now: float) -> pb.Steps | None:
        chosen, latest = self._chosen, self._latest
        if not (chosen and latest):
            return None
        # One bar has ended and another runs. Either may be the training's, and the other its preparation or its test.
        is_unsure = latest is not chosen and latest.weight == chosen.weight and chosen.count.is_finished
        steps = pb.Steps() if is_unsure and latest.count.source == pb.Steps.TQDM else chosen.count.told(now)
        steps.weight = chosen.weight
        return steps

    def _take(self, shape: str, source: Source, weight: int, reading: Reading, at: float) -> _Series | None:
        if series := self._series.get(shape):
            earlier = max(series.count.latest.at, (self._latest or series).count.latest.at)
            if not series.count.take(reading, at):
                return None
            series.seconds += at - earlier
            series.lead += at - earlier
            if series.is_believed:
                self.rose_at = max(self.rose_at, at)
        else:
            self._make_room()
            count = Count(source, zlib.crc32(shape.encode(errors="replace")), reading, at)
            series = self._series[shape] = _Series(count, weight, shape in self._believed)
        series.weight = max(series.weight, weight)
        if series.count.rises >= _RISES and not series.is_believed:
            series.is_believed = True
            self._believed.update([shape] * (len(self._believed) < _MOST_SERIES))
        if series.is_believed:
            self._choose(series)
        return series

    def _choose(self, latest: _Series) -> None:
        self._latest, chosen = latest, self._chosen or latest
        has_outlasted = latest.weight == chosen.weight and latest.lead > min(chosen.seconds, _LONGEST_INTERLUDE)
        self._chosen = latest if latest.weight > chosen.weight or has_outlasted else chosen
        if self._chosen is latest:
            for series in self._series.values():
                series.lead = 0

    def _confirm_bars(self, lines: Count, at: float) -> None:
        """A plain bar that shows the lines' own step is the training's, and it knows the total."""
        for series in self._series.values():
            bar = series.count
            if series.weight == Evidence.PLAIN_BAR and at - bar.latest.at < _FRAME_SECONDS and not bar.is_finished:
                agrees = abs(lines.latest.step - bar.latest.step) <= 2 * bar.stride + 1
                series.agreements = series.agreements + 1 if agrees else 0
                series.weight = Evidence.TRAINING_BAR if series.agreements >= _AGREEMENTS else series.weight

    def _make_room(self) -> None:
        if len(self._series) >= _MOST_SERIES:
            others = [shape for shape, series in self._series.items() if series is not self._chosen]
            del self._series[min(others, key=lambda shape: self._series[shape].count.latest.at)]
