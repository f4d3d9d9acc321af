"""One count of steps, from the numbers that a script shows. Launchers and the tracker both keep such counts."""

import enum
from typing import NamedTuple

from tracker_proto.v1 import tracker_pb2 as pb


class Trust(enum.IntEnum):
    """Of several counts, the most trusted is the job's. It travels as `Steps.weight`."""

    COLLECTIVES = enum.auto()
    EPOCH_LINES = enum.auto()
    PLAIN_BAR = enum.auto()
    LINES = enum.auto()
    LINES_WITH_LOSS = enum.auto()
    TRAINING_BAR = enum.auto()
    FRAMEWORK = enum.auto()
    LOG_TRACKER = enum.auto()
    PATTERN = enum.auto()


_SOURCES = {
    Trust.COLLECTIVES: pb.Steps.COLLECTIVES,
    **dict.fromkeys((Trust.EPOCH_LINES, Trust.LINES, Trust.LINES_WITH_LOSS), pb.Steps.LINES),
    **dict.fromkeys((Trust.PLAIN_BAR, Trust.TRAINING_BAR), pb.Steps.TQDM),
    Trust.FRAMEWORK: pb.Steps.FRAMEWORK,
    Trust.LOG_TRACKER: pb.Steps.LOG_TRACKER,
    Trust.PATTERN: pb.Steps.PATTERN,
}


class Reading(NamedTuple):
    step: int
    total: int = 0
    epoch: int | None = None
    epochs: int = 0
    is_exact: bool = False
    """It is from a framework's loop, whose epochs count from 0 and have `total` steps each."""
    losses: str = ""
    """Those that came with it and in no line, as in `loss=0.3`."""
    lap: str | None = None
    """The number that a loop around this count shows, as in `fold 2`. Empty if there may be one, and None if not."""


class _Reached(NamedTuple):
    step: int
    epoch: int | None
    position: int
    at: float

    def told(self, now: float) -> pb.Steps.Point:
        return pb.Steps.Point(step=self.step, epoch=self.epoch, position=self.position, age=max(now - self.at, 0))


class Count:
    def __init__(self, trust: Trust, series: int, reading: Reading, at: float) -> None:
        self.trust = trust
        self.series = series
        self.first = self.latest = _Reached(reading.step, reading.epoch, reading.step, at)
        self.rises = 0
        """In a row."""
        self.stride = 0
        self._reading = reading
        self._is_zero_based = reading.is_exact or reading.epoch == 0
        self._has_begun_again = self._runs_through_epochs = False

    @property
    def is_finished(self) -> bool:
        """It has reached its total, and no epoch is known to follow."""
        reading = self._reading
        is_last_epoch = reading.epoch is None or self._left() in (0, 1)
        return 0 < reading.total <= self.latest.step + 1 and is_last_epoch

    def is_interrupted_by(self, reading: Reading, is_known: bool) -> bool:
        """Whether another loop has printed it in the same form, as an evaluation may. `is_known` if one has before."""
        own = self._reading
        if not (own.total and reading.total) or own.total == reading.total or own.epoch != reading.epoch:
            return False
        may_be_next_epoch = own.epoch is None and own.step + self.stride >= own.total
        return is_known or (reading.step < own.step and not may_be_next_epoch)

    def take(self, reading: Reading, at: float) -> bool:
        """Returns whether the count has advanced."""
        last, before = self.latest, self._reading
        is_new_epoch = reading.epoch != before.epoch
        self._reading, self._is_zero_based = reading, self._is_zero_based or reading.epoch == 0
        epoch = last.epoch if reading.epoch is None else reading.epoch
        # Some scripts print only each epoch's last step. A bar or a loop shows that too, just before it begins again.
        is_whole_epoch = is_new_epoch and last.step == reading.total and _SOURCES[self.trust] == pb.Steps.LINES
        if reading.step > last.step:
            gained = reading.step - last.step
            is_new_lap = before.lap not in ("", reading.lap)
            self._runs_through_epochs |= (is_new_epoch or is_new_lap) and not reading.is_exact
            self.rises += 1
        elif is_whole_epoch or (
            reading.step < last.step and (is_new_epoch or before.total or reading.step < last.step / 2)
        ):
            gained = max(before.total - last.step, 0) + reading.step
            self._has_begun_again = True
            epoch = (last.epoch or 1) + 1 if reading.epoch is None else reading.epoch
            self.rises = self.rises + 1 if is_new_epoch else 0
        else:  # It stands, or has gone back, as after a spike of the loss.
            self._reading = reading._replace(epoch=before.epoch, lap=before.lap)
            self.latest = last._replace(step=reading.step)
            self.rises = self.rises if reading.step == last.step else 0
            return False
        self.stride = self.stride or gained
        self.latest = _Reached(reading.step, epoch, last.position + gained, at)
        return True

    def told(self, now: float) -> pb.Steps:
        reading = self._reading
        return pb.Steps(
            source=_SOURCES[self.trust],
            weight=self.trust,
            series=self.series,
            first=self.first.told(now),
            latest=self.latest.told(now),
            stride=self.stride,
            total=reading.total,
            epochs=reading.epochs,
            left=self._left(),
            is_epoch_counted=reading.epoch is None and self.latest.epoch is not None,
        )

    def _left(self) -> int | None:
        """The steps until the job's end, if the total is known to be the job's, or to be that of each of its epochs."""
        reading = self._reading
        if not 0 <= reading.step <= reading.total or not reading.total:
            return None
        left = reading.total - reading.step
        is_in_a_loop = reading.epoch is not None or reading.lap is not None
        if not self._has_begun_again and (self._runs_through_epochs or not is_in_a_loop):
            return left
        if reading.epoch is None or not reading.epochs:
            return None
        later_epochs = max(reading.epochs - reading.epoch - (1 if self._is_zero_based else 0), 0)
        if later_epochs and not (self._has_begun_again or reading.is_exact):
            return None  # Until an epoch has ended, the total may be the job's or the epoch's.
        return min(later_epochs * reading.total + left, 2**63)


def mark_of(steps: pb.Steps) -> tuple[int, int] | None:
    """What says which of two generations has come further, if anything does."""
    is_comparable = steps.source > pb.Steps.COLLECTIVES and not steps.is_epoch_counted
    return (steps.latest.epoch, steps.latest.step) if is_comparable else None
