"""Barriers, allgathers and broadcasts.

Every rank takes part in every round, so only one is open at a time, and only the last result can still be wanted by
a rank that missed it. Arrivals are not journalled: whoever has no answer enters again.
"""

import itertools
import math
from collections.abc import Sequence
from functools import partial

from tracker.core.group.arrivals import Arrivals
from tracker.core.group.seats import Seats
from tracker.core.model.context import Alarm, Context
from tracker.core.model.member import Member
from tracker.core.model.notices import RoundOver, RoundOverdue
from tracker_proto import limits
from tracker_proto.errors import ProtocolError
from tracker_proto.seats import pack_seats, seats_in, unpack_seats
from tracker_proto.v1 import tracker_pb2 as pb
from worker._common.ranks import name_ranks

KEY = "round"
_OVERDUE_SECONDS = 60.0
_RETRY_SECONDS = 1.0
_FEW_MEMBERS, _RECOUNT_SECONDS = 256, 0.5


class Rounds:
    """A speaker is a worker, a child with a connection of its own, or a launcher. `seats` are bits of their owner's."""

    def __init__(self, context: Context, seats: Seats) -> None:
        self._context = context
        self._seats = seats
        self._owner_of = seats.owner_of
        self._size = len(seats)
        self.last: pb.RoundResult | None = None
        self.arrivals = Arrivals(seats.owner_of, seats.owners)
        self.missed: int | None = None
        """The rank whose leaving has turned somebody back."""
        self._gone: dict[float, dict[int, None]] = {}  # Ranks, by the visit that they left.
        self._earliest_visit = math.inf  # No arrival's is earlier.
        self.what = ""
        self.opened_at = 0.0
        self.finished_at = -math.inf
        self._withdrawn_at = -math.inf
        self._overdue = Alarm(context)
        self._first_timeout: pb.Problem | None = None
        self._counted_at = -math.inf
        self._has_arrivals_since = False

    @property
    def next(self) -> int:
        return self.last.round + 1 if self.last else 0

    def enter(self, member: Member, enter: pb.Enter) -> None:
        values = [] if enter.kind == pb.Enter.BARRIER else [enter.value]
        self._enter(member, 1 << member.rank - self._owner_of[member.rank].rank, enter, values)

    def hear_arrivals(self, launcher: Member, arrivals: pb.Arrivals) -> None:
        enter, seats = arrivals.enter, unpack_seats(arrivals.seats)
        values = 0 if enter.kind == pb.Enter.BARRIER or arrivals.timed_out else seats.bit_count()
        if not 0 < seats.bit_length() <= len(launcher.seats) or len(arrivals.values) != values:
            raise ProtocolError("the arrivals do not fit this launcher's seats")
        if arrivals.timed_out:
            self._time_out(launcher, seats, enter.round, enter.timeout)
        else:
            self._enter(launcher, seats, enter, arrivals.values)

    def _enter(self, speaker: Member, seats: int, enter: pb.Enter, values: Sequence[bytes]) -> None:
        if enter.root >= self._size:
            raise ProtocolError(f"root {enter.root} is not a rank")
        what, owner = _describe(enter), self._owner_of[speaker.rank]
        if again := seats & self.arrivals.of(owner):
            for seat in seats_in(again):
                self._withdraw_rank(owner.rank + seat)
        if self.last and enter.round == self.last.round and (what == self.last.what or self.last.HasField("problem")):
            self._answer(speaker, seats, self.last)
        elif enter.round != self.next:
            rank = owner.rank + seats_in(seats)[0]
            detail = f"rank {rank} is out of step: {what} is its collective {enter.round}, not {self.next}"
            problem = pb.Problem(kind=pb.Problem.MISMATCH, detail=detail)
            self._answer(
                speaker, seats, pb.RoundResult(round=enter.round, over=enter.round < self.next, problem=problem)
            )
        elif self._gone and (broken := self._within_visit(owner, seats, latest := max(self._gone))):
            self._turn_back(speaker, broken, self._peer_left(what, next(iter(self._gone[latest]))))
            if ahead := seats & ~broken:
                kept = [value for seat, value in zip(seats_in(seats), values, strict=False) if ahead >> seat & 1]
                self._arrive(speaker, ahead, enter, kept, what)
        else:
            self._arrive(speaker, seats, enter, values, what)

    def _time_out(self, speaker: Member, seats: int, round_: int, seconds: float) -> None:
        """Seats that are no longer there have their answer on its way."""
        if round_ != self.next or not (seats := seats & self.arrivals.spoken_by(speaker)):
            return
        problem = self._timeout_problem(seconds)
        self._withdraw(speaker, seats)
        self._turn_back(speaker, seats, problem)

    def rank_left(self, rank: int, for_good: bool) -> None:
        """A launcher's child may have several `with bootstrap():` blocks in a row, which we call visits.

        Its leaving breaks the collectives of the visit that it left, and no later one's: ranks that are in their next
        visit already are only ahead, and wait for it.
        """
        self.rank_returned(rank)
        owner = self._owner_of[rank]
        visit = math.inf if for_good else owner.departures.get(rank - owner.rank, 0) - 1
        self._gone.setdefault(visit, {})[rank] = None
        self._withdraw_rank(rank)
        if self.arrivals and self._earliest_visit <= visit:
            self._earliest_visit, problem = visit + 1, self._peer_left(self.what, rank)
            for speaker in self.arrivals.speakers:
                if broken := self._within_visit(self._owner_of[speaker.rank], self.arrivals.spoken_by(speaker), visit):
                    self._turn_back(speaker, broken, problem)
                    self._withdraw(speaker, broken)

    def rank_returned(self, rank: int) -> None:
        for visit in [visit for visit, ranks in self._gone.items() if rank in ranks]:
            del self._gone[visit][rank]
            if not self._gone[visit]:
                del self._gone[visit]

    def withdraw(self, speaker: Member) -> None:
        self._withdraw(speaker, self.arrivals.spoken_by(speaker))

    def clear(self) -> None:
        self.arrivals.clear()
        self._withdrawn_at, self._first_timeout = -math.inf, None
        self._overdue.cancel()

    def describe(self) -> pb.OpenRound | None:
        if not self.arrivals:
            return None
        return pb.OpenRound(
            what=self.what,
            arrived=len(self.arrivals),
            missing=itertools.islice(self.arrivals.absent(), limits.LISTED_ABSENT),
            missing_count=self._size - len(self.arrivals),
            waited=self._context.awake - self.opened_at,
        )

    def _arrive(self, speaker: Member, seats: int, enter: pb.Enter, values: Sequence[bytes], what: str) -> None:
        arrivals, owner = self.arrivals, self._owner_of[speaker.rank]
        if not arrivals:
            self._open(what)
        timeout = 0 if speaker.is_launcher else enter.timeout
        timer = self._context.timeout(timeout, partial(self._time_out, speaker, seats, enter.round, timeout))
        if enter.kind == pb.Enter.BROADCAST:
            values = [
                value if owner.rank + seat == enter.root else b""
                for seat, value in zip(seats_in(seats), values, strict=True)
            ]
        first = next(iter(arrivals)) if what != self.what else -1
        arrivals.add(speaker, seats, values, timer)
        visits = (owner.departures.get(seat, 0) for seat in seats_in(seats)) if owner.departures else [0]
        self._earliest_visit, self._has_arrivals_since = min(self._earliest_visit, *visits), True
        if what != self.what:
            detail = f"rank {owner.rank + seats_in(seats)[0]} called {what} where rank {first} called {self.what}"
            self._finish(problem=pb.Problem(kind=pb.Problem.MISMATCH, detail=detail))
        elif arrivals.value_bytes > limits.GATHERED_BYTES:
            detail = f"the values of {what} total over {limits.GATHERED_BYTES // limits.MIB} MiB; gather less"
            self._finish(problem=pb.Problem(kind=pb.Problem.INVALID, detail=detail))
        elif arrivals.count == self._size:
            last = owner.rank + seats.bit_length() - 1
            self._context.emit(RoundOver(what, self._context.awake - self.opened_at, last, owner.join.machine))
            self._finish(values=self._values(enter))

    def _open(self, what: str) -> None:
        """Ranks that time out and try again at once have been waiting all along."""
        self._earliest_visit = math.inf
        if what != self.what or self._context.awake - self._withdrawn_at > _RETRY_SECONDS:
            self.what, self.opened_at, self._first_timeout = what, self._context.awake, None
            self._overdue.set(_OVERDUE_SECONDS, partial(self._report_overdue, _OVERDUE_SECONDS))

    def _values(self, enter: pb.Enter) -> list[bytes]:
        if enter.kind == pb.Enter.ALLGATHER:
            return [self.arrivals.values[rank] for rank in range(self._size)]
        return [self.arrivals.values[enter.root]] if enter.kind == pb.Enter.BROADCAST else []

    def _finish(self, values: list[bytes] | None = None, problem: pb.Problem | None = None) -> None:
        self.last = pb.RoundResult(round=self.next, over=True, values=values, problem=problem, what=self.what)
        self.finished_at = self._context.awake
        self._context.save(KEY, self.last.SerializeToString)
        self._context.send(self.arrivals.speakers, pb.Down(round=self.last))
        self.clear()

    def _withdraw(self, speaker: Member, seats: int) -> None:
        if self.arrivals.remove(speaker, seats):
            self._withdrawn_at = self._context.awake

    def _withdraw_rank(self, rank: int) -> None:
        owner = self._owner_of[rank]
        for speaker in {owner, self._seats.speaker(rank)}:
            self._withdraw(speaker, 1 << rank - owner.rank)

    def _answer(self, speaker: Member, seats: int, result: pb.RoundResult) -> None:
        message = pb.Down(round=result)
        if speaker.is_launcher:
            message.round.seats = pack_seats(seats)
        self._context.send([speaker], message)

    def _turn_back(self, speaker: Member, seats: int, problem: pb.Problem) -> None:
        self._answer(speaker, seats, pb.RoundResult(round=self.next, problem=problem))

    def _within_visit(self, owner: Member, seats: int, visit: float) -> int:
        if not owner.departures:
            return seats if visit >= 0 else 0
        return sum(1 << seat for seat in seats_in(seats) if owner.departures.get(seat, 0) <= visit)

    def _peer_left(self, what: str, rank: int) -> pb.Problem:
        self.missed = rank
        detail = f"{what} cannot complete: rank {rank} on {self._seats.host(rank)} has left"
        return pb.Problem(kind=pb.Problem.PEER_LEFT, detail=detail, ranks=[rank])

    def _timeout_problem(self, seconds: float) -> pb.Problem:
        """Ranks that time out one after another must not be told that the earlier ones are absent.

        So the absent are counted again only after an arrival, and in a crowd that retries, only now and then.
        """
        is_cheap = len(self._seats.owners) <= _FEW_MEMBERS or self._context.awake - self._counted_at > _RECOUNT_SECONDS
        if (self._first_timeout is None or (self._has_arrivals_since and is_cheap)) and (state := self.describe()):
            last, host = self.arrivals.last, self._seats.host(state.missing[0])
            where = f"on {host}" if state.missing_count == 1 else f"the first on {host}"
            detail = (
                f"{state.what} timed out after {seconds:.3g} s with {state.arrived} of {self._size} there. "
                f"Absent: {name_ranks(state.missing, state.missing_count)}, {where}. "
                f"Last to arrive: rank {last} on {self._seats.host(last)}."
            )
            self._first_timeout = pb.Problem(kind=pb.Problem.TIMEOUT, detail=detail, ranks=state.missing)
            self._counted_at, self._has_arrivals_since = self._context.awake, False
        assert self._first_timeout is not None
        return self._first_timeout

    def _report_overdue(self, gap: float, has_waited: bool = False) -> None:
        """Ranks that have just timed out get a moment to return, so that they are not named as absent."""
        if not has_waited and self._context.awake - self._withdrawn_at < _RETRY_SECONDS:
            self._overdue.set(_RETRY_SECONDS / 2, partial(self._report_overdue, gap, True))
            return
        if state := self.describe():
            self._context.emit(RoundOverdue(state))
        self._overdue.set(2 * gap, partial(self._report_overdue, 2 * gap))


def _describe(enter: pb.Enter) -> str:
    if enter.kind == pb.Enter.BROADCAST:
        return f"broadcast from rank {enter.root}"
    kind = "allgather" if enter.kind == pb.Enter.ALLGATHER else "barrier"
    return f"{kind} {enter.name!r}" if enter.name else kind
