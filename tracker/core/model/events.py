"""An event goes into the core, and its effects come out."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from tracker.core.model.notices import Notice
from tracker_proto.v1 import tracker_pb2 as pb


class Event:
    __slots__ = ()


@dataclass(slots=True)
class Joined(Event):
    """A stream opened: a first join, a resend or a reconnect."""

    join: pb.Join
    origin: str


@dataclass(slots=True)
class Received(Event):
    member: str
    message: pb.Up


@dataclass(slots=True)
class Dropped(Event):
    member: str


@dataclass(slots=True)
class Logged(Event):
    """The latest lines of a member that have been relayed, by rank."""

    member: str
    lines: Mapping[int, Sequence[pb.Line]]
    sender: str = ""
    """Who wrote the lines, if the member only passed them on."""


@dataclass(slots=True)
class LoggedSteps(Event):
    """What a rank has given as `step`, `total` and `loss` in the fields of its latest lines."""

    member: str
    rank: int
    host: str
    steps: Sequence[tuple[int, int, str]]


@dataclass(slots=True)
class Advised(Event):
    """The tracker itself has something to warn of."""

    warning: pb.Warning
    host: str


@dataclass(slots=True)
class Paused(Event):
    """The tracker did not run for this long, up to now."""

    seconds: float


@dataclass(slots=True)
class Stop(Event):
    how: str
    is_planned: bool = False
    """Launchers' children may first agree and save."""


@dataclass(slots=True)
class Intervened(Event):
    wish: pb.Intervention
    origin: str


@dataclass(slots=True)
class Prepared(Event):
    """A launcher is running its checks, and will then join or decline. This holds for `seconds`."""

    join: pb.Join
    origin: str
    seconds: float


@dataclass(slots=True)
class Declined(Event):
    """A launcher will not join, because its machine has failed its health check."""

    join: pb.Join
    report: pb.Exit


@dataclass(slots=True)
class StacksWanted(Event):
    """An operator asks where these ranks are, or all if none is named. `StacksTaken` answers with the same `asker`."""

    asker: int
    ranks: Sequence[int]
    timeout: float
    profile_seconds: float = 0
    """If it is given, the ranks are watched for this long, and each gives a profile."""
    with_locals: bool = False


@dataclass(slots=True)
class HeldBack(Event):
    """A member was just asked to make its program wait for the console. That is repeated for as long as it holds."""


@dataclass(slots=True)
class Debugged(Event):
    """A rank has a debugger's session, or waits for one. That is repeated for as long as it holds."""


@dataclass(slots=True)
class Began(Event):
    """Starts the forming timeout, where `Rules.timeout_per_join` has put it off."""


@dataclass(slots=True)
class Tick(Event):
    """Only time has passed."""


@dataclass(slots=True)
class Send:
    members: Sequence[str]
    message: pb.Down


Changes = dict[str, Callable[[], bytes] | None]
"""Records to journal, where None erases. Each is encoded at the commit, so one that changes often is encoded once."""


@dataclass(slots=True)
class Effects:
    """Nothing may be sent or told before the changes are in the journal."""

    sends: list[Send]
    notices: list[Notice]
    changes: Changes
