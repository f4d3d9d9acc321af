"""Who is at fault when a job stops moving. One pure function, linear in the number of ranks.

The odd stack out is not enough: with subgroups, or a ring of sends, innocent ranks are alone on their lines too. What
holds in every case is that the culprit is not waiting while others are. So this follows who waits for whom.
"""

import enum
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple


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
    peer: int | None = None

    @property
    def place(self) -> Hashable:
        """Ranks with the same place are not waiting for each other."""
        return (self.group, self.members) if self.group else self.op


@dataclass(frozen=True, slots=True)
class Observation:
    """Times are `math.inf` for what has not begun."""

    doing: Doing
    since: float
    wait: Wait = Wait("")  # noqa: RUF009  It is immutable.
    counts: Mapping[str, int] = field(default_factory=dict)
    where: str = ""
    quiet_since: float = math.inf
    standing_since: float = math.inf
    is_sampled: bool = False
    where_digest: str = ""

    @property
    def line(self) -> str:
        """What to compare in place of `where`, since `redact` can make two lines read alike."""
        return self.where_digest or self.where


UNKNOWN = Observation(Doing.UNKNOWN, -math.inf)


class Kind(enum.Enum):
    STOPPED = "a rank is stopped by a signal"
    ABSENT = "a rank is not waiting, while others wait for it"
    MISMATCH = "ranks have called different operations"
    CYCLE = "ranks wait for each other"
    ODD_STACK = "there are no counts, and a minority stands elsewhere"
    ALL_WAIT = "all wait in the same operation"
    ALL_STAND = "all are idle on the same line"


@dataclass(frozen=True)
class Diagnosis:
    kind: Kind
    ranks: list[int]
    """Those at fault, the likeliest first."""
    others: list[int]
    """Those that they hold up."""
    since: float
    is_certain: bool = True


Observations = Mapping[int, Observation]


def diagnose(seen: Observations, size: int, now: float, after: float) -> Diagnosis | None:
    """None unless a stall has lasted for `after`. The first rule that applies decides."""
    cutoff = now - after
    waiting = [rank for rank, one in seen.items() if one.doing is Doing.WAITING and one.since <= cutoff]
    if stopped := sorted(rank for rank, one in seen.items() if one.doing is Doing.STOPPED and one.since <= cutoff):
        others = [rank for rank, one in seen.items() if one.doing is Doing.WAITING]
        return Diagnosis(Kind.STOPPED, stopped, others, min(seen[rank].since for rank in stopped))
    found: Diagnosis | None
    if waiting:
        graph = _WaitGraph(seen, size, waiting)
        found = _absent(graph, now) if graph.absent else _deadlock(graph)
    else:
        found = _standing(seen, size, cutoff)
    return found if found and found.since <= cutoff else None


class _WaitGraph:
    """All that the first ranks wait for, directly or through others. Each group is expanded once."""

    def __init__(self, seen: Observations, size: int, first: list[int]) -> None:
        self.seen = seen
        self.since = min(seen[rank].since for rank in first)
        self.waiters = list(first)
        self.absent: set[int] = set()
        self._size = size
        self._awaited: dict[Hashable, list[int]] = {}
        reached = set(first)
        for rank in self.waiters:  # It grows as we go.
            wait = seen[rank].wait
            for other in self.awaited_by(rank) if wait.peer is not None or wait.place not in self._awaited else ():
                if self.of(other).doing is not Doing.WAITING:
                    self.absent.add(other)
                elif other not in reached:
                    reached.add(other)
                    self.waiters.append(other)

    def of(self, rank: int) -> Observation:
        return self.seen.get(rank, UNKNOWN)

    def held_up(self) -> list[int]:
        """The waiters, and those that have joined them in their waits a moment later."""

        def awaited(wait: Wait) -> Hashable:
            return wait.place, wait.peer

        waits = {awaited(self.seen[rank].wait) for rank in self.waiters}
        return [rank for rank, one in self.seen.items() if one.doing is Doing.WAITING and awaited(one.wait) in waits]

    def members(self, wait: Wait) -> Iterable[int]:
        spans = wait.members or (range(self._size),)
        return (rank for span in spans for rank in range(span.start, min(span.stop, self._size), span.step))

    def awaited_by(self, rank: int) -> list[int]:
        wait = self.seen[rank].wait
        if wait.peer is not None:
            return [wait.peer] if wait.peer < self._size else []
        if wait.place not in self._awaited:
            self._awaited[wait.place] = self._elsewhere(wait)
        return self._awaited[wait.place]

    def _elsewhere(self, wait: Wait) -> list[int]:
        def is_there(one: Observation) -> bool:
            return one.doing is Doing.WAITING and one.wait.peer is None and one.wait.place == wait.place

        elsewhere = [rank for rank in self.members(wait) if not is_there(self.of(rank))]
        # One that has begun this operation is not what it lacks: the root of a broadcast goes on at once.
        needed = [rank for rank in elsewhere if not 0 < wait.number <= self.of(rank).counts.get(wait.group, 0)]
        if not wait.group:  # Nothing says that a rank which has ended was to take part.
            needed = [rank for rank in needed if self.of(rank).doing is not Doing.ENDED]
        return needed or elsewhere  # Gloo counts sends and receives too, so its counts can mislead.


