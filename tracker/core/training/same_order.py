"""A DistributedSampler that shuffles gives the same order in each epoch, because nothing calls `set_epoch`."""

from tracker.core.training.scene import Scene, at, warning, who
from tracker_proto.kinds import WarningKind
from tracker_proto.v1 import tracker_pb2 as pb
from tracker_proto.v1.training_pb2 import Training

_PARTIAL_PASSES = 3  # One may be a warm-up, or a search for the learning rate.


def check(scene: Scene) -> pb.Warning | None:
    found = {rank: order for rank, training in scene.ranks.items() for order in training.orders if _repeats(order)}
    if not found:
        return None
    text = (
        f"{who(found, 'read')} the same order in each epoch{at(found[min(found)].where)}: the DistributedSampler "
        "shuffles by its epoch, which has never changed. Call `sampler.set_epoch(epoch)` before each epoch"
    )
    return warning(WarningKind.SAME_ORDER, text)


def _repeats(order: Training.Order) -> bool:
    return not order.has_changed and (order.whole_passes > 0 or order.passes >= _PARTIAL_PASSES)
