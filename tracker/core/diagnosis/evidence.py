"""The sources of evidence that a rank waits. To add one, write a function that yields edges, and list it in SOURCES."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping

from tracker.core.diagnosis.scene import SETTLING_SECONDS, Basis, Edge, Scene, without
from worker._common.ranks import as_spans
from worker._probe.waits import COMPUTING_OPS, RPC_SHUTDOWN, SOME_COLLECTIVE
from worker._watch.state import MOVES, NOT_KNOWN, RunState, Sign, Wait

Edges = Mapping[int, Edge]
Source = Callable[[Scene, Edges, float], Iterator[Edge]]
"""It gets the edges of the sources before it, and the time by which a stall must have begun."""

_PROOF_LAG = 3.0  # A wait may be seen a moment after its rank has come to stand.
_CAN_WAIT = (RunState.RUNNING, RunState.UNRESPONSIVE)


def gather(scene: Scene, cutoff: float) -> Edges:
    """A rank's edge is from the first source that has one."""
    edges: dict[int, Edge] = {}
    for source in SOURCES:
        for edge in list(source(scene, edges, cutoff)):
            edges.setdefault(edge.waiter, edge)
    return edges


def our_own(scene: Scene, edges: Edges, cutoff: float) -> Iterator[Edge]:
    for rank, wait in scene.our_waits.items():
        if scene.of(rank).process is RunState.RUNNING:
            yield Edge(rank, wait, wait.since, Basis.RECORDED)


def timeouts(scene: Scene, edges: Edges, cutoff: float) -> Iterator[Edge]:
    """A rank that has timed out was waiting, whatever it has gone on to since."""
    printed = [rank for rank, state in scene.states.items() if state.timed_out_since < NOT_KNOWN]
    victims = {**dict.fromkeys(printed), **scene.victims}
    ahead = _ahead(scene, list(victims))
    for rank, seen in victims.items():
        state = scene.of(rank)
        known = [wait for wait in (state.wait, seen) if wait and wait.op != SOME_COLLECTIVE]
        vague = Wait(SOME_COLLECTIVE, is_on_gpu=bool(state.counted_groups))
        wait = known[0] if known else ahead.get(rank, vague)
        since = min(state.timed_out_since, wait.since)
        yield Edge(rank, wait, since if since < NOT_KNOWN else -math.inf, Basis.TIMED_OUT)


def counts(scene: Scene, edges: Edges, cutoff: float) -> Iterator[Edge]:
    """A rank stands in place after an operation that a peer has not begun. Without a recorder, nothing else shows."""
    ranks = [
        rank
        for rank, state in scene.states.items()
        if state.wait is None or state.wait.op == SOME_COLLECTIVE
        if state.counted_groups and state.process in _CAN_WAIT and scene.last(rank, *MOVES) < NOT_KNOWN
    ]
    for rank, wait in _ahead(scene, ranks).items():
        yield Edge(rank, wait, scene.last(rank, *MOVES), Basis.COUNTED)


def calls(scene: Scene, edges: Edges, cutoff: float) -> Iterator[Edge]:
    """The wait that a rank's recorder or stack shows."""
    for rank, state in scene.states.items():
        if not (wait := state.wait) or state.process is not RunState.RUNNING:
            continue
        # What is pending may be another thread's, or not needed yet, while the rank itself goes on.
        since = scene.advanced_at(rank)
        if since <= wait.since or scene.spins(rank):
            since = wait.since
        is_likely = wait.op == RPC_SHUTDOWN
        if wait.op in COMPUTING_OPS:  # It waits only once it is idle, and a loop of such calls may look like one.
            since, worked_at = max(since, scene.last(rank, Sign.ADVANCED, Sign.OUTPUT)), scene.last(rank, Sign.CPU)
            is_likely = scene.is_busy(rank)
            if not is_likely or worked_at <= since + SETTLING_SECONDS:
                since = max(since, worked_at)
        yield Edge(rank, wait, since, Basis.LIKELY if is_likely else Basis.RECORDED)