def _absent(graph: _WaitGraph, now: float) -> Diagnosis:
    """A stall is no older than its culprit's last move: ranks that still complete collectives hold nobody up."""

    def age(rank: int) -> float:
        one = graph.of(rank)
        return 0 if one.doing is Doing.MOVING else now - max(one.since, graph.since)

    oldest = max(map(age, graph.absent))
    stuck = [rank for rank in graph.absent if age(rank) >= oldest / 2]
    ranks = [rank for rank in stuck if graph.of(rank).doing in (Doing.SILENT, Doing.STOPPED)] or stuck
    # A rank that we cannot see into may be waiting too.
    ranks = [rank for rank in ranks if graph.of(rank).is_sampled] or ranks
    ranks.sort(key=lambda rank: (graph.of(rank).quiet_since == math.inf, rank))
    return Diagnosis(Kind.ABSENT, ranks, graph.held_up(), now - oldest)


def _deadlock(graph: _WaitGraph) -> Diagnosis:
    """Everyone concerned is waiting."""
    seen, waiters = graph.seen, graph.waiters
    since = max(seen[rank].since for rank in waiters)
    if (first := next((rank for rank in waiters if not graph.awaited_by(rank)), None)) is not None:
        # It waits for nobody, so its whole group is there with it.
        there = sorted({first, *(rank for rank in graph.members(seen[first].wait) if seen[first].wait.peer is None)})
        since = max(since, *(seen[rank].since for rank in there))
        if odd := _minority(there, lambda rank: (seen[rank].wait.op, seen[rank].wait.shape)):
            at_one_number = len({seen[rank].wait.number for rank in there}) == 1
            return Diagnosis(Kind.MISMATCH, odd, _without(there, odd), since, is_certain=at_one_number)
        return Diagnosis(Kind.ALL_WAIT, [], there, since)
    if not any(seen[rank].wait.group or seen[rank].wait.peer is not None for rank in waiters):
        odd = _minority(waiters, lambda rank: seen[rank].wait.op)
        return Diagnosis(Kind.ODD_STACK, odd, _without(waiters, odd), since, is_certain=False)
    path: dict[int, None] = {}
    rank = min(waiters)
    while rank not in path:
        path[rank] = None
        rank = graph.awaited_by(rank)[0]
    cycle = list(path)[list(path).index(rank) :]
    if len(cycle) == 2 and {seen[rank].wait.op[:4] for rank in cycle} == {"send", "recv"}:
        return Diagnosis(Kind.ALL_WAIT, [], sorted(cycle), since)  # They match, so it is the way between them.
    crowd = Counter(seen[rank].wait.place for rank in waiters)
    cycle.sort(key=lambda rank: (crowd[seen[rank].wait.place], rank))
    return Diagnosis(Kind.CYCLE, cycle, _without(waiters, cycle), since)


def _standing(seen: Observations, size: int, cutoff: float) -> Diagnosis | None:
    """Nobody is in a wait that we know, as with sockets or MPI. Ranks that are idle on one line are probably in one."""
    live = {rank: one for rank, one in seen.items() if one.doing is not Doing.ENDED}
    if len(seen) < size or any(one.doing is Doing.MOVING or not one.is_sampled for one in live.values()):
        return None
    standing = [rank for rank, one in live.items() if one.standing_since <= cutoff]
    places = Counter(live[rank].line for rank in standing)
    if not places or (len(standing) < len(live) and max(places.values()) <= len(live) / 2):
        return None
    odd = _minority(sorted(live), lambda rank: live[rank].line if live[rank].standing_since <= cutoff else rank)
    since = max(*(live[rank].standing_since for rank in standing), *(one.since for one in live.values()))
    return Diagnosis(Kind.ODD_STACK if odd else Kind.ALL_STAND, odd, _without(live, odd), since, is_certain=not odd)


def _minority(ranks: Sequence[int], key: Callable[[int], Hashable]) -> list[int]:
    """All but the largest party, the rarest first. In a tie, every side. Empty if all agree."""
    parties: defaultdict[Hashable, list[int]] = defaultdict(list)
    for rank in ranks:
        parties[key(rank)].append(rank)
    *smaller, largest = sorted(parties.values(), key=len)
    named = [*smaller, largest] if smaller and len(smaller[-1]) == len(largest) else smaller
    return [rank for party in named for rank in party]


def _without(ranks: Iterable[int], named: list[int]) -> list[int]:
    return sorted(set(ranks) - set(named))
