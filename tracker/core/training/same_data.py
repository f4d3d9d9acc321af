"""Ranks that average their gradients train on the same batches."""

from collections import defaultdict

from tracker.core.training.scene import Scene, at, warning, who
from tracker_proto.kinds import WarningKind
from tracker_proto.v1 import tracker_pb2 as pb
from tracker_proto.v1.training_pb2 import Training

_FEWEST_BATCHES = 3
_WHOLE = 0.75  # A model may be given a batch without its last token. A rank's slice of it is a half at most.


def check(scene: Scene) -> pb.Warning | None:
    alike = defaultdict[tuple[str, tuple[int, ...]], list[int]](list)
    for rank, training in scene.ranks.items():
        if training.world_size == len(scene.seats) and _trains_on_whole_batches(training.data):
            alike[training.data.group, tuple(training.data.digests)].append(rank)
    ranks = max((ranks for ranks in alike.values() if not _share_one_model(ranks, scene)), key=len, default=None)
    if not ranks:
        return None
    data = scene.ranks[min(ranks)].data
    if sum(training.data.group == data.group for training in scene.ranks.values()) < data.ranks:
        return None  # The rest of the group has yet to tell.
    is_guess = len(ranks) < data.ranks
    advice = (
        "Shard the data by the rank in the job, and not by the local rank"
        if is_guess
        else "Give that DataLoader a DistributedSampler, or shard its dataset by rank"
    )
    text = (
        f"{who(ranks, 'repeat', is_guess)} each other's work: they average their gradients, but all "
        f"{len(data.digests)} batches that were compared{at(data.where)} are the same on each. {advice}"
    )
    return warning(WarningKind.SAME_DATA, text, is_guess)


def _trains_on_whole_batches(data: Training.Data) -> bool:
    """Batches that do not differ from each other are made up, as for a benchmark, or differ where no digest looks."""
    is_whole = _WHOLE * data.batch_elements < data.input_elements < data.batch_elements / _WHOLE
    return is_whole and len(set(data.digests)) >= _FEWEST_BATCHES


def _share_one_model(ranks: list[int], scene: Scene) -> bool:
    """Tensor and context parallelism need the same batch, and have a group of their own. So does one rank alone."""
    own = scene.ranks[ranks[0]].data.group.rpartition("/")[0]
    common = set.intersection(*(set(scene.ranks[rank].busy_groups) for rank in ranks))
    return len(ranks) == 1 or bool(common - {own})
