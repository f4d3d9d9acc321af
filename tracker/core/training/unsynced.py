"""A model in DDP is trained without its wrapper, and nothing else averages its gradients.

Accumulation and local SGD go through the wrapper. A frozen, evaluated or averaged copy has no optimizer.
"""

from tracker.core.training.scene import Scene, at, warning, who
from tracker_proto.kinds import WarningKind
from tracker_proto.v1 import tracker_pb2 as pb
from tracker_proto.v1.training_pb2 import Training

_FEWEST_STEPS = _FEWEST_CALLS = 3
_METRICS_ELEMENTS = 16
_GLANCES_PER_COLLECTIVE = 5  # With this many for each collective of a step, a large one would have been among them.


def check(scene: Scene) -> pb.Warning | None:
    found = {
        rank: replica
        for rank, training in scene.ranks.items()
        for replica in training.replicas
        if _is_bypassed(replica) and not _may_be_averaged_by_hand(replica, training)
    }
    # A rank that has seen a large reduction speaks for its peers, whose glances may have missed it.
    if not found or any(one.largest_reduced > _METRICS_ELEMENTS for one in scene.ranks.values()):
        return None
    first, is_guess = found[min(found)], any(one.collectives for one in found.values())
    called_at = next((one.called_at for one in found.values() if one.called_at), "")
    text = (
        f"{who(found, 'train', is_guess)} {first.model} without averaging its gradients, so the replicas drift apart: "
        f"{first.steps:,} steps have gone past its DistributedDataParallel. "
        f"Call the wrapper{f' from {first.where}' * bool(first.where)}, and not the model inside it{at(called_at)}"
    )
    return warning(WarningKind.UNSYNCED, text, is_guess)


def _is_bypassed(replica: Training.Replica) -> bool:
    """A wrapper that was called may have been called only to evaluate."""
    is_unused = not replica.was_called or (replica.direct_calls >= _FEWEST_CALLS and not replica.wrapped_calls)
    is_trained = replica.ranks > 1 and replica.steps >= _FEWEST_STEPS
    return is_trained and is_unused and not (replica.has_reduced or replica.is_customised)


def _may_be_averaged_by_hand(replica: Training.Replica, training: Training) -> bool:
    """A collective in each step may carry the gradients, or only the loss for a log."""
    per_step = replica.collectives / replica.steps
    has_seen_all = training.reductions >= _GLANCES_PER_COLLECTIVE * per_step
    could_carry_all = training.largest_reduced * max(per_step, 1) >= replica.weights
    return could_carry_all or (per_step >= 0.5 and not has_seen_all)
