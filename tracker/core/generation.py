"""One formed group, from its assignments to its outcome."""

import hmac
from collections.abc import Mapping, Sequence

from tracker.core.blame import ordering
from tracker.core.blame.inquiry import Inquiry
from tracker.core.blame.readings import Readings
from tracker.core.blame.suspects import Suspects
from tracker.core.diagnosis import stacks
from tracker.core.diagnosis.observations import Look, Observations
from tracker.core.diagnosis.watch import Watch
from tracker.core.forming import admission
from tracker.core.group import collectives
from tracker.core.group.roster import Roster
from tracker.core.group.seats import Seats
from tracker.core.group.store import Store
from tracker.core.healing.wind_down import WindDown
from tracker.core.model.context import Context
from tracker.core.model.events import StacksWanted
from tracker.core.model.member import Member, Seat
from tracker.core.model.notices import StacksTaken
from tracker.core.model.rules import Rules
from tracker.core.progress.pacing import Pacing
from tracker.core.progress.steps import JobSteps
from tracker.core.progress.warnings import Warnings
from tracker.core.training.review import Review
from tracker_proto import reasons
from tracker_proto.errors import ProtocolError
from tracker_proto.seats import seat_ticket, ticket_rank
from tracker_proto.v1 import tracker_pb2 as pb


