"""Every rank's state, by host, with those that matter marked."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from tracker.core import queries
from tracker.records.headline import LONG_WAIT_SECONDS, NOTABLE_WAIT_SECONDS, open_failure
from tracker_proto.v1 import tracker_pb2 as pb
from worker._common.text import natural_key

CAUSE, LATE, SLOW = "cause", "late", "slow"  # It failed first; others wait for it; it is a straggler.
_TROUBLE = (CAUSE, LATE, "reconnecting", SLOW, "failed")  # The worst first.
_MOST_RANKS = 16_384
_FEW_HOSTS = 16

Seat = tuple[int | None, str]
"""A rank, once there is a group, and its state."""


class _HostSeats(NamedTuple):
    trouble: int
    host: str
    first_rank: int | None
    states: Sequence[str]

    def seats(self) -> Iterable[Seat]:
        if self.first_rank is None:
            return ((None, state) for state in self.states)
        return enumerate(self.states, self.first_rank)


def marks(status: pb.JobStatus) -> dict[int, str]:
    """The ranks that stand out, and why."""
    waited, slow = status.waiting.waited, dict.fromkeys(status.stragglers, SLOW)
    late = dict.fromkeys(status.waiting.missing if waited >= NOTABLE_WAIT_SECONDS else (), LATE)
    marked = (slow | late if waited >= LONG_WAIT_SECONDS else late | slow) | dict.fromkeys(status.stall.ranks, LATE)
    if (failure := open_failure(status)) and not failure.no_culprit:
        marked[failure.rank] = CAUSE
    return marked


class RankStates:
    def __init__(self, marks: Mapping[int, str]) -> None:
        self.tally: Counter[str] = Counter()
        self.joined: Counter[str] = Counter()
        """By host, the seats that are taken in a forming group."""
        self.in_trouble: dict[object, pb.JobStatus.Worker] = {}
        """Each marked rank, and one worker for each host and state of the others."""
        self._marks = marks
        self._blocks: list[_HostSeats] = []

    def add(self, block: queries.Block) -> None:
        host, first, states, _ = block
        ranks = range(0) if first is None or not self._marks else range(first, first + len(states))
        if not self._marks.keys().isdisjoint(ranks):
            states = [_marked(state, self._marks.get(rank)) for rank, state in zip(ranks, states, strict=True)]
        counts = {state: states.count(state) for state in set(states)}
        self.tally.update(counts)
        if "joined" in counts:
            self.joined[host] += counts["joined"]
        trouble = next((index for index, state in enumerate(_TROUBLE) if state in counts), len(_TROUBLE))
        self._blocks.append(_HostSeats(trouble, host, first, states))
        if trouble == len(_TROUBLE):
            return
        for rank, state in self._blocks[-1].seats():
            if state in _TROUBLE and (key := rank if rank in self._marks else (host, state)) not in self.in_trouble:
                self.in_trouble[key] = pb.JobStatus.Worker(rank=rank, host=host, state=state)

    def by_host(self) -> dict[str, list[Seat]]:
        """In natural order. Where they cannot all be in view, those in trouble come first."""
        blocks: dict[str, list[_HostSeats]] = {}
        room = _MOST_RANKS
        for block in sorted(self._blocks, key=lambda block: block.trouble):
            if room <= 0:
                break
            blocks.setdefault(block.host, []).append(block)
            room -= len(block.states)
        hosts = sorted(blocks, key=natural_key)
        if len(hosts) > _FEW_HOSTS:
            hosts.sort(key=lambda host: blocks[host][0].trouble)
        return {host: _in_order(blocks[host]) for host in hosts}


def _in_order(blocks: list[_HostSeats]) -> list[Seat]:
    return [seat for block in sorted(blocks, key=lambda block: block.first_rank or 0) for seat in block.seats()]


def _marked(state: str, mark: str | None) -> str:
    return mark if mark == CAUSE or (mark and state in ("running", "waiting")) else state
