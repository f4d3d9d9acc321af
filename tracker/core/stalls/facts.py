"""What is seen of a rank, and what can be concluded from all ranks together."""

import enum
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from worker._probe.waits import SOME_COLLECTIVE

LENIENCY = 10
"""What may be healthy gets this many times as long."""


class Doing(enum.Enum):
    """The values up to DEBUGGED are those of `Activity.State`."""

    MOVING = 0
    OUTSIDE = 1
    WAITING = 2
    SILENT = 3
    STOPPED = 4
    DEBUGGED = 5
    ENDED = 6
    UNKNOWN = 7


class Wait(NamedTuple):
    op: str
    group: str = ""
    members: tuple[range, ...] = ()
    number: int = 0
    shape: str = ""
    sends_to: tuple[int, ...] = ()
    receives_from: tuple[int, ...] = ()
    is_on_gpu: bool = False
    has_started: bool | None = None
    """Whether the rank's GPU has reached the operation. Only start events tell."""

    @property
    def place(self) -> Hashable:
        """Ranks with the same place are not waiting for each other."""
        return (self.group, self.members) if self.group else self.op

    @property
    def peers(self) -> tuple[int, ...]:
        return self.sends_to + self.receives_from

    @property
    def is_unread(self) -> bool:
        """The recorder says that something is pending, but its entries have not been read. It may be a send too."""
        return self.op == SOME_COLLECTIVE and self.is_on_gpu and not self.group


@dataclass(frozen=True, slots=True)
class Observation:
    """Times are `math.inf` for what has not begun."""

    doing: Doing
    since: float
    wait: Wait = Wait("")  # noqa: RUF009  It is immutable.
    counts: Mapping[str, int] = field(default_factory=dict)
    where: str = ""
    quiet_since: float = math.inf
    """Its processes have used next to no CPU, disk or network."""
    standing_since: float = math.inf
    """It has also printed nothing, and its main thread has not stirred."""
    is_sampled: bool = False
    where_digest: str = ""
    in_place_since: float = math.inf
    """It has neither advanced nor worked. It sleeps, polls or spins under one stack."""
    is_idle: bool = False
    """Its main thread uses next to no CPU."""
    silent_since: float = -math.inf
    """It has neither printed nor written to the store."""
    untouched_since: float = -math.inf
    """It has moved no data at all. Members do not tell when this changes, so only an answer to a look is fresh."""
    has_advanced: bool = False
    counted_groups: tuple[str, ...] = ()
    """The groups in which every member must reach the same count."""
    counts_batches: bool = False
    """Its counts include batches of sends and receives, so those of a pipeline's stages differ."""
    lock_file: str = ""
    recorder_variable: str = ""
    """The variable that would turn its flight recorder on, if that is off."""

    @property
    def line(self) -> str:
        """Equal for ranks on the same line. `where` is only for showing, since `redact` may have changed it."""
        return self.where_digest or self.where

    @property
    def spins(self) -> bool:
        return self.in_place_since < math.inf and not self.is_idle


UNKNOWN = Observation(Doing.UNKNOWN, -math.inf)
Observations = Mapping[int, Observation]


class Kind(enum.Enum):
    STOPPED = "a rank is stopped by a signal"
    ABSENT = "a rank is not waiting, while others wait for it"
    LATE_GPU = "all have called an operation, but one's GPU has not reached it"
    MISMATCH = "ranks have called different operations"
    CYCLE = "ranks wait for each other"
    ALL_WAIT = "all wait in the same operation"
    # Nothing proves a wait in the rest.
    ODD_STACK = "most ranks stand idle on one line, and a minority is elsewhere"
    ODD_AMONG_BUSY = "most ranks spin in place, and a minority stands idle or elsewhere"
    ALL_STAND = "all are idle on the same line"
    ALL_PRINT = "all are idle, but print"
    ALL_SPIN = "all spin in place"


@dataclass(frozen=True)
class Diagnosis:
    kind: Kind
    ranks: list[int]
    """Those at fault, the likeliest first."""
    others: list[int]
    """Those that they hold up."""
    since: float
    is_certain: bool = True
    is_tie: bool = False
    """The ranks are on different sides or lines, and nothing says which of them is at fault."""

    @classmethod
    def among(cls, kind: Kind, odd: list[int], ranks: list[int], since: float, is_certain: bool) -> "Diagnosis":
        """`odd` is the `minority` of `ranks`."""
        return cls(kind, odd, without(ranks, odd), since, is_certain, is_tie=len(odd) == len(ranks))

    def trickled_at(self, seen: Observations) -> float:
        """By when every one of the idle ranks last moved some data. Where no wait is proven, that may be their work."""
        if self.kind not in (Kind.ALL_STAND, Kind.ODD_STACK):
            return -math.inf
        return min(seen[rank].untouched_since for rank in (*self.ranks, *self.others))

    @property
    def patience(self) -> int:
        """It is told after this many times --hang-warn."""
        return LENIENCY if self.kind is Kind.ALL_SPIN else 1


def minority(ranks: Sequence[int], key: Callable[[int], Hashable]) -> list[int]:
    """All but the largest party, the rarest first. In a tie, every side. Empty if all agree."""
    parties: defaultdict[Hashable, list[int]] = defaultdict(list)
    for rank in ranks:
        parties[key(rank)].append(rank)
    *smaller, largest = sorted(parties.values(), key=len)
    named = [*smaller, largest] if smaller and len(smaller[-1]) == len(largest) else smaller
    return [rank for party in named for rank in party]


def without(ranks: Iterable[int], named: Iterable[int]) -> list[int]:
    return sorted(set(ranks) - set(named))
