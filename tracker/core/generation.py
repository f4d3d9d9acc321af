"""One formed group, from its assignments to its outcome."""

import hmac
import math
from collections.abc import Mapping, Sequence
from functools import partial

from tracker.core import admission, blame, rounds
from tracker.core.context import NEVER, Context, Timer
from tracker.core.last_lines import LastLines
from tracker.core.members import SEAT_TRANSITIONS, Member, Seat
from tracker.core.roster import Roster
from tracker.core.rules import Rules
from tracker.core.store import Store
from tracker_proto import reasons
from tracker_proto.seats import seat_ticket, ticket_rank
from tracker_proto.v1 import journal_pb2 as journal
from tracker_proto.v1 import tracker_pb2 as pb

SUSPECT_PREFIX = "suspect/"
_RECHECK_SECONDS = 0.05
_UNDECIDED = (Seat.OPEN, Seat.CLOSED)


class Generation:
    def __init__(self, context: Context, rules: Rules, number: int, owners: list[Member]) -> None:
        self._context = context
        self._rules = rules
        self._number = number
        self.owners = sorted(owners, key=lambda owner: owner.rank)
        self.owner_of = [owner for owner in self.owners for _ in owner.ranks]
        self.members = {owner.id: owner for owner in self.owners}
        self.children: dict[int, Member] = {}
        self.roster = Roster(self.owners)
        self.rounds = rounds.Rounds(context, self.owner_of)
        self.store = Store(context)
        self.suspects: dict[int, journal.Suspect] = {}
        self.verdict: pb.Failure | None = None
        self.unfinished = len(self.owner_of) - sum(owner.seats.count(Seat.FINISHED) for owner in owners)
        self.over = False
        self._last_lines = LastLines()
        self._drops: dict[Member, Timer] = {}
        self._closed_at: dict[int, float] = {}
        self._settling = NEVER

    @property
    def in_doubt(self) -> bool:
        return bool(self.suspects or self._drops)

    def seat(self, rank: int) -> Seat:
        owner = self.owner_of[rank]
        return owner.seats[rank - owner.rank]

    def speaker(self, rank: int) -> Member:
        return self.children.get(rank) or self.owner_of[rank]

    def start(self) -> None:
        for owner in self.owners:
            owner.seats = [Seat.OPEN] * owner.join.seats
            self._save(owner)
            self._assign(owner)

    def attach(self, child: Member) -> pb.Refusal | None:
        rank = ticket_rank(child.join.ticket)
        owner = self.owner_of[rank] if rank is not None and rank < len(self.owner_of) else None
        ticket = child.join.ticket.encode()
        if rank is None or owner is None or not hmac.compare_digest(ticket, seat_ticket(owner.id, rank).encode()):
            return admission.finished("TRACKER_SEAT names no seat of the running group")
        if self.seat(rank) not in _UNDECIDED:
            return admission.finished(f"the process of rank {rank} has ended")
        if holder := self.children.get(rank):
            if holder.dropped_at is None:
                return pb.Refusal(reason=reasons.DUPLICATE, detail=f"{holder} already speaks for rank {rank}")
            self._detach(holder)
        child.rank = rank
        self.members[child.id] = self.children[rank] = child
        if self.seat(rank) is Seat.CLOSED:
            self._become(rank, Seat.OPEN)
        self._save(child)
        self._assign(child)
        return None

    def resume(self, member: Member) -> None:
        if member.dropped_at is not None:
            member.dropped_at, member.is_unheard = None, False
            self._drops.pop(member, NEVER).cancel()
            self._save(member)
        # It enters again if it still waits. The old arrival's timeout could otherwise pass for the new one's.
        self.rounds.withdraw(member)
        self._assign(member)

    def dropped(self, member: Member) -> None:
        if member.dropped_at is not None or member.left:
            return
        pause, rules = self._context.recent_pause, self._rules
        member.dropped_at = pause.start if pause else self._context.now
        # A shorter pause makes no member give up on us, so it cannot explain the drop.
        member.is_unheard = bool(
            pause and pause.end - pause.start >= min(rules.resume_timeout, rules.heartbeat_timeout / 2)
        )
        self._save(member)
        self.expect_back(member, after_our_absence=member.is_unheard)

    def expect_back(self, member: Member, after_our_absence: bool) -> None:
        # The members of a tracker that froze need a whole heartbeat timeout to notice.
        seconds = self._rules.resume_timeout + (self._rules.heartbeat_timeout if after_our_absence else 0)
        if not self.over and self._undecided_ranks(member):
            self._drops[member] = self._context.after(seconds, partial(self._vanish, member, seconds))

    def logged(self, member: Member, lines: Mapping[int, Sequence[pb.Line]]) -> None:
        for rank, some in lines.items():
            self._last_lines.add_relayed(rank, member.id, some)

    def exit(self, member: Member, report: pb.Exit) -> None:
        rank = member.rank + report.seat
        if self.over or self.seat(rank) is Seat.FINISHED:
            return
        if report.cause:
            self._last_lines.add_reported(rank, member.id, report.last_lines)
            failure = pb.Failure(cause=report.cause, traceback=report.traceback, status=report.status)
            self._fail(rank, failure, blame.date_of(report, self._context))
        elif self.seat(rank) in _UNDECIDED and not member.is_child:  # Only its exit status can clear a child.
            self._become(rank, Seat.FINISHED)
            self.unfinished -= 1

    def leave(self, member: Member) -> None:
        if member.is_child:
            self._detach(member)
            if not self.over and self.seat(member.rank) is Seat.OPEN:
                owner, self._closed_at[member.rank] = self.owner_of[member.rank], self._context.now
                owner.departures[member.rank - owner.rank] = owner.departures.get(member.rank - owner.rank, 0) + 1
                self._become(member.rank, Seat.CLOSED)
            return
        member.left = True
        self._save(member)
        self.store.forget(member)
        for rank in self._undecided_ranks(member):
            self.exit(member, pb.Exit(seat=rank - member.rank, cause="its launcher left" if member.is_launcher else ""))

    def end(self) -> None:
        """Stops every wait. The members stay, so that one who reconnects can hear the outcome."""
        self.over = True
        self._settling.cancel()
        self.rounds.clear()
        for timer in self._drops.values():
            timer.cancel()
        self._drops.clear()
        for member in self.members.values():
            self.store.forget(member)

    def discard(self) -> None:
        self.store.discard()
        keys = [member.key for member in self.members.values()] + [f"{SUSPECT_PREFIX}{rank}" for rank in self.suspects]
        for key in [*keys, rounds.KEY]:
            self._context.erase(key)

    def suspect(self, suspect: journal.Suspect) -> None:
        if not self.suspects and not self.over:
            self._settling = self._context.after(blame.SETTLE_SECONDS, self._settle)
        self.suspects[suspect.failure.rank] = suspect
        self._context.save(f"{SUSPECT_PREFIX}{suspect.failure.rank}", suspect.SerializeToString)

    def _assign(self, member: Member) -> None:
        assignment = self.roster.assignment(self.owner_of[member.rank], member.rank)
        assignment.generation, assignment.max_restarts = self._number, self._rules.max_restarts
        assignment.round = self.rounds.next
        self._context.send([member], pb.Down(assignment=assignment))

    def _detach(self, child: Member) -> None:
        del self.members[child.id], self.children[child.rank]
        self._drops.pop(child, NEVER).cancel()
        self.store.forget(child)
        self._context.erase(child.key)

    def _undecided_ranks(self, member: Member) -> list[int]:
        return [rank for rank in member.ranks if self.seat(rank) in _UNDECIDED]

    def _become(self, rank: int, seat: Seat) -> None:
        assert seat in SEAT_TRANSITIONS[self.seat(rank)], f"rank {rank} went from {self.seat(rank)} to {seat}"
        owner = self.owner_of[rank]
        owner.seats[rank - owner.rank] = seat
        self._save(owner)
        if seat in (Seat.CLOSED, Seat.FINISHED):
            self.rounds.rank_left(rank, for_good=seat is Seat.FINISHED)
        elif seat is Seat.OPEN:
            self.rounds.rank_returned(rank)
        if seat not in _UNDECIDED and rank in self.children:  # Nothing more depends on the child's return.
            self._drops.pop(self.children[rank], NEVER).cancel()

    def _vanish(self, member: Member, seconds: float) -> None:
        del self._drops[member]
        if member.is_unheard and member.is_child:
            return  # Dialling again takes the GIL, so it may be only busy. If it is dead, its launcher says so.
        who = "its launcher's" if member.is_launcher else "its"
        cause = f"silence: {who} connection was lost and did not return in {seconds:g} s (killed, frozen or cut off)"
        if member.is_unheard:
            cause = "not heard from since the tracker was away"
        for rank in self._undecided_ranks(member):
            self._fail(rank, pb.Failure(cause=cause, no_culprit=member.is_unheard), self._context.now, vanished=True)

    def _fail(self, rank: int, failure: pb.Failure, at: float, vanished: bool = False) -> None:
        """A seat's first report gives the cause. A later one can only show that it is older than we knew."""
        if suspect := self.suspects.get(rank):
            suspect.at = min(suspect.at, at)
        else:
            failure.rank, failure.host = rank, self.owner_of[rank].join.machine
            suspect = journal.Suspect(
                failure=failure, at=min(at, self._earlier_sign(rank, vanished)), vanished=vanished
            )
            self._become(rank, Seat.FAILED)
        suspect.failure.last_lines[:] = self._last_lines.of(rank) or suspect.failure.last_lines[:]
        self.suspect(suspect)

    def _earlier_sign(self, rank: int, vanished: bool) -> float:
        """The drop that came before a failure, or the leaving that broke a collective: peers saw those at once."""
        speaker = self.speaker(rank)
        # That a child has yet to return to a tracker that was away says nothing. Its launcher's report has the date.
        dropped = [speaker, self.owner_of[rank]] if vanished else [] if speaker.is_unheard else [speaker]
        signs = [member.dropped_at - blame.DROP_HEAD_START for member in dropped if member.dropped_at is not None]
        return min([*signs, self._recently_missed_at() if rank == self.rounds.missed else math.inf])

    def _recently_missed_at(self) -> float:
        rank = self.rounds.missed
        if rank is None or self.seat(rank) is not Seat.CLOSED:
            return math.inf
        at = self._closed_at.get(rank, -math.inf)
        return at if self._context.now - at < self._rules.resume_timeout else math.inf

    def _settle(self) -> None:
        """No verdict while an earlier failure may yet come to light. Each such wait has a timer, so this one ends."""
        drops = (
            # Whoever could not reach us may hold a report of any age.
            -math.inf if member.is_unheard else member.dropped_at - blame.DROP_HEAD_START
            for member in self._drops
            if member.dropped_at is not None
        )
        if min(min(drops, default=math.inf), self._recently_missed_at()) <= blame.first_of(self.suspects.values()).at:
            self._settling = self._context.after(_RECHECK_SECONDS, self._settle)
            return
        self.verdict = failure = blame.verdict(self.suspects.values())
        failure.last_lines[:] = [] if failure.no_culprit else self._last_lines.of(failure.rank) or failure.last_lines[:]

    def _save(self, member: Member) -> None:
        self._context.save(member.key, member.encode)
