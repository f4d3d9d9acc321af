"""Everything before a rank: who holds a seat in a forming group, and who waits for one.

Nothing here is journalled. A waiting member has been promised nothing, and joins again after any drop.
"""

from collections.abc import Callable, Mapping
from functools import partial

from tracker.core import admission, missing, ranks
from tracker.core.context import NEVER, Context, Timer
from tracker.core.events import Forming, Refused
from tracker.core.members import Member, Seating, requested_ranks
from tracker.core.rules import Rules
from tracker_proto import features, reasons
from tracker_proto.v1 import tracker_pb2 as pb

_FIRST_REPORT = 2.0
_LONGEST_REPORT_GAP = 60.0
_DOUBT_RECHECK = 0.5
_CROWD, _LULL = 500, 0.25


class Lobby:
    def __init__(self, context: Context, rules: Rules) -> None:
        self._context = context
        self._rules = rules
        self.formed: list[Member] | None = None
        """A whole group with its ranks, for the job to take."""
        self.timed_out: pb.Progress | None = None
        self.group_in_doubt = False
        """The running group has a failure or a drop that is not yet decided."""
        self.seating = Seating()
        self.spares = Seating()
        self.forming = False
        self.may_restart = False
        self.opened_at = self._last_seated_at = context.now
        self._earlier: Mapping[str, int] = {}
        self._claimants: dict[str, Member] = {}  # By task id, or by incarnation for those without.
        self._waiting: dict[str, tuple[Member, Timer]] = {}
        self._timers: dict[str, Timer] = {}
        self._seats_kept_for_survivors = False
        self._survivors, self._survivors_due = 0, 0.0
        self._first_timeout: pb.Progress | None = None

    def open(self, earlier: Mapping[str, int], survivors: int, grace: float) -> None:
        """Starts to form a group. Spares fill vacancies at once. Survivors get `grace` and a last call to return."""
        self._survivors, self._survivors_due = survivors, self._context.now + grace
        self.seating = Seating()
        self.forming = True
        self.opened_at = self._context.now
        self._earlier = earlier
        self._first_timeout = None
        self._seats_kept_for_survivors = bool(self.spares.members)
        self._arm("deadline", self._rules.timeout, self._time_out)
        self._arm("report", _FIRST_REPORT, partial(self._report, _FIRST_REPORT))
        self._arm("spares", grace + self._rules.last_call, self._release_kept_seats)
        for claimant in list(self._claimants.values()):
            self._reconsider(claimant)
        self._seat_spares(self._rules.world_size - survivors - self.seating.seats)

    def close(self, succeeded: bool) -> list[Member]:
        """Ends all waiting. Returns those who held a seat in a forming group, and refuses the rest."""
        seated = list(self.seating.members.values()) if self.forming else []
        for member in [*self.spares.members.values(), *self._claimants.values()]:
            refusal = admission.finished()
            refusal.unneeded = succeeded and member.id in self.spares.members
            self.refuse(member, refusal)
        for member in seated:
            self._waiting.pop(member.id)[1].cancel()
        self._stop_forming()
        return seated

    def find(self, member_id: str) -> Member | None:
        return self._waiting[member_id][0] if member_id in self._waiting else None

    def enter(self, member: Member) -> None:
        if refusal := admission.misfit(member, self._rules):
            self.refuse(member, refusal)
            return
        timer = self._context.timeout(member.join.timeout, partial(self._give_up, member))
        self._waiting[member.id] = member, timer
        self._consider(member, may_wait=True)

    def withdraw(self, member: Member) -> None:
        if self._forget(member):
            self._first_timeout = None
            self._offer_seat_of(member)

    def refuse(self, member: Member, refusal: pb.Refusal) -> None:
        self._forget(member)
        self._context.send([member], pb.Down(refusal=refusal))
        self._context.emit(Refused(str(member), refusal.reason, refusal.detail))

    def progress(self) -> pb.Progress:
        return missing.progress(self.seating, self._rules, self._earlier, self._context.now - self.opened_at)

    def _consider(self, member: Member, may_wait: bool) -> None:
        task = member.join.task_id
        holder = self.seating.by_task.get(task)
        if holder and may_wait and self._restarts_help() and self._may_claim(member):
            self._claim(member, self._rules.heartbeat_timeout)
        elif rival := holder or self.spares.by_task.get(task):
            self.refuse(member, admission.task_taken(member, rival))
        elif self.forming and (refusal := admission.rank_taken(member, self.seating)):
            self.refuse(member, refusal)
        elif self.forming and self.seating.seats + member.join.seats <= self._rules.world_size:
            self._seat(member)
        elif self._restart_is_near() and self._may_claim(member):
            self._claim(member, _DOUBT_RECHECK)
        elif self.spares.seats + member.join.seats > self._rules.spares:
            self.refuse(member, admission.full(member, self.seating, self._rules, formed=not self.forming))
        elif refusal := admission.rank_taken(member, self.spares):
            self.refuse(member, refusal)
        else:
            self.spares.add(member)
            self._waiting[member.id][1].cancel()  # A spare waits for as long as the job runs.
            if features.SPARES in member.join.features:
                self._context.send([member], pb.Down(spare=pb.Empty()))

    def _restarts_help(self) -> bool:
        return self._rules.max_restarts > 0 if self.forming else self.may_restart

    def _restart_is_near(self) -> bool:
        return not self.forming and self.may_restart and self.group_in_doubt

    def _may_claim(self, member: Member) -> bool:
        return _claim_key(member) not in self._claimants and len(self._claimants) < self._rules.world_size

    def _claim(self, member: Member, seconds: float) -> None:
        """Its predecessor may be dead without our knowing yet, so the joiner waits to see."""
        self._claimants[_claim_key(member)] = member
        self._context.after(seconds, partial(self._claim_expired, member))

    def _claim_expired(self, member: Member) -> None:
        if self._claimants.get(_claim_key(member)) is not member:
            return
        if self._restart_is_near():
            self._claim(member, _DOUBT_RECHECK)
        else:
            self._reconsider(member)

    def _reconsider(self, claimant: Member) -> None:
        del self._claimants[_claim_key(claimant)]
        self._consider(claimant, may_wait=False)

    def _seat(self, member: Member) -> None:
        self.seating.add(member)
        self._last_seated_at = self._context.now
        self._first_timeout = None
        if self._rules.timeout_per_join:
            self._arm("deadline", self._rules.timeout, self._time_out)
        if self.seating.seats == self._rules.world_size:
            self._form()
        elif self._rules.min_workers < self._rules.world_size:
            grace = max(self._survivors_due - self._context.now, 0) if self.seating.seats < self._survivors else 0
            self._arm("last call", grace + self._rules.last_call, self._form)

    def _seat_spares(self, seats: int) -> None:
        for spare in list(self.spares.members.values()):
            if self.forming and spare.join.seats <= seats:
                seats -= spare.join.seats
                self.spares.remove(spare)
                self._consider(spare, may_wait=True)

    def _release_kept_seats(self) -> None:
        self._seats_kept_for_survivors = False
        self._seat_spares(self._rules.world_size - self.seating.seats)

    def _forget(self, member: Member) -> bool:
        """True if that freed a seat."""
        if member.id not in self._waiting:
            return False
        self._waiting.pop(member.id)[1].cancel()
        if self._claimants.get(_claim_key(member)) is member:
            del self._claimants[_claim_key(member)]
        elif member.id in self.spares.members:
            self.spares.remove(member)
        elif member.id in self.seating.members:
            self.seating.remove(member)
            return True
        return False

    def _offer_seat_of(self, member: Member) -> None:
        if claimant := self._claimants.get(member.join.task_id):
            self._reconsider(claimant)
        elif not self._seats_kept_for_survivors:
            self._seat_spares(member.join.seats)

    def _give_up(self, member: Member) -> None:
        # Workers that time out one after another must not be told that the earlier ones are missing.
        report = self._first_timeout = self._first_timeout or self.progress()
        verdict = pb.Down(join_timeout=report)
        verdict.join_timeout.waited = member.join.timeout
        self._context.send([member], verdict)
        if self._forget(member):
            self._offer_seat_of(member)

    def _form(self) -> None:
        while self.seating.seats >= self._rules.min_workers:
            size = self.seating.seats
            members = ranks.in_order(self.seating.members.values(), self._rules.sort_by)
            if first_ranks := ranks.assign(members, size, self._earlier):
                for member, rank in first_ranks.items():
                    member.rank = rank
                    self._waiting.pop(member.id)[1].cancel()
                self._stop_forming()
                self.formed = members
                return
            highest = max(members, key=lambda member: requested_ranks(member.join).stop)
            detail = f"rank {highest.join.rank} does not fit a group of {size} in which launchers' seats are adjacent"
            self.refuse(highest, pb.Refusal(reason=reasons.BAD_RANK, detail=detail))

    def _time_out(self) -> None:
        self._form()
        if self.forming:
            self.timed_out = self._first_timeout or self.progress()

    def _report(self, gap: float) -> None:
        progress = self.progress()
        self._context.emit(Forming(progress))
        # While a crowd is still pouring in, telling each of them would only slow it down.
        if len(self.seating.members) < _CROWD or self._context.now - self._last_seated_at >= _LULL:
            brief = pb.Down(progress=progress)
            del brief.progress.missing[8:]
            self._context.send(self.seating.members.values(), brief)
        gap = min(2 * gap, _LONGEST_REPORT_GAP)
        self._arm("report", gap, partial(self._report, gap))

    def _arm(self, name: str, seconds: float, action: Callable[[], None]) -> None:
        self._timers.get(name, NEVER).cancel()
        self._timers[name] = self._context.after(seconds, action)

    def _stop_forming(self) -> None:
        self.forming = False
        for timer in self._timers.values():
            timer.cancel()


def _claim_key(member: Member) -> str:
    return member.join.task_id or member.id
