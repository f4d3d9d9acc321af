"""Most ranks spend over a third of their time waiting for a DataLoader. One rank that does so is a straggler."""

import statistics

from tracker.core.training.scene import Scene, at, warning, who
from tracker_proto.kinds import WarningKind
from tracker_proto.v1 import tracker_pb2 as pb
from tracker_proto.v1.training_pb2 import Training
from worker._common.text import count

_SHARE = 1 / 3


def check(scene: Scene) -> pb.Warning | None:
    found = {rank: training.loader for rank, training in scene.ranks.items() if _starves(training)}
    if 2 * len(found) <= len(scene.seats):
        return None
    first, share = found[min(found)], statistics.median(loader.share for loader in found.values())
    gpu = f", and the GPU is idle for {1 - first.gpu_busy:.0%}" * (not scene.ranks[min(found)].is_on_cpu)
    text = (
        f"{who(found, 'wait')} for a DataLoader for {share:.0%} of the time{gpu}: it reads {first.dataset}"
        f"{at(first.where)} with {count(first.workers, 'worker') if first.workers else 'no workers'}. "
        "Raise `num_workers`, or make the dataset cheaper to read"
    )
    return warning(WarningKind.INPUT_BOUND, text)


def _starves(training: Training) -> bool:
    """A CPU that runs ahead of its GPU has to wait somewhere, so there the GPU must be idle too."""
    loader = training.loader
    return loader.share > _SHARE and (
        training.is_on_cpu or (loader.HasField("gpu_busy") and loader.gpu_busy < 1 - _SHARE)
    )
