"""Follows who waits for whom.

The odd stack out is not enough: with subgroups, or a ring of sends, innocent ranks are alone on their lines too. What
holds in every case is that the culprit is not waiting while others are.
"""

import dataclasses
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable

from tracker.core.stalls.facts import (
    UNKNOWN,
    Diagnosis,
    Doing,
    Kind,
    Observation,
    Observations,
    Wait,
    minority,
    without,
)
from worker._common.ranks import as_spans
from worker._probe.waits import SOME_COLLECTIVE, SOME_WORK


def proven_by_counts(seen: Observations) -> dict[int, Observation]:
    """The ranks that stand in place after an operation that a peer has not begun, as waiting in it.

    On a GPU without the flight recorder, that is the only proof of a wait.
    """
    candidates = [
        (rank, one)
        for rank, one in seen.items()
        if one.counted_groups
        and one.in_place_since < math.inf
        and one.doing in (Doing.OUTSIDE, Doing.SILENT, Doing.WAITING)
        if one.doing is not Doing.WAITING or one.wait.op == SOME_COLLECTIVE
    ]
    members: defaultdict[str, list[int]] = defaultdict(list)
    lowest: dict[tuple[str, bool], int] = {}
    for rank in sorted(seen) if candidates else ():
        one = seen[rank]
        for group in one.counted_groups:
            members[group].append(rank)
            if not (one.counts_batches and one.spins):  # It may be a pipeline's first stage, and wait too.
                key, count = (group, _may_be_launching(one)), one.counts.get(group, 0)
                lowest[key] = min(lowest.get(key, count), count)
    waits = {
        (group, is_stale): Wait(SOME_COLLECTIVE, group, tuple(as_spans(members[group])), count + 1, is_on_gpu=True)
        for (group, is_stale), count in lowest.items()
    }
    proven = {}
    for rank, one in candidates:
        # A silent rank may have begun more than it last told. So it explains only a spin that no other rank does.
        keys = [(group, is_stale) for is_stale in {False, one.spins} for group in one.counted_groups]
        if ahead := [key for key in keys if one.counts.get(key[0], 0) > lowest.get(key, math.inf)]:
            wait = waits[min(ahead, key=lambda key: key[1])]
            proven[rank] = dataclasses.replace(one, doing=Doing.WAITING, wait=wait, since=one.in_place_since)
    return proven


def _may_be_launching(one: Observation) -> bool:
    """A launch into a GPU's full queue spins with the GIL held, and so silences the probe."""
    return one.doing is Doing.SILENT and one.spins and bool(one.counted_groups)


def follow(seen: Observations, size: int, waiting: list[int], now: float) -> Diagnosis:
    graph = _WaitGraph(seen, size, waiting)
    return _absent(graph, now) if graph.absent else _deadlock(graph)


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
            for other in self.awaited_by(rank) if wait.peers or wait.place not in self._awaited else ():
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
            return wait.place, wait.peers

        waits = {awaited(self.seen[rank].wait) for rank in self.waiters}
        return [rank for rank, one in self.seen.items() if one.doing is Doing.WAITING and awaited(one.wait) in waits]

    def members(self, wait: Wait) -> Iterable[int]:
        spans = wait.members or (range(self._size),)
        return (rank for span in spans for rank in range(span.start, min(span.stop, self._size), span.step))

    def awaited_by(self, rank: int) -> list[int]:
        wait = self.seen[rank].wait
        if wait.peers:
            return [peer for peer in wait.peers if peer < self._size]
        if wait.place not in self._awaited:
            self._awaited[wait.place] = self._elsewhere(wait)
        return self._awaited[wait.place]

    def lacked_by(self, rank: int) -> list[int]:
        """Among ranks that all wait: those that have not called what this one needs of them."""
        if not (wait := self.seen[rank].wait).peers:
            return self.awaited_by(rank)
        lacked = [peer for peer in wait.sends_to if rank not in self.of(peer).wait.receives_from]
        lacked += [peer for peer in wait.receives_from if rank not in self.of(peer).wait.sends_to]
        return [peer for peer in lacked if peer < self._size]

    def _elsewhere(self, wait: Wait) -> list[int]:
        def is_there(one: Observation) -> bool:
            return one.doing is Doing.WAITING and not one.wait.peers and one.wait.place == wait.place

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
    sure = [rank for rank in stuck if not _may_be_launching(graph.of(rank))]
    ranks = [rank for rank in sure if graph.of(rank).doing in (Doing.SILENT, Doing.STOPPED)] or sure or stuck
    # A rank that we cannot see into may be waiting too.
    ranks = [rank for rank in ranks if graph.of(rank).is_sampled] or ranks
    ranks.sort(key=lambda rank: (graph.of(rank).quiet_since == math.inf, rank))
    return Diagnosis(Kind.ABSENT, ranks, graph.held_up(), now - oldest, is_certain=bool(sure))


