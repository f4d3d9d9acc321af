"""One formed group, from its assignments to its outcome."""

import hmac
import math
from collections.abc import Callable
from functools import partial

from tracker.core import admission, blame, rounds
from tracker.core.context import NEVER, Context, Timer
from tracker.core.members import CLOSED, FAILED, FINISHED, OPEN, Member
from tracker.core.roster import Roster
from tracker.core.rules import Rules
from tracker.core.store import Store
from tracker_proto.seats import seat_ticket, ticket_rank
from tracker_proto.v1 import journal_pb2 as journal
from tracker_proto.v1 import tracker_pb2 as pb

SUSPECT_PREFIX = "suspect/"
_RECHECK_SECONDS = 0.05


class Generation:
    def __init__(
        self,
        context: Context,
        rules: Rules,
        number: int,
        owners: list[Member],
        on_outcome: Callable[[pb.Failure | None], None],
    ) -> None:
        self._context = context
        self._rules = rules
        self._number = number
        self._on_outcome = on_outcome
        self.owners = sorted(owners, key=lambda owner: owner.rank)
        self.owner_of = [owner for owner in self.owners for _ in owner.ranks]
        self.members = {owner.id: owner for owner in self.owners}
        self.children: dict[int, Member] = {}
        self.roster = Roster(self.owners)
        self.rounds = rounds.Rounds(context, len(self.owner_of), lambda rank: self.owner_of[rank].join.machine)
        self.store = Store(context)
        self.suspects: dict[int, journal.Suspect] = {}
        self.over = False
        self._drops: dict[Member, Timer] = {}
        self._closed_at: dict[int, float] = {}
        self._settling = NEVER
        self._unfinished = len(self.owner_of) - sum(owner.outcomes.count(FINISHED) for owner in owners)

    @property
    def in_doubt(self) -> bool:
        return bool(self.suspects or self._drops)

    def outcome(self, rank: int) -> str:
        owner = self.owner_of[rank]
        return owner.outcomes[rank - owner.rank]

    def speaker(self, rank: int) -> Member:
        return self.children.get(rank) or self.owner_of[rank]

    def start(self) -> None:
        for owner in self.owners:
            owner.outcomes = [OPEN] * owner.join.seats
            self._save(owner)
            self._assign(owner)

    def attach(self, child: Member) -> pb.Refusal | None:
        rank = ticket_rank(child.join.ticket)
        owner = self.owner_of[rank] if rank is not None and rank < len(self.owner_of) else None
        ticket = child.join.ticket.encode()
        if rank is None or owner is None or not hmac.compare_digest(ticket, seat_ticket(owner.id, rank).encode()):
            return admission.finished("TRACKER_SEAT names no seat of the running group")
        if self.outcome(rank) in (FINISHED, FAILED):
            return admission.finished(f"the process of rank {rank} has ended")
        if holder := self.children.get(rank):
            if holder.dropped_at is None:
                return pb.Refusal(reason="duplicate", detail=f"{holder} already speaks for rank {rank}")
            self._detach(holder)
        child.rank = rank
        self.members[child.id] = self.children[rank] = child
        self._set_outcome(rank, OPEN)
        self._save(child)
        self._assign(child)
        return None

    def resume(self, member: Member) -> None:
        if member.dropped_at is not None:
            member.dropped_at = None
            self._drops.pop(member, NEVER).cancel()
            self._save(member)
        self._assign(member)

    def dropped(self, member: Member) -> None:
        if member.dropped_at is None and not member.left:
            member.dropped_at = self._context.now
            self._save(member)
            self.expect_back(member, self._rules.resume_timeout)

    def expect_back(self, member: Member, seconds: float) -> None:
        if not self.over and self._undecided_ranks(member):
            self._drops[member] = self._context.after(seconds, partial(self._vanish, member, seconds))

    def exit(self, member: Member, report: pb.Exit) -> None:
        rank = member.rank + report.seat
        if self.over or self.outcome(rank) in (FINISHED, FAILED):
            return
        if report.cause:
            self._fail(rank, pb.Failure(cause=report.cause, traceback=report.traceback, status=report.status))
        elif not member.is_child:  # Only its exit status can clear a launcher's child.
            self._set_outcome(rank, FINISHED)
            self._unfinished -= 1
            if not self._unfinished:
                self._on_outcome(None)

    def leave(self, member: Member) -> None:
        if member.is_child:
            self._detach(member)
            if not self.over and self.outcome(member.rank) == OPEN:
                self._closed_at[member.rank] = self._context.now
                self._set_outcome(member.rank, CLOSED)
            return
        member.left = True
        self._save(member)
        self.store.forget(member)
        for seat in range(member.join.seats):
            self.exit(member, pb.Exit(seat=seat, cause="its launcher left" if member.is_launcher else ""))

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
        return [rank for rank in member.ranks if self.outcome(rank) in (OPEN, CLOSED)]

    def _set_outcome(self, rank: int, outcome: str) -> None:
        owner = self.owner_of[rank]
        owner.outcomes[rank - owner.rank] = outcome
        self._save(owner)
        if outcome in (CLOSED, FINISHED):
            self.rounds.rank_left(rank)
        elif outcome == OPEN:
            self.rounds.rank_returned(rank)
        if outcome in (FINISHED, FAILED) and rank in self.children:  # Nothing more depends on the child's return.
            self._drops.pop(self.children[rank], NEVER).cancel()

    def _vanish(self, member: Member, seconds: float) -> None:
        del self._drops[member]
        who = "its launcher's" if member.is_launcher else "its"
        cause = f"silence: {who} connection was lost and did not return in {seconds:g} s (killed, frozen or cut off)"
        for rank in self._undecided_ranks(member):
            self._fail(rank, pb.Failure(cause=cause), vanished=True)

    def _fail(self, rank: int, failure: pb.Failure, vanished: bool = False) -> None:
        failure.rank, failure.host = rank, self.owner_of[rank].join.machine
        self.suspect(journal.Suspect(failure=failure, at=self._first_sign(rank, vanished), vanished=vanished))
        self._set_outcome(rank, FAILED)

    def _first_sign(self, rank: int, vanished: bool) -> float:
        """A failure dates from the drop that came before it, or from the leaving that broke a collective."""
        drops = [self.speaker(rank).dropped_at, self.owner_of[rank].dropped_at if vanished else None]
        signs = [self._context.now, *(at - blame.DROP_HEAD_START for at in drops if at is not None)]
        return min(*signs, self._recently_missed_at() if rank == self.rounds.missed else math.inf)

    def _recently_missed_at(self) -> float:
        rank = self.rounds.missed
        if rank is None or self.outcome(rank) != CLOSED:
            return math.inf
        at = self._closed_at.get(rank, -math.inf)
        return at if self._context.now - at < self._rules.resume_timeout else math.inf

    def _settle(self) -> None:
        drops = (member.dropped_at for member in self._drops if member.dropped_at is not None)
        unresolved = min(min(drops, default=math.inf) - blame.DROP_HEAD_START, self._recently_missed_at())
        if unresolved <= blame.first_of(self.suspects.values()).at:
            self._settling = self._context.after(_RECHECK_SECONDS, self._settle)
        else:
            self._on_outcome(blame.verdict(self.suspects.values()))

    def _save(self, member: Member) -> None:
        self._context.save(member.key, member.encode)