def level_counts(scene: Scene, edges: Edges, cutoff: float) -> Iterator[Edge]:
    """On a GPU, a rank that spins, and has begun all that the waiters have, is in some collective too."""
    highest = Counter[str]()
    for rank in edges:
        for group in (state := scene.of(rank)).counted_groups:
            highest[group] = max(highest[group], state.counts.get(group, 0))
    if not highest.total():
        return
    for rank, state in scene.states.items():
        is_level = all(state.counts.get(group, 0) >= highest[group] for group in state.counted_groups)
        if is_level and scene.may_wait_unseen(rank):
            yield Edge(rank, Wait(SOME_COLLECTIVE, is_on_gpu=True), scene.last(rank, *MOVES), Basis.LIKELY)


def places(scene: Scene, edges: Edges, cutoff: float) -> Iterator[Edge]:
    """Where nothing shows a wait, as with MPI, plain sockets or CUDA graphs, the many probably wait for the few."""
    proofs = (edge for edge in edges.values() if edge.waiter not in scene.sidecars)
    if len(scene.states) < scene.size or any(edge.since <= cutoff + _PROOF_LAG for edge in proofs):
        return
    # A sidecar at work may be awaited. One that is idle is nobody's culprit, but no stall is older than its rest.
    idle = {rank: at for rank in scene.sidecars if (at := scene.last(rank, *MOVES, Sign.CPU)) <= cutoff}
    live = [rank for rank in without(range(scene.size), idle) if scene.of(rank).process is not RunState.ENDED]
    since = max([scene.stepped_at, *idle.values(), *(scene.last(rank, Sign.ADVANCED) for rank in live)])
    is_unheard = since == -math.inf  # No member has answered, which says nothing of the ranks.
    if since > cutoff or is_unheard or not all(scene.of(rank).is_readable for rank in live):
        return
    in_place = [rank for rank in live if scene.last(rank, *MOVES) <= cutoff]
    if in_place and (odd := _odd_ones(scene, live, in_place)) is not None:
        since = max(since, *(scene.last(rank, *MOVES) for rank in in_place))
        wait = Wait("", members=tuple(as_spans(odd or live)))
        yield from (Edge(rank, wait, since, Basis.GUESSED) for rank in without(live, odd))


SOURCES: tuple[Source, ...] = (our_own, timeouts, counts, calls, level_counts, places)


def _ahead(scene: Scene, ranks: list[int]) -> dict[int, Wait]:
    """Of these ranks, those that have begun more of a group's operations than another of its members."""
    if not ranks:
        return {}
    members: defaultdict[str, list[int]] = defaultdict(list)
    lowest: dict[tuple[bool, str], int] = {}
    for rank, state in sorted(scene.states.items()):
        is_stale = state.process is RunState.UNRESPONSIVE and scene.spins(rank)
        for group in state.counted_groups:
            members[group].append(rank)
            if not (state.counts_batches and scene.spins(rank)):  # It may be a pipeline's first stage, and wait too.
                count = state.counts.get(group, 0)
                lowest[is_stale, group] = min(lowest.get((is_stale, group), count), count)
    spans = {group: tuple(as_spans(some)) for group, some in members.items()}
    waits = {}
    for rank in ranks:
        state = scene.of(rank)
        # A rank that holds the GIL may have begun more than it last told. It explains only a spin that no other does.
        keys = [(is_stale, group) for is_stale in {False, scene.spins(rank)} for group in state.counted_groups]
        if behind := [key for key in keys if state.counts.get(key[1], 0) > lowest.get(key, math.inf)]:
            _, group = key = min(behind)
            waits[rank] = Wait(SOME_COLLECTIVE, NOT_KNOWN, group, spans[group], lowest[key] + 1, is_on_gpu=True)
    return waits


def _odd_ones(scene: Scene, live: list[int], in_place: list[int]) -> list[int] | None:
    """Those that the rest seem to wait for. Empty if no rank stands out, and None if most of them work."""
    spun_on = scene.lines(filter(scene.spins, in_place))
    idle = [rank for rank in in_place if not scene.spins(rank)]
    # On a crowded machine, a spin that yields the CPU gets so little of it that it looks idle.
    idle = [rank for rank in idle if scene.of(rank).place.line not in spun_on] or idle
    for line, count in Counter(scene.of(rank).place.line for rank in idle).most_common(1):
        if count > len(live) / 2:
            return without(live, (rank for rank in idle if scene.of(rank).place.line == line))
    if len(in_place) < len(live):
        return None
    if not spun_on and len(scene.lines(live)) > 1:
        idle = [rank for rank in live if not scene.is_busy(rank)]  # A library may spin on a thread of its own.
    return idle if len(idle) <= len(live) / 2 else []
