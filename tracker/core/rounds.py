"""Barriers, allgathers and broadcasts.

Every rank takes part in every round, so only one is open at a time, and only the last result can still be wanted by
a rank that missed it. Arrivals are not journalled: whoever has no answer enters again.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from tracker.core.context import NEVER, Context, Timer
from tracker.core.events import RoundOver, RoundOverdue
from tracker.core.members import Member
from tracker_proto import limits
from tracker_proto.v1 import tracker_pb2 as pb
from worker._common.ranks import name_ranks

KEY = "round"
_OVERDUE_SECONDS = 60.0
_RETRY_SECONDS = 1.0


@dataclass(slots=True)
class _Arrival:
    member: Member
    value: bytes
    timer: Timer


class Rounds:
    def __init__(self, context: Context, owner_of: Sequence[Member]) -> None:
        self._context = context
        self._owner_of = owner_of
        self._size = len(owner_of)
        self.last: pb.RoundResult | None = None
        self.arrivals: dict[int, _Arrival] = {}
        self.missed: int | None = None
        """The rank whose leaving has turned somebody back."""
        self._gone: dict[float, dict[int, None]] = {}  # Ranks, by the visit that they left.
        self._earliest_visit = math.inf  # No arrival's is earlier.
        self.what = ""
        self.opened_at = 0.0
        self.finished_at = -math.inf
        self._withdrawn_at = -math.inf
        self._bytes = 0
        self._overdue = NEVER
        self._first_timeout: pb.Problem | None = None

    @property
    def next(self) -> int:
        return self.last.round + 1 if self.last else 0

    def enter(self, member: Member, enter: pb.Enter) -> None:
        what = _describe(enter)
        self._withdraw(member.rank)
        if self.last and enter.round == self.last.round and (what == self.last.what or self.last.HasField("problem")):
            self._context.send([member], pb.Down(round=self.last))
        elif enter.round != self.next:
            detail = f"rank {member.rank} is out of step: {what} is its collective {enter.round}, not {self.next}"
            problem = pb.Problem(kind=pb.Problem.MISMATCH, detail=detail)
            result = pb.RoundResult(round=enter.round, over=enter.round < self.next, problem=problem)
            self._context.send([member], pb.Down(round=result))
        elif self._gone and (latest := max(self._gone)) >= self._visit(member.rank):
            self._turn_back([member], self._peer_left(what, next(iter(self._gone[latest]))))
        else:
            self._arrive(member, enter, what)

    def rank_left(self, rank: int, for_good: bool) -> None:
        """A launcher's child may have several `with bootstrap():` blocks in a row, which we call visits.

        Its leaving breaks the collectives of the visit that it left, and no later one's: ranks that are in their next
        visit already are only ahead, and wait for it.
        """
        self.rank_returned(rank)
        visit = math.inf if for_good else self._visit(rank) - 1
        self._gone.setdefault(visit, {})[rank] = None
        self._withdraw(rank)
        if self.arrivals and self._earliest_visit <= visit:
            self._earliest_visit = visit + 1
            members = [arrival.member for other, arrival in self.arrivals.items() if self._visit(other) <= visit]
            self._turn_back(members, self._peer_left(self.what, rank))
            for member in members:
                self._withdraw(member.rank)

    def rank_returned(self, rank: int) -> None:
        for visit in [visit for visit, ranks in self._gone.items() if rank in ranks]:
            del self._gone[visit][rank]
            if not self._gone[visit]:
                del self._gone[visit]

    def withdraw(self, member: Member) -> None:
        if (arrival := self.arrivals.get(member.rank)) and arrival.member is member:
            self._withdraw(member.rank)

    def clear(self) -> None:
        for rank in list(self.arrivals):
            self._withdraw(rank)
        self._withdrawn_at = -math.inf
        self._overdue.cancel()

    def describe(self) -> pb.OpenRound | None:
        if not self.arrivals:
            return None
        absent = [rank for rank in range(self._size) if rank not in self.arrivals]
        return pb.OpenRound(
            what=self.what,
            arrived=len(self.arrivals),
            missing=absent[: limits.LISTED_ABSENT],
            missing_count=len(absent),
            waited=self._context.awake - self.opened_at,
        )

    def _arrive(self, member: Member, enter: pb.Enter, what: str) -> None:
        if not self.arrivals:
            self._open(what)
        gives = enter.kind == pb.Enter.ALLGATHER or (enter.kind == pb.Enter.BROADCAST and enter.root == member.rank)
        value = enter.value if gives else b""
        timer = self._context.timeout(enter.timeout, partial(self._time_out, member, enter.timeout))
        self.arrivals[member.rank] = _Arrival(member, value, timer)
        self._earliest_visit = min(self._earliest_visit, self._visit(member.rank))
        self._bytes += limits.payload_size(value)
        self._first_timeout = None
        if what != self.what:
            first = next(iter(self.arrivals))
            detail = f"rank {member.rank} called {what} where rank {first} called {self.what}"
            self._finish(problem=pb.Problem(kind=pb.Problem.MISMATCH, detail=detail))
        elif self._bytes > limits.GATHERED_BYTES:
            detail = f"the values of {what} total over {limits.GATHERED_BYTES // limits.MIB} MiB; gather less"
            self._finish(problem=pb.Problem(kind=pb.Problem.INVALID, detail=detail))
        elif len(self.arrivals) == self._size:
            seconds = self._context.awake - self.opened_at
            self._context.emit(RoundOver(what, seconds, member.rank, self._host_of(member.rank)))
            self._finish(values=self._values(enter))

    def _open(self, what: str) -> None:
        """Ranks that time out and try again at once have been waiting all along."""
        self._earliest_visit = math.inf
        if what != self.what or self._context.awake - self._withdrawn_at > _RETRY_SECONDS:
            self.what, self.opened_at = what, self._context.awake
            self._overdue.cancel()
            self._overdue = self._context.after(_OVERDUE_SECONDS, partial(self._report_overdue, _OVERDUE_SECONDS))

    def _values(self, enter: pb.Enter) -> list[bytes]:
        if enter.kind == pb.Enter.ALLGATHER:
            return [self.arrivals[rank].value for rank in range(self._size)]
        return [self.arrivals[enter.root].value] if enter.kind == pb.Enter.BROADCAST else []

    def _finish(self, values: list[bytes] | None = None, problem: pb.Problem | None = None) -> None:
        self.last = pb.RoundResult(round=self.next, over=True, values=values, problem=problem, what=self.what)
        self.finished_at = self._context.awake
        self._context.save(KEY, self.last.SerializeToString)
        self._context.send((arrival.member for arrival in self.arrivals.values()), pb.Down(round=self.last))
        self.clear()

    def _withdraw(self, rank: int) -> None:
        if arrival := self.arrivals.pop(rank, None):
            arrival.timer.cancel()
            self._bytes -= limits.payload_size(arrival.value)
            self._withdrawn_at = self._context.awake

    def _turn_back(self, members: list[Member], problem: pb.Problem) -> None:
        self._context.send(members, pb.Down(round=pb.RoundResult(round=self.next, problem=problem)))

    def _host_of(self, rank: int) -> str:
        return self._owner_of[rank].join.machine

    def _visit(self, rank: int) -> int:
        owner = self._owner_of[rank]
        return owner.departures.get(rank - owner.rank, 0)

    def _peer_left(self, what: str, rank: int) -> pb.Problem:
        self.missed = rank
        detail = f"{what} cannot complete: rank {rank} on {self._host_of(rank)} has left"
        return pb.Problem(kind=pb.Problem.PEER_LEFT, detail=detail, ranks=[rank])

    def _time_out(self, member: Member, seconds: float) -> None:
        # Ranks that time out one after another must not be told that the earlier ones are absent.
        if self._first_timeout is None and (state := self.describe()):
            last, host = next(reversed(self.arrivals)), self._host_of(state.missing[0])
            where = f"on {host}" if state.missing_count == 1 else f"the first on {host}"
            detail = (
                f"{state.what} timed out after {seconds:.3g} s with {state.arrived} of {self._size} there. "
                f"Absent: {name_ranks(state.missing, state.missing_count)}, {where}. "
                f"Last to arrive: rank {last} on {self._host_of(last)}."
            )
            self._first_timeout = pb.Problem(kind=pb.Problem.TIMEOUT, detail=detail, ranks=state.missing)
        assert self._first_timeout is not None
        self._withdraw(member.rank)
        self._turn_back([member], self._first_timeout)

    def _report_overdue(self, gap: float) -> None:
        if state := self.describe():
            self._context.emit(RoundOverdue(state))
            self._overdue = self._context.after(2 * gap, partial(self._report_overdue, 2 * gap))


def _describe(enter: pb.Enter) -> str:
    if enter.kind == pb.Enter.BROADCAST:
        return f"broadcast from rank {enter.root}"
    kind = "allgather" if enter.kind == pb.Enter.ALLGATHER else "barrier"
    return f"{kind} {enter.name!r}" if enter.name else kind
