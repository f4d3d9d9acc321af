"""Who is at fault when a job stops moving. One pure function, linear in the number of ranks.

Where a wait is proven, by a pending operation or by a count that is ahead of a peer's, `waits` follows who waits for
whom. Otherwise `places` can only go by where the ranks stand, and says "probably" or names nobody.
"""

from tracker.core.stalls import places, waits
from tracker.core.stalls.facts import Diagnosis, Doing, Kind, Observations

_PROOF_LAG = 3.0  # Some calls count as waits only once their process has been seen to be quiet.


def diagnose(seen: Observations, size: int, now: float, after: float) -> Diagnosis | None:
    """None unless a stall has lasted for `after`. The first rule that applies decides."""
    cutoff = now - after
    if stopped := sorted(rank for rank, one in seen.items() if one.doing is Doing.STOPPED and one.since <= cutoff):
        others = [rank for rank, one in seen.items() if one.doing is Doing.WAITING]
        return Diagnosis(Kind.STOPPED, stopped, others, min(seen[rank].since for rank in stopped))
    waiting = [rank for rank, one in seen.items() if one.doing is Doing.WAITING and one.since <= cutoff]
    found = waits.follow(seen, size, waiting, now) if waiting else places.compare(seen, size, cutoff)
    if not found or found.since > now - after * found.patience:
        return None
    if waiting:
        return found
    if any(one.doing is Doing.WAITING and one.since <= cutoff + _PROOF_LAG for one in seen.values()):
        return None  # In a moment, a proof takes the place of this guess.
    if found.ranks and all(seen[rank].doing is Doing.STOPPED for rank in found.ranks):
        # A stop is noticed a moment after the others come to their place, and it explains more than a guess does.
        return Diagnosis(Kind.STOPPED, found.ranks, [], found.since)
    return found
