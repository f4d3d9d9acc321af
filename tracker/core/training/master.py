"""The script has replaced MASTER_ADDR or MASTER_PORT, and ranks wait for rank 0 where it is not."""

from tracker.core.training.scene import Scene, at, warning, who
from tracker_proto.addresses import is_loopback
from tracker_proto.kinds import WarningKind
from tracker_proto.v1 import tracker_pb2 as pb

_SECONDS = 2.0  # Values that work let a rank through in less, once rank 0 listens.


def check(scene: Scene) -> pb.Warning | None:
    waiting = {
        rank: meeting
        for rank, training in scene.ranks.items()
        if ((meeting := training.meeting).rank, meeting.world_size) == (rank, len(scene.seats))
        and meeting.seconds >= _SECONDS
    }
    if not (leader := waiting.pop(0, None)):  # Until it listens, no values can work.
        return None
    host, replaced = scene.seats.host, {rank: one for rank, one in waiting.items() if one.replaced or leader.replaced}
    astray = [
        rank
        for rank, one in replaced.items()
        if one.port != leader.port
        or ("MASTER_ADDR" in one.replaced and is_loopback(one.address) and host(rank) != host(0))
    ]
    # With every rank there, the rendezvous would be over if the values worked. But a firewall looks the same.
    is_guess = not astray and len(waiting) + 1 == len(scene.seats) and leader.seconds >= scene.window
    if not (ranks := astray or [rank for rank, one in replaced.items() if is_guess and one.seconds >= scene.window]):
        return None
    first = waiting[min(ranks)]
    text = (
        f"{who(ranks, 'look', is_guess)} for rank 0 in the wrong place{at(first.where)}, since the script has replaced "
        f"{' and '.join(first.replaced or leader.replaced)}: rank {min(ranks)} on {host(min(ranks))} dials "
        f"{first.address}:{first.port}, and rank 0 listens on port {leader.port} of {host(0)}. "
        "Remove that assignment, or use `os.environ.setdefault`"
    )
    return warning(WarningKind.MASTER, text, is_guess)