def _deadlock(graph: _WaitGraph) -> Diagnosis:
    """Everyone concerned is waiting."""
    seen, waiters = graph.seen, graph.waiters
    since = max(seen[rank].since for rank in waiters)
    if (first := next((rank for rank in waiters if not graph.lacked_by(rank)), None)) is not None:
        wait = seen[first].wait
        there = sorted(waiters if wait.peers else {first, *graph.members(wait)})
        since = max(since, *(seen[rank].since for rank in there))
        return Diagnosis(Kind.ALL_WAIT, [], there, since) if wait.peers else _in_one_place(seen, there, since)
    if not any(seen[rank].wait.group or seen[rank].wait.peers for rank in waiters):
        odd = minority(waiters, lambda rank: seen[rank].wait.op)
        return Diagnosis.among(Kind.ODD_STACK, odd, waiters, since, is_certain=False)
    path: dict[int, None] = {}
    rank = min(waiters)
    while rank not in path:
        path[rank] = None
        rank = graph.lacked_by(rank)[0]
    cycle = list(path)[list(path).index(rank) :]
    if any(seen[rank].wait.is_unread for rank in cycle):
        return Diagnosis(Kind.ALL_WAIT, [], sorted(waiters), since)
    crowd = Counter(seen[rank].wait.place for rank in waiters)
    cycle.sort(key=lambda rank: (crowd[seen[rank].wait.place], rank))
    # A batch hides which of its parts are over. If one of them is matched, it may be that one's link that holds it up.
    is_certain = all(len(graph.lacked_by(rank)) >= len(seen[rank].wait.peers) for rank in cycle)
    return Diagnosis(Kind.CYCLE, cycle, without(waiters, cycle), since, is_certain, is_tie=True)


def _in_one_place(seen: Observations, there: list[int], since: float) -> Diagnosis:
    """The whole of a group waits in it."""
    named = [rank for rank in there if seen[rank].wait.op != SOME_COLLECTIVE]
    if named and (odd := minority(named, lambda rank: (seen[rank].wait.op, seen[rank].wait.shape))):
        at_one_number = len({seen[rank].wait.number for rank in named}) == 1
        return Diagnosis.among(Kind.MISMATCH, odd, named, since, is_certain=at_one_number)
    if all(seen[rank].wait.op == SOME_WORK for rank in there) and len(there) > 1:
        return Diagnosis(Kind.CYCLE, there, [], since, is_certain=False, is_tie=True)
    late = [rank for rank in there if seen[rank].wait.has_started is False]
    if len(late) == len(there):  # Every GPU is still at its own work.
        return Diagnosis(Kind.ALL_SPIN, [], there, since, is_certain=False)
    if late and any(seen[rank].wait.has_started for rank in there):
        return Diagnosis(Kind.LATE_GPU, late, without(there, late), since)
    return Diagnosis(Kind.ALL_WAIT, [], there, since)
