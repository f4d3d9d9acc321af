"""A member is one caller with one stream. It holds one seat, or a launcher's several."""

import enum
from collections.abc import Collection
from dataclasses import dataclass, field

from tracker_proto import limits
from tracker_proto.errors import ProtocolError
from tracker_proto.v1 import journal_pb2 as journal
from tracker_proto.v1 import tracker_pb2 as pb

PREFIX = "member/"


class Seat(enum.Enum):
    """A seat's state. The values are what the journal holds."""

    OPEN = ""
    CLOSED = "closed"
    """A launcher's child has left the group, but its process has not exited, and may join again."""
    FINISHED = "finished"
    FAILED = "failed"
    STOPPED = "stopped"
    """It has ended within a planned end."""


SEAT_TRANSITIONS = {
    Seat.OPEN: {Seat.CLOSED, Seat.FINISHED, Seat.FAILED, Seat.STOPPED},
    Seat.CLOSED: {Seat.OPEN, Seat.FINISHED, Seat.FAILED, Seat.STOPPED},
    Seat.FINISHED: {Seat.FAILED},  # It turns out to have left while the others still needed it.
    Seat.FAILED: set(),
    Seat.STOPPED: set(),
}


@dataclass(eq=False, slots=True)
class Member:
    id: str
    join: pb.Join
    origin: str
    rank: int = -1
    left: bool = False
    dropped_at: float | None = None
    is_unheard: bool = False
    """It is absent, and the tracker's own absence may be why."""
    weight: int = 1
    """What it counts towards the size of a group."""
    generation: int = 0
    role: str = ""
    """Its launcher's --role, once it has ranks in a group of several roles. Otherwise that is not worth a word."""
    departs: bool = False
    """It has been told to go, and will not be back for the next generation."""
    seats: list[Seat] = field(default_factory=list)
    departures: dict[int, int] = field(default_factory=dict)
    """By seat, how often its child has left the group."""
    answers: dict[int, pb.StoreReply] = field(default_factory=dict)

    @property
    def ranks(self) -> range:
        return range(self.rank, self.rank + self.join.seats)

    def rank_of(self, seat: int) -> int:
        """Raises ProtocolError."""
        if seat >= self.join.seats:
            raise ProtocolError(f"seat {seat} is not this member's")
        return self.rank + seat

    @property
    def is_launcher(self) -> bool:
        return self.join.role == pb.Join.LAUNCHER

    @property
    def grace(self) -> float:
        """How long it may take to end its children."""
        return min(self.join.grace, limits.LONGEST_GRACE) if self.join.grace > 0 else 0

    @property
    def is_child(self) -> bool:
        return self.join.role == pb.Join.CHILD

    @property
    def has_stream(self) -> bool:
        """XGBoost's workers keep no connection, so nothing is known of their liveness."""
        return self.join.role != pb.Join.XGBOOST

    @property
    def key(self) -> str:
        return PREFIX + self.id

    def __str__(self) -> str:
        task = f"task {self.join.task_id}" if self.join.task_id else "launcher" if self.is_launcher else "worker"
        pid = f"pid {self.join.pid}, " if self.join.pid else ""
        return f"{task} on {self.join.machine} ({pid}from {self.origin})"

    def encode(self) -> bytes:
        return journal.Member(
            join=self.join,
            origin=self.origin,
            rank=self.rank,
            left=self.left,
            dropped_at=self.dropped_at,
            unheard=self.is_unheard,
            departs=self.departs,
            outcomes=[seat.value for seat in self.seats],
            departures=self.departures,
            answers=self.answers.values(),
        ).SerializeToString()

    @classmethod
    def decode(cls, data: bytes) -> "Member":
        saved = journal.Member.FromString(data)
        return cls(
            saved.join.incarnation,
            saved.join,
            saved.origin,
            saved.rank,
            saved.left,
            saved.dropped_at if saved.HasField("dropped_at") else None,
            is_unheard=saved.unheard,
            departs=saved.departs,
            seats=[Seat(outcome) for outcome in saved.outcomes],
            departures=dict(saved.departures),
            answers={answer.id: answer for answer in saved.answers},
        )


class Seating:
    """The members that hold seats, in order of arrival, and what they have claimed."""

    def __init__(self) -> None:
        self.members: dict[str, Member] = {}
        self.by_task: dict[str, Member] = {}
        self.by_requested_rank: dict[int, Member] = {}
        self.seats = self.weight = 0

    def add(self, member: Member) -> None:
        self.members[member.id] = member
        self.seats += member.join.seats
        self.weight += member.weight
        if member.join.task_id:
            self.by_task[member.join.task_id] = member
        for rank in requested_ranks(member.join):
            self.by_requested_rank[rank] = member

    def remove(self, member: Member) -> None:
        del self.members[member.id]
        self.seats -= member.join.seats
        self.weight -= member.weight
        self.by_task.pop(member.join.task_id, None)
        for rank in requested_ranks(member.join):
            del self.by_requested_rank[rank]


def can_be_checked(members: Collection[Member]) -> bool:
    """Whether they span several machines, and a launcher is among them to check them."""
    if not any(member.is_launcher for member in members):
        return False
    identified = {member.join.machine for member in members if member.join.machine_id}
    joins = (member.join for member in members if member.join.machine_id or member.join.machine not in identified)
    return len({join.machine_id or join.machine for join in joins}) > 1


def requested_ranks(join: pb.Join) -> range:
    return range(join.rank, join.rank + join.seats) if join.HasField("rank") else range(0)
