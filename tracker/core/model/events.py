"""The core's vocabulary. An event goes in, and a step comes out."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from tracker.core.model.decisions import Decision
from tracker_proto.v1 import tracker_pb2 as pb


@dataclass(slots=True)
class Joined:
    """A stream opened: a first join, a resend or a reconnect."""

    join: pb.Join
    origin: str


@dataclass(slots=True)
class Received:
    member: str
    message: pb.Up


@dataclass(slots=True)
class Dropped:
    member: str


@dataclass(slots=True)
class Logged:
    """The latest lines of a member that have been relayed, by rank."""

    member: str
    lines: Mapping[int, Sequence[pb.Line]]
    sender: str = ""
    """If it only passed them on."""


@dataclass(slots=True)
class Paused:
    """The tracker did not run for this long, up to now."""

    seconds: float


@dataclass(slots=True)
class Stop:
    how: str
    is_planned: bool = False
    """Launchers' children may first agree and save."""


@dataclass(slots=True)
class Intervened:
    wish: pb.Intervention
    origin: str


@dataclass(slots=True)
class Declined:
    """A machine has failed its health check. This is also the notice of that."""

    join: pb.Join
    report: pb.Exit


@dataclass(slots=True)
class Began:
    """For `Rules.timeout_per_join`."""


@dataclass(slots=True)
class Tick:
    """Only time has passed."""


Event = Joined | Received | Dropped | Logged | Paused | Stop | Intervened | Declined | Began | Tick


@dataclass(slots=True)
class Send:
    members: Sequence[str]
    message: pb.Down


@dataclass(slots=True)
class Refused:
    who: str
    reason: str
    detail: str


@dataclass(slots=True)
class Forming:
    progress: pb.Progress


@dataclass(slots=True)
class Formed:
    world_size: int
    generation: int
    seconds: float
    hosts: Sequence[tuple[str, range]] = field(default=(), repr=False)
    """Each member's, with its ranks."""


@dataclass(slots=True)
class RoundOverdue:
    round: pb.OpenRound


@dataclass(slots=True)
class Stalled:
    stall: pb.Stall


@dataclass(slots=True)
class Moving:
    """A stall that was told is over."""

    stalled_seconds: float


@dataclass(slots=True)
class Straggling:
    """Shares are of the last minute, spent waiting."""

    rank: int
    host: str
    own_share: float
    others_share: float


@dataclass(slots=True)
class RoundOver:
    what: str
    seconds: float
    last_rank: int
    last_host: str


@dataclass(slots=True)
class Blamed:
    failure: pb.Failure


@dataclass(slots=True)
class WindingDown:
    why: str


@dataclass(slots=True)
class WoundDown:
    in_time: Sequence[int]
    late: Sequence[int]
    grace: float


@dataclass(slots=True)
class Restarting:
    """`decision` is None after a planned end, which `cause` then explains."""

    cause: pb.Failure
    decision: Decision | None
    restarts: int
    max_restarts: int


@dataclass(slots=True)
class Excluded:
    host: str
    why: str


@dataclass(slots=True)
class Readmitted:
    host: str


@dataclass(slots=True)
class NotGrowing:
    why: str


@dataclass(slots=True)
class Ended:
    ending: pb.Down


@dataclass(slots=True)
class Drained:
    """The job has ended, and nobody is left to tell or to hear from."""


Notice = (
    Refused
    | Forming
    | Formed
    | RoundOverdue
    | RoundOver
    | Stalled
    | Moving
    | Straggling
    | Blamed
    | Ended
    | Drained
    | Declined
    | WindingDown
    | WoundDown
    | Restarting
    | Excluded
    | Readmitted
    | NotGrowing
)

Changes = dict[str, Callable[[], bytes] | None]
"""Records to journal, where None erases. Each is encoded at the commit, so one that changes often is encoded once."""


@dataclass(slots=True)
class Step:
    """Nothing may be sent or told before the changes are in the journal."""

    sends: list[Send]
    notices: list[Notice]
    changes: Changes
