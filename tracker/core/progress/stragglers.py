"""Which ranks hold the others back, from one window's paces. Pure, and linear in the number of ranks.

Ranks that work in step all take equally long over it, so a slow one shows only by waiting less. If its peers wait for a
share `gap` more than it does, they need 1 - gap of its time. A call such as `backward()` both works and waits, but its
work is the same on every rank, and so cancels out.
"""

import math
import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from tracker_proto.v1 import tracker_pb2 as pb

_GAP = 0.18  # A quarter slower gives 0.2. The rest is room for the error of sampling.
_GAP_BY_DESIGN = 0.5
_NOISE = 2.6 * 0.5  # So many standard errors of a share, over the square root of the glances.
_PEERS_COMPARED = 64


@dataclass(frozen=True)
class Lag:
    gap: float
    where: str
    """The line at which it spends the extra time. It is empty if that is the GPU's."""
    is_by_design: bool
    """It runs other code than its peers, or is a stage of a pipeline."""
    is_certain: bool

    @property
    def slowness(self) -> float:
        """Its time for a step, over the time that its peers need."""
        return 1 / max(1 - self.gap, 0.01)


def find(paces: Mapping[int, pb.Pace]) -> dict[int, Lag]:
    in_step = {rank: pace for rank, pace in paces.items() if pace.communicates}
    if len(in_step) < 2:
        return {}
    lags = {}
    timed = {rank: pace for rank, pace in in_step.items() if pace.HasField("gpu_waiting")}
    for rank, gap in _gaps(timed, lambda pace: pace.gpu_waiting).items():
        lags[rank] = Lag(gap, "", timed[rank].is_pipelined, is_certain=True)
    # A straggler hardly waits, so it may never be caught in a call that shows it to communicate.
    gaps = _gaps(paces, lambda pace: pace.waiting)
    peers = [pace for rank, pace in in_step.items() if rank not in gaps][:_PEERS_COMPARED]
    usual = mean_shares(peers)
    for rank, gap in gaps.items():
        pace = paces[rank]
        if not peers or _stand_by(peers, pace):
            continue
        is_by_design = _is_by_design(pace, peers)
        # A CPU runs ahead of its GPU, so time that it spends elsewhere may cost the job nothing.
        lags[rank] = Lag(gap, _excess(pace, usual), is_by_design, is_certain=rank in lags or not pace.is_on_gpu)
    return {rank: lag for rank, lag in lags.items() if lag.gap >= _GAP_BY_DESIGN or not lag.is_by_design}


def mean_shares(paces: Iterable[pb.Pace]) -> Counter[int]:
    """By line."""
    some, shares = list(paces), Counter[int]()
    for pace in some:
        for place in pace.places:
            shares[place.line] += place.share / len(some)  # type: ignore[assignment]
    return shares


def _gaps(paces: Mapping[int, pb.Pace], waiting: Callable[[pb.Pace], float]) -> dict[int, float]:
    shares = {rank: waiting(pace) for rank, pace in paces.items()}
    usual = statistics.median_high(shares.values()) if len(shares) > 1 else 0
    return {
        rank: min(gap, 1)
        for rank, share in shares.items()
        if (gap := usual - share) >= _GAP and gap >= _NOISE / math.sqrt(max(paces[rank].glances, 1))
    }


def _excess(pace: pb.Pace, usual: Mapping[int, float]) -> str:
    own = [place for place in pace.places if not place.may_wait]
    return max(own, key=lambda place: place.share - usual.get(place.line, 0)).where if own else ""


def _stand_by(peers: list[pb.Pace], pace: pb.Pace) -> bool:
    """They never leave one line, and its own waits are elsewhere. So they take no steps, as in DDP's `join`."""
    theirs = {place.line for peer in peers for place in peer.places}
    is_apart = theirs.isdisjoint(place.line for place in pace.places)
    return len(theirs) == 1 and is_apart and any(place.may_wait for place in pace.places)


def _is_by_design(pace: pb.Pace, peers: list[pb.Pace]) -> bool:
    if sum(peer.is_pipelined for peer in peers) > len(peers) / 2:
        return True
    functions = {place.function for place in pace.places}
    theirs = [place for peer in peers for place in peer.places if not place.may_wait]
    shared = sum(place.share for place in theirs if place.function in functions)
    # Peers that do little but wait show too little of their code to compare.
    return shared < sum(place.share for place in theirs) / 2 - _GAP * len(peers) / 2