class Generation:
    def __init__(
        self,
        context: Context,
        rules: Rules,
        owners: list[Member],
        *,
        number: int,
        restarts: int,
        slow_by_design: set[int],
        reached: pb.Steps,
        warnings: Warnings,
    ) -> None:
        self._context = context
        self._rules = rules
        self._number = number
        self._restarts = restarts
        self.seats = seats = Seats(context, owners)
        self.members = {owner.id: owner for owner in seats.owners}
        for owner in owners:
            owner.generation = number
        self.roster = Roster(seats.owners)
        self.rounds = collectives.Rounds(context, seats)
        self.store = Store(context)
        self.steps = JobSteps(context, rules.slow_window)
        self.pacing = Pacing(context, rules.slow_window, seats, self.steps, slow_by_design)
        self.review = Review(context, rules.slow_window, seats, self.steps, reached, warnings, number)
        self.seen = Observations(context, seats, self.rounds, self.store, self.steps)
        self.watch = Watch(context, rules, seats, self.seen)
        self.readings = Readings(context, rules.own_machine)
        self.suspects = Suspects(context, rules, seats, self.rounds)
        self.inquiry = Inquiry(context, rules, seats, self.suspects, self.seen)
        working = [owner for owner in owners if owner.rank not in seats.sidecars]
        self.unfinished = sum(owner.join.seats - owner.seats.count(Seat.FINISHED) for owner in working)
        """The ranks that the job's end waits for."""
        self.over = False
        self.wind_down: WindDown | None = None
        self.unchecked: list[Member] = []
        """After a resume, those that have yet to show whether the journal holds all that they were told."""
        self._held_calls: dict[tuple[Member, int], pb.StoreCall] = {}

    @property
    def in_doubt(self) -> bool:
        return bool(self.suspects.by_rank or self.suspects.drops)

    @property
    def present(self) -> list[Member]:
        return [member for member in self.members.values() if not member.left]

    def verdict(self) -> pb.Failure | None:
        """The generation's first failure, once it is known. This is asked after every event and timer."""
        if self.wind_down:
            return None
        if not self.inquiry.is_open and (self.suspects.by_rank or self.watch.hung):
            if self.suspects.by_rank:
                self.inquiry.open(is_urgent=self._restarts < self._rules.max_restarts)
            elif self.watch.hung:
                self.inquiry.conclude_hang(*self.watch.hung)
            self._stop_watching()
        self.inquiry.hurry()
        return self.inquiry.verdict

    def start(self) -> None:
        for owner in self.seats.owners:
            owner.seats = [Seat.OPEN] * owner.join.seats
            self._save(owner)
            self._assign(owner)

    def begin_wind_down(self, outcome: pb.Down) -> WindDown:
        self._stop_watching()
        self.wind_down = WindDown(self._context, self.seats, outcome)
        return self.wind_down

    def depart(self, launcher: Member) -> None:
        launcher.departs = True
        self._save(launcher)

    def attach(self, child: Member) -> pb.Refusal | None:
        rank = ticket_rank(child.join.ticket)
        owner = self.seats.owner_of[rank] if rank is not None and rank < len(self.seats) else None
        ticket = child.join.ticket.encode()
        if rank is None or owner is None or not hmac.compare_digest(ticket, seat_ticket(owner.id, rank).encode()):
            return admission.finished("TRACKER_SEAT names no seat of the running group")
        if self.seats.is_decided(rank):
            return admission.finished(f"the process of rank {rank} has ended")
        if holder := self.seats.children.get(rank):
            if holder.dropped_at is None:
                return pb.Refusal(reason=reasons.DUPLICATE, detail=f"{holder} already speaks for rank {rank}")
            self._detach(holder)
        child.rank, child.generation, child.role = rank, self._number, owner.role
        self.members[child.id] = self.seats.children[rank] = child
        self._reopen(rank)
        self._save(child)
        self._assign(child)
        return None

    def hear(self, member: Member, kind: str | None, message: pb.Up) -> None:
        """A collective or a store call, or for a launcher's child its coming and going."""
        if kind == "arrivals":
            self.rounds.hear_arrivals(member, message.arrivals)
        elif kind == "enter":
            self.rounds.enter(member, message.enter)
        elif kind == "call":
            self._call_store(member, message.call)
        else:
            self._hear_visit(member, message.visit)

    def hear_seen(self, member: Member, seen: pb.Seen) -> None:
        stepping = member.rank_of(seen.steps.seat)
        paces = [(member.rank_of(pace.seat), pace) for pace in seen.paces]
        trainings = [(member.rank_of(training.seat), training) for training in seen.trainings]
        if seen.HasField("vitals") and member.is_launcher and not self.over:
            self.readings.hear(member, seen.vitals)
        self.seen.hear(member, seen)
        if seen.HasField("steps") and not self.over and member.rank not in self.seats.sidecars:
            self.steps.hear(stepping, seen.steps)
        for rank, pace in paces:
            self.pacing.hear(rank, pace)
        for rank, training in trainings:
            self.review.hear(rank, training)

    def _hear_visit(self, launcher: Member, visit: pb.Visit) -> None:
        """A visit is repeated on every stream, and may skip visits that the last stream lost."""
        rank = launcher.rank_of(visit.seat)
        if visit.departures > launcher.departures.get(visit.seat, 0):
            self._reopen(rank)
            self._close(rank, visit.departures)
        if visit.is_present:
            self._reopen(rank)

    def resume(self, member: Member) -> None:
        if member.dropped_at is not None:
            member.dropped_at, member.is_unheard = None, False
            self.suspects.forget_drop(member)
            self._save(member)
        # It enters again if it still waits. The old arrival's timeout could otherwise pass for the new one's.
        self.rounds.withdraw(member)
        self._assign(member)
        self.seen.ask_again(member)
        if self.wind_down and not self.over:
            self.wind_down.remind(member)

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
        if not self.over:
            self.suspects.expect_back(member, after_our_absence=member.is_unheard)

    def _call_store(self, member: Member, call: pb.StoreCall) -> None:
        """A journal that has lost changes would give wrong answers until the member that knows better is back."""
        self.seen.hear_call(member.rank_of(call.seat), call)
        if self.unchecked:
            self._held_calls[member, call.id] = call
        else:
            self.store.call(member, call)

    def release_store_calls(self) -> None:
        while self.unchecked and self.unchecked[-1] not in self.suspects.drops:
            self.unchecked.pop()
        if self._held_calls and not self.unchecked:
            held, self._held_calls = self._held_calls, {}
            for (member, _), call in held.items():
                if member.id in self.members and not member.left:
                    self.store.call(member, call)

    def logged(self, sender: str, lines: Mapping[int, Sequence[pb.Line]]) -> None:
        for rank, latest in lines.items():
            self.suspects.last_lines.add_relayed(rank, sender, latest)

    def take_stacks(self, wanted: StacksWanted) -> None:
        ranks = sorted(set(wanted.ranks)) or range(len(self.seats))
        if ranks[-1] >= len(self.seats):
            raise ProtocolError(f"there is no rank {ranks[-1]} in a group of {len(self.seats)}")

        def answer(look: Look) -> None:
            if wanted.profile_seconds:
                groups = stacks.profiles(look, look.asked if look.is_partial else ranks)
            else:
                groups = [*stacks.grouped(look), *stacks.excuses(look, ranks, self.seats, wanted.timeout)]
            self._context.emit(StacksTaken(wanted.asker, groups))

        if wanted.profile_seconds:
            self.seen.profile(ranks, wanted.profile_seconds, wanted.timeout, answer)
        else:
            self.seen.look_for_operator(ranks, wanted.timeout, wanted.with_locals, answer)

    def exit(self, member: Member, report: pb.Exit) -> None:
        rank, at = member.rank_of(report.seat), ordering.date_of(report, self._context)
        if self.over or self.seats[rank] in (Seat.FINISHED, Seat.STOPPED):
            return
        # A child's own word ends no seat: it may be saving yet, and only its exit status can clear it.
        ends_seat = not (member.is_child or report.reported_by_child or self.seats.is_decided(rank))
        if self.wind_down and (report.cause or report.was_asked):
            self.wind_down.cut_short_by = report.cut_short_by or self.wind_down.cut_short_by
            if ends_seat:
                seat = Seat.FAILED if report.was_asked and report.cause else Seat.STOPPED
                self._leave_seat(rank, seat, self._context.now)
            return
        if report.was_asked:  # The group was failing already, so its launcher's departure began no planned end.
            report = pb.Exit(cause="its launcher has ended it", kind=pb.KIND_PREEMPTED)
        sender = f"{member.id}/{report.seat}" if report.reported_by_child else member.id
        self.suspects.last_lines.add_reported(rank, sender, report.last_lines)
        if report.cause:
            failure = pb.Failure(cause=report.cause, traceback=report.traceback, status=report.status)
            failure.kind, failure.consequence, failure.symptom = report.kind, report.consequence, report.symptom
            failure.was_starting, failure.clues = report.was_starting, report.clues
            if report.HasField("evidence"):
                failure.evidence.CopyFrom(report.evidence)
            self.suspects.add(rank, failure, at)
        elif ends_seat:
            self._leave_seat(rank, Seat.FINISHED, min(at, self.seats.left_at.get(rank, at)))
            if rank not in self.seats.sidecars:
                self.unfinished -= 1

    def leave(self, member: Member) -> None:
        if member.is_child:
            self._detach(member)
            owner = self.seats.owner_of[member.rank]
            self._close(member.rank, owner.departures.get(member.rank - owner.rank, 0) + 1)
            return
        member.left = True
        self._save(member)
        self.store.forget(member)
        for rank in self.seats.undecided(member):
            report = pb.Exit(cause="its launcher left", kind=pb.KIND_EXIT) if member.is_launcher else pb.Exit()
            report.seat = rank - member.rank
            self.exit(member, report)

    def end(self) -> None:
        """Stops every wait. The members stay, so that one who reconnects can hear the outcome."""
        self.over = True
        self.inquiry.close()
        self.review.stop()
        self._stop_watching()
        self.rounds.clear()
        for member in self.members.values():
            self.suspects.forget_drop(member)
            self.store.forget(member)

    def discard(self) -> None:
        self.store.discard()
        self.seen.discard()
        self.suspects.discard()
        for key in [*(member.key for member in self.members.values()), collectives.KEY]:
            self._context.erase(key)

    def _stop_watching(self) -> None:
        self.watch.stop()
        self.pacing.stop()

    def _assign(self, member: Member) -> None:
        assignment = self.roster.assignment(self.seats.owner_of[member.rank], member.rank)
        assignment.generation, assignment.max_restarts = self._number, self._rules.max_restarts
        assignment.round, assignment.planned_ends = self.rounds.next, self._number - self._restarts
        assignment.may_form_again = self._restarts < self._rules.max_restarts or self._rules.grow
        self._context.send([member], pb.Down(assignment=assignment))

    def _reopen(self, rank: int) -> None:
        if self.seats[rank] is Seat.CLOSED:
            self.seats.become(rank, Seat.OPEN)
            self.seats.left_at.pop(rank, None)
            self.rounds.rank_returned(rank)

    def _close(self, rank: int, departures: int) -> None:
        if not self.over and self.seats[rank] is Seat.OPEN:
            owner = self.seats.owner_of[rank]
            owner.departures[rank - owner.rank] = departures
            self._leave_seat(rank, Seat.CLOSED, self._context.now)

    def _detach(self, child: Member) -> None:
        self.rounds.withdraw(child)
        del self.members[child.id], self.seats.children[child.rank]
        self.suspects.forget_drop(child)
        self.store.forget(child)
        self._context.erase(child.key)

    def _leave_seat(self, rank: int, seat: Seat, at: float) -> None:
        self.seats.become(rank, seat)
        self.seats.left_at[rank] = at
        self.rounds.rank_left(rank, for_good=seat is not Seat.CLOSED)
        if seat is not Seat.CLOSED and (child := self.seats.children.get(rank)):
            self.suspects.forget_drop(child)  # Nothing more depends on its return.

    def _save(self, member: Member) -> None:
        self._context.save(member.key, member.encode)
