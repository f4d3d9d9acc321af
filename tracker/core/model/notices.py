"""What the core has noticed. These are facts, and `tracker.telling` puts them into words."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from tracker.core.model.decisions import Decision
from tracker_proto.v1 import tracker_pb2 as pb
from tracker_proto.v1.debug_pb2 import Hold
from tracker_proto.v1.vitals_pb2 import Vitals


class Notice:
    __slots__ = ()


@dataclass(slots=True)
class Refused(Notice):
    who: str
    reason: str
    detail: str


@dataclass(slots=True)
class Forming(Notice):
    progress: pb.Progress


@dataclass(slots=True)
class Formed(Notice):
    world_size: int
    generation: int
    seconds: float
    hosts: Sequence[tuple[str, range]] = field(default=(), repr=False)
    """The host and the ranks of each member."""
    roles: Sequence[str] = field(default=(), repr=False)
    """Of each member too. They are empty unless there are several."""


@dataclass(slots=True)
class RoundOverdue(Notice):
    round: pb.OpenRound


@dataclass(slots=True)
class Stalled(Notice):
    stall: pb.Stall


@dataclass(slots=True)
class Waiting(Notice):
    """A long wait that may well be healthy."""

    note: pb.Stall


@dataclass(slots=True)
class Moving(Notice):
    """A stall that was told is over."""

    stalled_seconds: float


@dataclass(slots=True)
class Advanced(Notice):
    """The job's count has changed. It may come many times a second."""

    steps: pb.Steps


@dataclass(slots=True)
class Straggling(Notice):
    rank: int
    host: str
    slowness: float
    """Its time for a step, over the time that its peers need."""
    where: str
    """It is empty if the extra time is the GPU's."""
    is_by_design: bool
    is_certain: bool
    role: str = ""


@dataclass(slots=True)
class SlowedDown(Notice):
    rate: float
    usual_rate: float
    counts_steps: bool
    """Otherwise the rates are of collectives."""
    where: str
    share: float
    usual_share: float
    laggard: str = ""
    """The rank that the others seem to wait for, with its host. The line and its share are then that rank's."""


@dataclass(slots=True)
class SlowdownOver(Notice):
    seconds: float
    rate: float
    counts_steps: bool


@dataclass(slots=True)
class Warned(Notice):
    warning: pb.Warning


@dataclass(slots=True)
class Measured(Notice):
    """The tracker's own machine has new vitals. If that dies whole, only the record can keep its last reading."""

    vitals: Vitals


@dataclass(slots=True)
class RoundOver(Notice):
    what: str
    seconds: float
    last_rank: int
    last_host: str


@dataclass(slots=True)
class StacksTaken(Notice):
    asker: int
    groups: Sequence[pb.StackGroup]


@dataclass(slots=True)
class Held(Notice):
    """Ranks wait for a debugger at one place."""

    ranks: Sequence[int]
    hold: Hold
    job_id: str


@dataclass(slots=True)
class Debugging(Notice):
    """A debugger's session has begun, or has ended after `seconds`."""

    rank: int
    host: str
    origin: str
    seconds: float | None = None


@dataclass(slots=True)
class Released(Notice):
    """An operator has let ranks that waited for a debugger go on."""

    ranks: Sequence[int]
    origin: str


@dataclass(slots=True)
class Blamed(Notice):
    failure: pb.Failure
    ends_loop: bool = False
    """It is the last that --max-repeats allows."""


@dataclass(slots=True)
class WindingDown(Notice):
    why: str


@dataclass(slots=True)
class WoundDown(Notice):
    in_time: Sequence[int]
    late: Sequence[int]
    grace: float
    cut_short_by: int = 0
    """The signal that made a launcher kill ranks before the grace was over, if one did."""


@dataclass(slots=True)
class Restarting(Notice):
    """`decision` is None after a planned end, which `cause` then explains."""

    cause: pb.Failure
    decision: Decision | None
    restarts: int
    max_restarts: int


@dataclass(slots=True)
class Recovered(Notice):
    """The first step after a failure has come. These are the seconds that each stage took."""

    blaming: float
    forming: float
    """It includes the grace, since the last generation's ranks must end first."""
    starting: float


@dataclass(slots=True)
class Excluded(Notice):
    host: str
    why: str


@dataclass(slots=True)
class Readmitted(Notice):
    host: str


@dataclass(slots=True)
class Unhealthy(Notice):
    """A machine has failed its health check, and stays out."""

    host: str
    report: pb.Exit


@dataclass(slots=True)
class NotGrowing(Notice):
    why: str


@dataclass(slots=True)
class Ended(Notice):
    ending: pb.Down


@dataclass(slots=True)
class Drained(Notice):
    """The job has ended, and nobody is left to tell or to hear from."""
