"""Where nothing proves that any rank waits, as with MPI, plain sockets or CUDA graphs, compares where the ranks stand.

A spin under one stack may be a wait, but also a compile or a kernel. So it takes a contrast to suspect a rank, and a
job in which all do the same is told of only if it had been advancing.
"""

import math
from collections import Counter

from tracker.core.stalls.facts import Diagnosis, Doing, Kind, Observation, Observations, minority, without


def compare(seen: Observations, size: int, cutoff: float) -> Diagnosis | None:
    live = {rank: seen[rank] for rank in sorted(seen) if seen[rank].doing is not Doing.ENDED}
    if len(seen) < size or not live or any(one.doing is Doing.MOVING or not one.is_sampled for one in live.values()):
        return None
    return _most_stand_idle(live, cutoff) or _all_in_place(live, cutoff)


def _most_stand_idle(live: Observations, cutoff: float) -> Diagnosis | None:
    """Ranks that are idle on one line are probably in a wait that we do not know."""
    standing = {rank: since for rank, one in live.items() if (since := _standing_since(one)) <= cutoff}
    lines = Counter(live[rank].line for rank in standing)
    if not lines or (len(standing) < len(live) and max(lines.values()) <= len(live) / 2):
        return None

    def side(rank: int) -> str | int:
        one = live[rank]  # One that only prints or polls on the others' line is with them.
        return one.line if rank in standing or (one.is_idle and one.in_place_since < math.inf) else rank

    since = max(*standing.values(), *(one.since for one in live.values()))
    if odd := minority(list(live), side):
        return _suspect(Kind.ODD_STACK, odd, live, since)
    return Diagnosis(Kind.ALL_STAND, [], list(live), since) if len(standing) == len(live) else None


def _suspect(kind: Kind, odd: list[int], live: Observations, since: float) -> Diagnosis:
    """The root of a gather waits on a line of its own, so of suspects on several lines, any may be a victim."""
    is_tie = len(odd) == len(live) or len({live[rank].line for rank in odd}) > 1
    return Diagnosis(kind, odd, without(live, odd), since, is_certain=False, is_tie=is_tie)


def _standing_since(one: Observation) -> float:
    """A wait for a lock file polls."""
    return min(one.standing_since, max(one.in_place_since, one.quiet_since) if one.lock_file else math.inf)


def _all_in_place(live: Observations, cutoff: float) -> Diagnosis | None:
    if (since := max(one.in_place_since for one in live.values())) > cutoff:
        return None
    ranks, has_advanced = list(live), any(one.has_advanced for one in live.values())
    idle = [rank for rank in ranks if live[rank].is_idle]
    # On a crowded machine, a spin that yields the CPU gets so little of it that it looks idle.
    spun_on = {one.line for one in live.values() if not one.is_idle}
    idle = [rank for rank in idle if live[rank].line not in spun_on] or idle
    spinning = without(ranks, idle)
    if 0 < len(idle) <= len(spinning) and (has_advanced or len({live[rank].line for rank in spinning}) == 1):
        return _suspect(Kind.ODD_AMONG_BUSY, idle, live, since)
    is_quiet = all(one.quiet_since <= cutoff for one in live.values())
    # A library may spin on threads of its own, on every rank alike, while the main threads sleep.
    odd = [] if spinning else minority(ranks, lambda rank: live[rank].line)
    if 0 < len(odd) < len(ranks) / 2 and (has_advanced or not is_quiet):
        return _suspect(Kind.ODD_AMONG_BUSY, odd, live, since)
    if not has_advanced:
        return None
    silent_since = max(one.silent_since for one in live.values())
    if is_quiet and silent_since > cutoff:
        return Diagnosis(Kind.ALL_PRINT, [], ranks, since)
    return Diagnosis(Kind.ALL_SPIN, [], ranks, max(since, silent_since), is_certain=False)
