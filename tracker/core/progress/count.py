"""One count of steps, from the numbers that a script shows. Launchers and the tracker both keep such counts."""

from typing import NamedTuple, TypeAlias

from tracker_proto.v1 import tracker_pb2 as pb

Source: TypeAlias = pb.Steps.Source.ValueType


class Reading(NamedTuple):
    step: int
    total: int = 0
    epoch: int | None = None
    epochs: int = 0
    counts_epochs_from_zero: bool = False


class _Point(NamedTuple):
    step: int
    epoch: int | None
    position: int
    at: float

    def told(self, now: float) -> pb.Steps.Point:
        return pb.Steps.Point(step=self.step, epoch=self.epoch, position=self.position, age=max(now - self.at, 0))


class Count:
    def __init__(self, source: Source, series: int, reading: Reading, at: float) -> None:
        self.source = source
        self.series = series
        self.first = self.latest = _Point(reading.step, reading.epoch, reading.step, at)
        self.rises = 0
        """In a row."""
        self.stride = 0
        self._reading = reading
        self._is_zero_based = reading.counts_epochs_from_zero or reading.epoch == 0
        self._has_begun_again = self._runs_through_epochs = False

    @property
    def is_finished(self) -> bool:
        """It has reached its total, and nothing suggests that it will begin again."""
        return 0 < self._reading.total <= self.latest.step + 1 and not self._is_per_epoch

    def is_interrupted_by(self, reading: Reading, is_known: bool) -> bool:
        """Whether another loop has printed it in the same form, as an evaluation may. `is_known` if one has before."""
        own = self._reading
        if not (own.total and reading.total) or own.total == reading.total or own.epoch != reading.epoch:
            return False
        may_be_next_epoch = own.epoch is None and own.step + self.stride >= own.total
        return is_known or (reading.step < own.step and not may_be_next_epoch)

    def take(self, reading: Reading, at: float) -> bool:
        """Returns whether the count has advanced."""
        last, total = self.latest, self._reading.total
        is_new_epoch = reading.epoch != self._reading.epoch
        self._reading, self._is_zero_based = reading, self._is_zero_based or reading.epoch == 0
        epoch = last.epoch if reading.epoch is None else reading.epoch
        if reading.step > last.step:
            gained = reading.step - last.step
            self._runs_through_epochs |= is_new_epoch and not self._has_begun_again
            self.rises += 1
        elif is_new_epoch or (reading.step < last.step and (total or reading.step < last.step / 2)):
            gained = max(total - last.step, 0) + reading.step if reading.step < last.step else 0
            self._has_begun_again |= reading.step < last.step
            epoch = (last.epoch or 1) + 1 if reading.epoch is None else reading.epoch
            self.rises *= is_new_epoch
        else:  # It stands, or has gone back, as after a spike of the loss.
            self.latest = last._replace(step=reading.step)
            self.rises *= reading.step == last.step
            return False
        self.stride = self.stride or gained
        self.latest = _Point(reading.step, epoch, last.position + gained, at)
        return True

    def told(self, now: float) -> pb.Steps:
        reading = self._reading
        return pb.Steps(
            source=self.source,
            series=self.series,
            first=self.first.told(now),
            latest=self.latest.told(now),
            stride=self.stride,
            total=reading.total,
            epochs=reading.epochs,
            left=self._left(),
            is_epoch_counted=reading.epoch is None and self.latest.epoch is not None,
        )

    @property
    def _is_per_epoch(self) -> bool:
        return self._has_begun_again or (self._reading.epoch is not None and not self._runs_through_epochs)

    def _left(self) -> int | None:
        step, total, epoch, epochs, _ = self._reading
        if not 0 <= step <= total or not total:
            return None
        if not self._is_per_epoch:
            return total - step
        if epoch is None or not epochs:
            return None
        return min(max(epochs - epoch - self._is_zero_based, 0) * total + total - step, 2**63)


def mark_of(steps: pb.Steps) -> tuple[int, int] | None:
    """What says which of two generations has come further, if anything does."""
    is_comparable = steps.source > pb.Steps.COLLECTIVES and not steps.is_epoch_counted
    return (steps.latest.epoch, steps.latest.step) if is_comparable else None
