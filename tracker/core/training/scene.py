"""What the checks go by, and how they word what they find."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from tracker.core.group.seats import Seats
from tracker_proto.kinds import WarningKind
from tracker_proto.v1 import tracker_pb2 as pb
from tracker_proto.v1.training_pb2 import Training
from worker._common.ranks import name_ranks


@dataclass(frozen=True)
class Scene:
    ranks: Mapping[int, Training]
    """The latest of each rank that has told."""
    seats: Seats
    window: float


def warning(kind: WarningKind, text: str, is_guess: bool = False) -> pb.Warning:
    return pb.Warning(kind=kind, text=text, job_wide=True, is_guess=is_guess)


def who(ranks: Collection[int], verb: str, is_guess: bool = False) -> str:
    """As in `rank 1 trains`, or `ranks 0-3 probably train`."""
    return f"{name_ranks(ranks)} {'probably ' * is_guess}{verb}{'s' * (len(ranks) == 1)}"


def at(where: str) -> str:
    return f" at {where}" if where else ""
