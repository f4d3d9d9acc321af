"""All that is known of a job at one moment, and the types of what is concluded from it."""

import enum
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from worker._watch.state import MOVES, RankState, RecordedCall, RunState, Sign, Wait

_T = TypeVar("_T", bound=Hashable)
UNSEEN = RankState(last={sign: -math.inf for sign in Sign if sign is not Sign.CPU})
"""A rank of which nothing has been told. It has shown no sign, though it may be busy."""
SETTLING_SECONDS = 2.0
"""What a rank did just before it came to rest is read up to this much later."""
_SPIN_SECONDS = 2.5  # A spin that goes on has been seen within this time.
_IN_PLACE_SECONDS = 1.0


@dataclass(frozen=True)
class Scene:
    states: Mapping[int, RankState]
    size: int
    now: float
    is_training: bool = False
    """It has been advancing, and has neither reached its last step nor left its group."""
    has_communicated: bool = False
    met_at: float = -math.inf
    """When a collective of ours was last over."""
    stepped_at: float = -math.inf
    wrote_at: Mapping[int, float] = field(default_factory=dict)
    """When each rank last wrote to our store."""
    our_waits: Mapping[int, Wait] = field(default_factory=dict)
    """In our collectives and store."""
    victims: Mapping[int, Wait | None] = field(default_factory=dict)
    """The ranks that an error has thrown out of a wait, each with that wait if it was seen."""
    sidecars: frozenset[int] = frozenset()
    """They wait for work all their lives, and are usually no part of the others' world."""

    def of(self, rank: int) -> RankState:
        return self.states.get(rank, UNSEEN)

    def lines(self, ranks: Iterable[int]) -> set[str]:
        return {self.of(rank).place.line for rank in ranks}

    def last(self, rank: int, *signs: Sign) -> float:
        """With what the tracker has seen itself. Samples may all fall on one line between two of our barriers."""
        at = self.of(rank).last_of(*signs)
        if self.met_at > at and Sign.ADVANCED in signs:
            at = self.met_at
        if rank in self.wrote_at and Sign.OUTPUT in signs:
            at = max(at, self.wrote_at[rank])
        return at

    def advanced_at(self, rank: int) -> float:
        """A main thread that does not run is stuck, whatever collectives another thread completes."""
        return min(self.last(rank, Sign.ADVANCED), self.last(rank, Sign.RAN))

    def is_busy(self, rank: int) -> bool:
        return self.last(rank, Sign.CPU) > self.now - _SPIN_SECONDS

    def spins(self, rank: int) -> bool:
        """That may be a wait on a GPU or in MPI, but also a compile or a long kernel."""
        has_spun = self.last(rank, Sign.SPIN) > self.now - _SPIN_SECONDS
        return has_spun and self.last(rank, *MOVES) <= self.now - _IN_PLACE_SECONDS

    def may_wait_unseen(self, rank: int) -> bool:
        """On a GPU, with the recorder off, or in a launch into a full queue, which holds the GIL."""
        state = self.of(rank)
        is_blind = bool(state.recorder_variable) or state.process is RunState.UNRESPONSIVE
        return is_blind and bool(state.counted_groups) and self.spins(rank)


class Basis(enum.IntEnum):
    """How a wait is known, from the weakest to the strongest."""

    GUESSED = enum.auto()
    """Only from where the ranks stand."""
    LIKELY = enum.auto()
    """The rank is in a call that may wait, but may also work."""
    COUNTED = enum.auto()
    RECORDED = enum.auto()
    """By a flight recorder, by the stack, or by the tracker itself."""
    TIMED_OUT = enum.auto()


class Edge(NamedTuple):
    """It leads to a wait, and through that to the ranks that it needs, so that a group of n costs n edges."""

    waiter: int
    wait: Wait
    since: float
    """From when the rank counts as held up, which may be later than the wait's own start."""
    basis: Basis


class StallKind(enum.Enum):
    STOPPED = "a rank is stopped by a signal"
    ABSENT = "a rank is not waiting, while others wait for it"
    LATE_GPU = "all have called an operation, but one's GPU has not reached it"
    MISMATCH = "all wait, but in different calls"
    CYCLE = "ranks wait for each other"
    NOBODY = "all wait alike"


@dataclass(frozen=True)
class Stall:
    kind: StallKind
    culprits: list[int]
    """The likeliest first."""
    others: list[int]
    """Those that they hold up."""
    since: float
    basis: Basis
    waits: Mapping[int, Wait]
    is_certain: bool = True
    is_tie: bool = False
    """The culprits are on different sides or lines, and nothing says which of them is at fault."""
    bystanders: Sequence[int] = ()
    """They are awaited too, but are less likely to be at fault."""
    calls: Mapping[int, RecordedCall | Wait] = field(default_factory=dict)
    """In a mismatch, what each side has called."""

    @property
    def ranks(self) -> list[int]:
        return [*self.culprits, *self.others]


def parties(by_rank: Mapping[int, _T]) -> dict[_T, list[int]]:
    """The ranks that have each value, in the order in which they come."""
    ranks_by_value: defaultdict[_T, list[int]] = defaultdict(list)
    for rank, value in by_rank.items():
        ranks_by_value[value].append(rank)
    return dict(ranks_by_value)


def minority(by_rank: Mapping[int, Hashable]) -> list[int]:
    """All but the largest party, the rarest first. In a tie, every side. Empty if all agree."""
    *smaller, largest = sorted(parties(by_rank).values(), key=len)
    named = [*smaller, largest] if smaller and len(smaller[-1]) == len(largest) else smaller
    return [rank for party in named for rank in party]


def without(ranks: Iterable[int], named: Iterable[int]) -> list[int]:
    return sorted(set(ranks) - set(named))
