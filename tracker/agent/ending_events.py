"""What goes into a generation's `Ending`, and what comes out."""

from collections.abc import Mapping
from collections.abc import Set as AbstractSet
from dataclasses import dataclass, field

from tracker.core.model.notices import Notice
from tracker_proto.v1 import tracker_pb2 as pb
from worker._client.session import Session, State


@dataclass(frozen=True)
class Terms:
    """What holds for the whole generation."""

    ranks: range
    generation: int = 0
    grace: float = 30.0
    reconnect_timeout: float = 60.0
    may_form_again: bool = False
    on_lost_tracker: str = "continue"
    owns_tracker: bool = False
    """The tracker runs in this launcher, and has no standby. So the job ends with this launcher."""
    is_durable: bool = False
    """The tracker keeps a journal, so it may come back after it has died."""
    frozen_timeout: float = 600.0
    is_sidecar: bool = False

    @classmethod
    def of(cls, session: Session, owns_tracker: bool, on_lost_tracker: str) -> "Terms":
        seat, join = session.assignment, session.join
        assert seat is not None
        return cls(
            range(seat.rank, seat.rank + join.seats),
            seat.generation,
            join.grace,
            session.timeouts.reconnect,
            seat.may_form_again,
            on_lost_tracker,
            owns_tracker,
            session.welcome.durable,
            session.timeouts.form,
            join.is_sidecar,
        )


# ---- Events ----


@dataclass(frozen=True)
class Heard:
    """All that the launcher's session knows of the tracker at this moment."""

    outcome: pb.Down | None = None
    wind_down: str | None = None
    grace: bool | None = None
    lost: str = ""
    """Says why, while the tracker has been away for too long."""
    is_down: bool = False
    """Its port is closed. Unlike silence, that proves that it is forming no group without us."""
    is_closed: bool = False
    may_be_given_up: bool = False
    is_hosted: bool = False
    """It leads from this launcher's own process."""
    is_confirmed: bool = False
    """On the present stream, it has said that the generation goes on."""
    wind_down_ends_job: bool = False

    @classmethod
    def of(cls, session: Session, is_hosted: bool, now: float) -> "Heard":
        """`now` is by the session's clock."""
        return cls(
            session.outcome,
            session.wind_down,
            session.grace,
            str(session.error) if session.error and not session.outcome else "",
            session.is_tracker_down,
            session.state is State.CLOSED,
            session.may_be_given_up(now),
            is_hosted,
            session.is_confirmed,
            session.wind_down_ends_job,
        )


@dataclass(frozen=True)
class GotSignal:
    number: int


@dataclass(frozen=True)
class Exited:
    """A seat's process has exited, hangs on its way out, or could not be started."""

    seat: int
    report: pb.Exit
    age: float = 0
    """The seconds since the first sign of it."""


@dataclass(frozen=True)
class Counted:
    """Which seats still have processes."""

    ranks: AbstractSet[int]
    """The seats in which the rank itself still runs."""
    families: AbstractSet[int]
    """The seats in which it, or anything that it has started, still runs."""
    lifeless: Mapping[int, float] = field(default_factory=dict)
    """For how long each has shown no sign of life, once it has been asked to end."""


@dataclass(frozen=True)
class Suspended:
    """The launcher has not run for this long, which its clock has left out."""

    seconds: float


@dataclass(frozen=True)
class SchedulerKills:
    """The scheduler is ending the job, and sends SIGKILL itself when the time that it grants is up."""


Event = Heard | GotSignal | Exited | Counted | Suspended | SchedulerKills


# ---- Actions ----


@dataclass(frozen=True)
class Terminate:
    number: int


@dataclass(frozen=True)
class Kill:
    pass


@dataclass(frozen=True)
class KillSeats:
    seats: AbstractSet[int]


@dataclass(frozen=True)
class Freeze:
    pass


@dataclass(frozen=True)
class Thaw:
    pass


@dataclass(frozen=True)
class LetGo:
    """Whatever the ranks have left running is no longer ours to end."""


@dataclass(frozen=True)
class AskGrace:
    pass


@dataclass(frozen=True)
class AskScheduler:
    """Whether it is ending the job. Only a yes is answered."""


@dataclass(frozen=True)
class Depart:
    report: pb.Exit


@dataclass(frozen=True)
class StopTracker:
    how: str


@dataclass(frozen=True)
class Report:
    seat: int
    report: pb.Exit
    age: float = 0


@dataclass(frozen=True)
class Say:
    text: str


@dataclass(frozen=True)
class Tell:
    """The tracker tells this too, so like the outcome it is left out where both write to one stderr."""

    notice: Notice


@dataclass(frozen=True)
class TellOutcome:
    outcome: pb.Down


_OnChildren = Terminate | Kill | KillSeats | Freeze | Thaw | LetGo
Action = _OnChildren | AskGrace | AskScheduler | Depart | StopTracker | Report | Say | Tell | TellOutcome
