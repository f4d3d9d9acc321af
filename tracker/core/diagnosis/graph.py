"""Follows who waits for whom. It is pure, and linear in the number of ranks.

The odd stack out is not enough: with subgroups, or a ring of sends, innocent ranks are alone on their lines too. What
holds in every case is that the culprit is not waiting while others are.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace

from tracker.core.diagnosis import evidence
from tracker.core.diagnosis.observations import OUR_GROUP
from tracker.core.diagnosis.scene import Basis, Scene, Stall, StallKind, minority, without
from worker._probe.waits import COMPUTING_OPS, FIRST_OPS, SOME_COLLECTIVE, SOME_WORK
from worker._watch.state import RecordedCall, RunState, Sign, Wait

_UNANSWERING = (RunState.UNRESPONSIVE, RunState.STOPPED)


def diagnose(scene: Scene, after: float) -> Stall | None:
    """None unless a stall has lasted for `after`."""
    cutoff = scene.now - after
    edges = evidence.gather(scene, cutoff)
    stopped = {rank: one.last_of(Sign.RAN) for rank, one in scene.states.items() if one.process is RunState.STOPPED}
    if stopped and (since := min(stopped.values())) <= cutoff:
        waits = {rank: edge.wait for rank, edge in edges.items() if edge.wait.op and rank not in stopped}
        return Stall(StallKind.STOPPED, sorted(stopped), sorted(waits), since, Basis.RECORDED, waits)
    if not (due := without((rank for rank, edge in edges.items() if edge.since <= cutoff), scene.sidecars)):
        return None
    stall = _Walk(scene, edges, due).stall()
    if stall.culprits and stopped.keys() >= set(stall.culprits):
        # A stop is noticed a moment after the others have come to their place, and it explains more.
        others = [rank for rank in stall.others if rank in edges and edges[rank].wait.op]
        stall = replace(
            stall, kind=StallKind.STOPPED, others=others, basis=Basis.RECORDED, is_certain=True, is_tie=False
        )
    return stall if stall.since <= cutoff else None


def is_unread(wait: Wait) -> bool:
    """Something is pending on a GPU, but it is not known what. It may be a send too."""
    return wait.op == SOME_COLLECTIVE and wait.is_on_gpu and not wait.group


class _Walk:
    """All that the first ranks wait for, directly or through others. Each group is expanded once."""

    def __init__(self, scene: Scene, edges: evidence.Edges, first: list[int]) -> None:
        self._scene = scene
        self._edges = edges
        self._waits = waits = {rank: edge.wait for rank, edge in edges.items()}
        self._meetings = {rank: (wait.group or wait.op, wait.members, wait.peers) for rank, wait in waits.items()}
        """Ranks in the same one are not waiting for each other."""
        self._since = min(edges[rank].since for rank in first)
        self._waiters = list(first)
        self._absent: set[int] = set()
        self._awaited: dict[Hashable, list[int]] = {}
        reached = set(first)
        for rank in self._waiters:  # It grows as we go.
            if waits[rank].peers or self._meetings[rank] not in self._awaited:
                for other in self._awaited_by(rank):
                    if other not in waits:
                        self._absent.add(other)
                    elif other not in reached:
                        reached.add(other)
                        self._waiters.append(other)
        self._basis = max(edges[rank].basis for rank in self._waiters)

    def stall(self) -> Stall:
        return self._recorded_mismatch() or (self._with_absent() if self._absent else self._deadlock())

    def _found(
        self, kind: StallKind, culprits: list[int], ranks: Iterable[int], since: float, is_certain: bool
    ) -> Stall:
        others, is_certain = without(ranks, culprits), is_certain and self._basis > Basis.LIKELY
        # The root of a gather waits on a line of its own, so of suspects on several lines, any may be a victim.
        are_apart = self._basis is Basis.GUESSED and len(self._scene.lines(culprits)) > 1
        is_tie = are_apart or kind is StallKind.CYCLE or (kind is StallKind.MISMATCH and not others)
        return Stall(kind, culprits, others, since, self._basis, self._waits, is_certain, is_tie)

    def _latest(self, waiters: Iterable[int]) -> float:
        return max(self._edges[rank].since for rank in waiters)

    def _members(self, wait: Wait) -> list[int]:
        size = self._scene.size
        spans = wait.members or (range(size),)
        ranks = [rank for span in spans for rank in range(span.start, min(span.stop, size), span.step)]
        counts_all = wait.members or wait.group == OUR_GROUP or wait.op in FIRST_OPS
        return ranks if counts_all else [rank for rank in ranks if rank not in self._scene.sidecars]

    def _awaited_by(self, rank: int) -> list[int]:
        wait = self._waits[rank]
        if wait.peers:
            return [peer for peer in wait.peers if peer < self._scene.size]
        if (meeting := self._meetings[rank]) not in self._awaited:
            members, of = self._members(wait), self._scene.of
            elsewhere = without(members, (rank for rank in members if self._meetings.get(rank) == meeting))
            # One that has begun this operation is not what it lacks: the root of a broadcast goes on at once.
            needed = [rank for rank in elsewhere if not 0 < wait.number <= of(rank).counts.get(wait.group, 0)]
            if not wait.group:  # Nothing says that a rank which has ended was to take part.
                needed = [rank for rank in needed if of(rank).process is not RunState.ENDED]
            self._awaited[meeting] = needed or elsewhere  # Gloo counts sends and receives too, so counts can mislead.
        return self._awaited[meeting]

    def _lacked_by(self, rank: int) -> list[int]:
        """Among ranks that all wait: those that have not called what this one needs of them."""
        if not (wait := self._waits[rank]).peers:
            return self._awaited_by(rank)
        peers = {peer: self._waits[peer] for peer in self._awaited_by(rank)}
        lacked = [peer for peer in wait.sends_to if peer in peers and rank not in peers[peer].receives_from]
        return lacked + [peer for peer in wait.receives_from if peer in peers and rank not in peers[peer].sends_to]

    def _recorded_mismatch(self) -> Stall | None:
        """All members have called an operation of one number, but not alike. Some may have come out of it since."""
        pending = {(wait.group, wait.number): wait for rank in self._waiters if (wait := self._waits[rank]).number}
        if not pending:
            return None
        made: defaultdict[tuple[str, int], dict[int, RecordedCall | Wait]] = defaultdict(dict)
        for rank, state in self._scene.states.items():
            for call in (*state.calls, state.wait):
                if call and (call.group, call.number) in pending and call.op != SOME_COLLECTIVE:
                    made[call.group, call.number][rank] = call
        for key, calls in sorted(made.items()):
            sizes = {shape: _elements(shape) for shape in {call.shape for call in calls.values()}}
            odd = minority({rank: (call.op, sizes[call.shape]) for rank, call in sorted(calls.items())})
            waiters = [rank for rank in calls if rank in self._edges]
            if odd and waiters and calls.keys() >= set(self._members(pending[key])):
                since = self._latest(waiters)
                return replace(self._found(StallKind.MISMATCH, odd, calls, since, is_certain=True), calls=calls)
        return None

    def _with_absent(self) -> Stall:
        """A stall is no older than its culprit's last move, so a rank that still advances holds nobody up."""
        scene, waits, absent = self._scene, self._waits, sorted(self._absent)
        since = {rank: max(scene.advanced_at(rank), self._since) for rank in absent}
        oldest = min(since.values())
        culprits = _preferring(
            absent,
            lambda rank: rank not in scene.sidecars,
            lambda rank: scene.now - since[rank] >= (scene.now - oldest) / 2,
            lambda rank: not scene.may_wait_unseen(rank),
            lambda rank: scene.of(rank).process in _UNANSWERING,
            lambda rank: scene.of(rank).is_readable,  # A rank that we cannot see into may be waiting too.
            lambda rank: not scene.spins(rank),
        )
        joined = {self._meetings[rank] for rank in self._waiters}
        held_up = sorted(rank for rank, meeting in self._meetings.items() if meeting in joined)
        is_crowd = len(culprits) > len(held_up) and len(scene.lines(culprits)) == 1
        if is_crowd and all(waits[rank].op in COMPUTING_OPS for rank in held_up):
            # Such libraries also wait in native calls that show no frame. So the many are probably in one of those.
            return self._found(StallKind.MISMATCH, held_up, culprits, oldest, is_certain=False)
        culprits.sort(key=scene.is_busy)
        stall = self._found(StallKind.ABSENT, culprits, held_up, oldest, not any(map(scene.may_wait_unseen, culprits)))
        return replace(stall, bystanders=[rank for rank in without(absent, culprits) if not scene.spins(rank)])

    def _deadlock(self) -> Stall:
        """Everyone concerned is waiting."""
        waits, waiters = self._waits, self._waiters
        since = self._latest(waiters)
        if (first := next((rank for rank in waiters if not self._lacked_by(rank)), None)) is not None:
            if waits[first].peers:
                return self._found(StallKind.NOBODY, [], waiters, since, is_certain=True)
            there = sorted({first, *self._members(waits[first])})
            return self._all_inside(there, max(since, self._latest(there)))
        if not any(waits[rank].group or waits[rank].peers for rank in waiters):
            return self._all_inside(sorted(waiters), since)
        path: dict[int, None] = {}
        rank = min(waiters)
        while rank not in path:
            path[rank] = None
            rank = self._lacked_by(rank)[0]
        cycle = list(path)[list(path).index(rank) :]
        if any(is_unread(waits[rank]) for rank in cycle):
            return self._all_inside(sorted(waiters), since)
        crowd = Counter(self._meetings[rank] for rank in waiters)
        cycle.sort(key=lambda rank: (crowd[self._meetings[rank]], rank))
        # A batch hides which of its parts are over. If one of them is matched, it may be that one that holds it up.
        is_certain = all(len(self._lacked_by(rank)) >= len(waits[rank].peers) for rank in cycle)
        return self._found(StallKind.CYCLE, cycle, waiters, since, is_certain)

    def _all_inside(self, there: list[int], since: float) -> Stall:
        """None is absent. They may still differ in their calls, or in how far their GPUs have come."""
        scene, waits = self._scene, self._waits
        ops = {waits[rank].op for rank in there}
        if ops == {SOME_WORK} and len(there) > 1:
            return self._found(StallKind.CYCLE, there, there, since, is_certain=False)
        named = [rank for rank in there if waits[rank].op != SOME_COLLECTIVE and not waits[rank].peers]
        if named and (odd := minority({rank: waits[rank].op for rank in named})):
            return self._found(StallKind.MISMATCH, odd, named, since, is_certain=False)
        # A recorder would have shown a difference. And ranks that are busy may be at the same work, a line apart.
        is_recorded = any(waits[rank].number or waits[rank].is_on_gpu for rank in named)
        is_at_work = self._basis <= Basis.LIKELY and any(map(scene.is_busy, there))
        lines = {rank: scene.of(rank).place.line for rank in there}
        if named and not (is_recorded or is_at_work) and (odd := minority(lines)):
            return self._found(StallKind.MISMATCH, odd, there, since, is_certain=False)
        late = [rank for rank in there if waits[rank].has_started is False]
        if late and any(waits[rank].has_started for rank in there):
            return self._found(StallKind.LATE_GPU, late, there, since, is_certain=True)
        stall = self._found(StallKind.NOBODY, there if scene.size == 1 else [], there, since, is_certain=True)
        # Where no GPU has reached the operation, each may still be at its own work. Or all may wait for one that is.
        weakest = Basis.LIKELY if len(late) == len(there) else min(self._edges[rank].basis for rank in there)
        return stall if self._basis is Basis.TIMED_OUT else replace(stall, basis=weakest)


def _elements(shape: str) -> int:
    """Tensors of different shapes match if they are of one size."""
    return math.prod(map(int, re.findall(r"\d{1,18}", shape)))


def _preferring(ranks: list[int], *tests: Callable[[int], bool]) -> list[int]:
    for test in tests:
        ranks = list(filter(test, ranks)) or ranks
    return ranks
