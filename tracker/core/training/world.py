"""The script is written to train together, but torch's world is smaller than the job, or than the rank's role."""

from collections import Counter

from tracker.core.training.scene import Scene, warning, who
from tracker_proto.kinds import WarningKind
from tracker_proto.v1 import tracker_pb2 as pb
from tracker_proto.v1.training_pb2 import Training


def check(scene: Scene) -> pb.Warning | None:
    roles = Counter[str]()
    for owner in scene.seats.owners:
        roles[owner.join.role_name] += owner.join.seats
    due = {rank: roles[scene.seats.owner_of[rank].join.role_name] for rank in scene.ranks}
    found = [rank for rank, one in scene.ranks.items() if 0 < one.world_size < due[rank] and _means_to_average(one)]
    if not found:
        return None
    size = scene.ranks[min(found)].world_size
    is_guess = size > 1  # Several worlds of several ranks may be an ensemble.
    text = (
        f"{who(found, 'train', is_guess)} {'apart from the others' if is_guess else 'alone'}: torch's world has a size "
        f"of {size:,}, and {due[min(found)]:,} ranks were started. Give init_process_group no `rank` or `world_size`, "
        "and leave RANK and WORLD_SIZE as they are"
    )
    return warning(WarningKind.WORLD, text, is_guess)


def _means_to_average(training: Training) -> bool:
    """A library may make a world of one for itself, in a sweep whose ranks are meant to be apart."""
    return bool(training.replicas or training.data.group) or 2 * training.collectives >= training.steps > 2
