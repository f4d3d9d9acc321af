"""All the counts that one seat shows, and which of them is the training's. It has no I/O.

A script also counts its downloads, its evaluations and its retries. So a guessed count is believed only once it has
risen, and gives way only to a more trusted one, to one that has outlasted it, or to the phase that follows its end.
"""

import math
import zlib
from dataclasses import dataclass

from tracker.agent.watch import step_lines
from tracker.core.progress.count import Count, Reading, Trust
from tracker_proto.v1 import tracker_pb2 as pb

_RISES = 3
_WITH_LOSS = (Trust.EPOCH_LINES, Trust.LINES_WITH_LOSS)
_MOST_SERIES = 32
_LONGEST_INTERLUDE = 900.0


@dataclass(eq=False)
class _Series:
    count: Count
    is_believed: bool
    seconds: float = 0
    """For how long it has been the one that rose last."""
    lead: float = 0
    """For how long it has advanced while the chosen count stood."""


class Counts:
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
