"""A generation or a requeued run begins again near step 0, though the one before it got far."""

from collections.abc import Iterable

from tracker.core.progress.count import Trust
from tracker.core.progress.steps import Milestone
from tracker.core.training.checks import warning
from tracker_proto.kinds import WarningKind
from tracker_proto.v1 import tracker_pb2 as pb

_FAR_STEPS = 1000
_NEAR_START = 0.1  # Checkpoints at even gaps never lie further back than half of the way.
_FASTER, _SLACK_SECONDS = 2, 2.0


def check(earlier: pb.Steps, steps: pb.Steps, history: Iterable[Milestone], window: float) -> pb.Warning | None:
    """`history` has the points that `steps` has come through."""
    # A total that has shrunk is that of the steps which were left.
    is_same_count = (earlier.series, earlier.total) == (steps.series, steps.total)
    if not is_same_count or steps.source <= pb.Steps.COLLECTIVES or earlier.is_epoch_counted or steps.is_epoch_counted:
        return None
    seconds, gained = earlier.first.age - earlier.latest.age, earlier.latest.position - earlier.first.position
    if seconds <= 0 or not (seconds >= window or earlier.latest.step >= _FAR_STEPS):
        return None
    if not _begins_again(earlier.latest, steps) or _skips_ahead(history, gained / seconds, earlier.stride):
        return None
    is_guess = steps.weight < Trust.LINES_WITH_LOSS and steps.weight != Trust.EPOCH_LINES
    text = (
        f"the job has {'probably ' if is_guess else ''}not resumed: it began again at {_name(steps.first)}, though "
        f"it had reached {_name(earlier.latest)}, and may save over a better checkpoint. Have the script load its "
        "latest checkpoint, or give it the flag for that with --restart-args"
    )
    return warning(WarningKind.NOT_RESUMED, text, is_guess)


def _begins_again(reached: pb.Steps.Point, steps: pb.Steps) -> bool:
    first = steps.first
    if steps.latest.position <= first.position:
        return False
    if reached.epoch or first.epoch:  # A script may save only between epochs, and count them from 0 or from 1.
        return first.epoch <= 1 and reached.epoch >= first.epoch + 2
    return not reached.HasField("epoch") and first.step <= _NEAR_START * reached.step


def _skips_ahead(history: Iterable[Milestone], usual_rate: float, stride: int) -> bool:
    """A script may resume by running through the batches that it has had, or by moving its bar on."""
    (began, start), *later = history
    return any(
        position - start > _FASTER * usual_rate * (time - began + _SLACK_SECONDS) + stride for time, position in later
    )


def _name(point: pb.Steps.Point) -> str:
    return f"step {point.step:,} of epoch {point.epoch:,}" if point.HasField("epoch") else f"step {point.step:,}"
