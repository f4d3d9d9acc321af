"""Who holds a seat in a forming group, and who waits for one. The quorum says when the group forms.

Nothing here is journalled. A waiting member has been promised nothing, and joins again after any drop.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING

from tracker.core.forming import admission, missing, ranks
from tracker.core.forming.preparing import Preparing
from tracker.core.forming.quorum import Blocker, Quorum, QuorumState
from tracker.core.model.context import Alarm, Context, Timer
from tracker.core.model.events import Declined
from tracker.core.model.member import Member, Seating, can_be_checked
from tracker.core.model.notices import Forming, Refused, Unhealthy
from tracker.core.model.rules import Rules
from tracker.core.progress.warnings import Warnings
from tracker_proto import limits
from tracker_proto.v1 import journal_pb2 as journal
from tracker_proto.v1 import tracker_pb2 as pb

if TYPE_CHECKING:
    from tracker.core.forming.preflight import Preflight

_FIRST_REPORT = 2.0
_LONGEST_REPORT_GAP = 60.0
_DOUBT_RECHECK = 0.5
_PREPARING_LISTED = 8
_CROWD, _LULL = 500, 0.25


class Lobby:
    def __init__(
        self, context: Context, rules: Rules, warnings: Warnings, is_present: Callable[[Member], bool]
    ) -> None:
        self._context = context
        self._rules = rules
        self._warnings = warnings
        self._is_present = is_present
        self.formed: list[Member] | None = None
        """A whole group with its ranks, for the job to take."""
        self.timed_out: pb.Progress | None = None
        self.restart_is_near = False
        """The running group is winding down, or has a failure or a drop that is not yet decided."""
        self.is_due_to_grow = False
        self.excluded: Mapping[str, str] = {}
        """Why each host is left out."""
        self.unhealthy: dict[str, pb.Exit] = {}
        self.seating = Seating()
        self.spares = Seating()
        self.may_restart = False
        self.preflight: Preflight | None = None
        self.opened_at = self._last_seated_at = context.now
        self._earlier: Mapping[str, int] = {}
        self._claimants: dict[str, Member] = {}  # By task id, or by incarnation for those without.
        self._waiting: dict[str, tuple[Member, Timer]] = {}
        self._quorum = Quorum(context, rules, self)
        self._preparing = Preparing(context, rules, self._fill_vacancies)
        self._is_out_of_patience = False  # Checks are no longer waited for, since that would time somebody out.
        self._deadline, self._next_report, self._kept_seats, self._growth = (Alarm(context) for _ in range(4))
        self._seats_kept_for_survivors = False
        self._survivors: dict[str, int] = {}  # The seats of those who are expected back, by their last incarnation.
        self._first_timeout: pb.Progress | None = None
        self._programs = admission.Programs(rules)

    @property
    def forming(self) -> bool:
        return self._quorum.stage is not QuorumState.CLOSED

    @property
    def seated(self) -> int:
        return self.seating.weight

    @property
    def full_size(self) -> int:
        """Launchers that have not come count as what they are expected to bring."""
        return self._rules.world_size + self.seating.seats - self.seated

    def open(self, earlier: Mapping[str, int], reforming: journal.Reforming, has_last_call: bool) -> None:
        """Starts to form a group. Spares fill vacancies at once. Survivors get their grace and a last call to return.

        Without `has_last_call`, the group forms as soon as all of those are there.
        """
        grace, pause = reforming.grace, min(max(reforming.not_before - self._context.now, 0), reforming.pause)
        self._survivors = dict(reforming.survivors)
        survivors_seats = sum(self._survivors.values())
        self.seating = Seating()
        self.is_due_to_grow = self._is_out_of_patience = False
        self.opened_at = self._context.now
        self._earlier = earlier
        self._first_timeout = None
        self._seats_kept_for_survivors = bool(self.spares.members)
        self._growth.cancel()
        if not self._rules.timeout_per_join:
            self.start_deadline()
        self._next_report.set(_FIRST_REPORT, partial(self._report, _FIRST_REPORT))
        self._kept_seats.set(grace + self._quorum.last_call, self._release_kept_seats)
        self._quorum.open(survivors_seats, grace, pause)
        for claimant in list(self._claimants.values()):
            self._reconsider(claimant)
        self._seat_spares(self._rules.world_size - survivors_seats - self.seated)
        if self.forming and not has_last_call:
            self._quorum.skip_last_call()

    def start_deadline(self) -> None:
        self._deadline.set(self._rules.timeout, self._time_out)

    def hold(self, is_fenced: bool) -> None:
        """While it is fenced, a group that is ready waits."""
        self._quorum.hold(Blocker.FENCE, is_fenced)
        self._hold_for_preflight()

    def exclude(self, hosts: Mapping[str, str]) -> None:
        self.excluded = hosts
        for member, _ in list(self._waiting.values()):
            if refusal := admission.excluded(member, hosts):
                self.refuse(member, refusal)
        self._fill_vacancies()

    def prepare(self, launcher: Member, seconds: float) -> None:
        launcher.weight = self._rules.weight_of(launcher.join)
        if not admission.misfit(launcher, self._rules):
            self._preparing.add(launcher, seconds)

    def awaits_checks(self) -> bool:
        return not self._is_out_of_patience and any(self._awaited_launchers())

    def do_without(self, declined: Declined) -> None:
        """The seats that were kept for it go to the spares."""
        self._context.emit(Unhealthy(declined.join.machine, declined.report))
        self._preparing.finish(declined.join.incarnation)
        if len(self.unhealthy) < limits.UNHEALTHY_HOSTS:
            self.unhealthy[declined.join.machine] = declined.report
        if self.forming and (seats := self._survivors.pop(declined.join.previous, 0)):
            before = self.seated
            self._seat_spares(seats)
            self._quorum.do_without(seats, self.seated - before)

    def take_growth(self) -> int:
        """How many seats the running group would gain by forming again."""
        self.is_due_to_grow = False
        return self._spare_seats()

    def close(self, succeeded: bool) -> list[Member]:
        """Ends all waiting. Returns those who held a seat in a forming group, and refuses the rest."""
        seated = list(self.seating.members.values()) if self.forming else []
        self.dismiss_spares(succeeded)
        for member in seated:
            self._waiting.pop(member.id)[1].cancel()
        self._stop_forming()
        return seated

    def dismiss_spares(self, are_unneeded: bool) -> None:
        for member in [*self.spares.members.values(), *self._claimants.values()]:
            refusal = admission.finished()
            refusal.unneeded = are_unneeded and member.id in self.spares.members
            self.refuse(member, refusal)

    def find(self, member_id: str) -> Member | None:
        return self._waiting[member_id][0] if member_id in self._waiting else None

    def enter(self, member: Member) -> None:
        if member.is_launcher:
            self._preparing.finish(member.id)
        refusal = admission.excluded(member, self.excluded) or admission.misfit(member, self._rules)
        if refusal := refusal or self._programs.refusal_of(member):
            self.refuse(member, refusal)
            return
        self.unhealthy.pop(member.join.machine, None)
        join, member.weight = member.join, self._rules.weight_of(member.join)
        if join.HasField("last_call") and join.last_call >= 0:
            self._quorum.last_call = join.last_call
        rival = self.seating.by_task.get(join.task_id) or self.spares.by_task.get(join.task_id)
        if rival and admission.is_of_other_scope(member, rival):
            join.task_id += f"@{join.task_scope}"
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
        progress = missing.progress(self.seating, self._rules, self._earlier, self._context.now - self.opened_at)
        progress.is_fenced = self._quorum.is_held_by(Blocker.FENCE)
        hosts = list(dict.fromkeys(launcher.join.machine for launcher in self._awaited_launchers()))
        progress.preparing[:], progress.preparing_count = hosts[:_PREPARING_LISTED], len(hosts)
        return progress

    def preflight_for(self, members: list[Member]) -> "Preflight | None":
        if self._rules.preflight == "off" or not can_be_checked(members):
            return None
        from tracker.core.forming.preflight import Preflight  # A job on one machine never loads it.

        self.preflight = self.preflight or Preflight(self._context, self._rules, self._is_present, self._warnings)
        return self.preflight

    def form(self) -> None:
        while self.seated >= self._rules.min_workers:
            size = self.seating.seats
            members = ranks.in_order(self.seating.members.values(), self._rules.sort_by)
            if first_ranks := ranks.assign(members, size, self._earlier):
                preflight = self.preflight_for(members)
                if preflight and preflight.holds(sorted(members, key=first_ranks.__getitem__)):
                    self._hold_for_preflight()
                    self._quorum.form_unless_held()
                    return
                for member, rank in first_ranks.items():
                    member.rank = rank
                    self._waiting.pop(member.id)[1].cancel()
                self._stop_forming()
                self.formed = members
                for spare in self.spares.members.values():
                    self._await_growth(spare)
                return
            self.refuse(*admission.misplaced(members, size))

    def _hold_for_preflight(self) -> None:
        if self.preflight:
            self._quorum.hold(Blocker.PREFLIGHT, self.preflight.is_holding)

    def _awaited_launchers(self) -> Iterator[Member]:
        """Those that are running their checks, and would get a seat if they joined now."""
        for launcher in self._preparing:
            if admission.would_fit(launcher, self.seating, self._rules) and launcher.join.machine not in self.excluded:
                yield launcher

    def _do_without_checks(self) -> None:
        """Somebody's time is up. If the group can form without those that still run their checks, it does."""
        if self.forming and self.awaits_checks() and self.seated + self._spare_seats() >= self._rules.min_workers:
            self._is_out_of_patience = True
            self._fill_vacancies()
            self._quorum.form_unless_held()

    def _consider(self, member: Member, may_wait: bool) -> None:
        task = member.join.task_id
        holder = self.seating.by_task.get(task)
        if holder and may_wait and self._restarts_help() and self._may_claim(member):
            self._claim(member, self._rules.heartbeat_timeout)
        elif rival := holder or self.spares.by_task.get(task):
            self.refuse(member, admission.task_taken(member, rival))
        elif self.forming and (refusal := admission.rank_taken(member, self.seating)):
            self.refuse(member, refusal)
        elif self.forming and self.seated + member.weight <= self._rules.world_size:
            self._seat(member)
        elif self.forming and (smaller := admission.in_the_way_of(member, self.seating, self.spares, self._rules)):
            for other in smaller:
                self.seating.remove(other)
                self._keep_as_spare(other)
            self._seat(member)
        elif self.restart_is_near and self._may_claim(member):
            self._claim(member, _DOUBT_RECHECK)
        elif self.spares.weight + member.weight > self._rules.spares + self._room_to_grow():
            self.refuse(member, admission.full(member, self.seating, self._rules, formed=not self.forming))
        elif refusal := admission.rank_taken(member, self.spares) or self._rank_taken_from_group(member):
            self.refuse(member, refusal)
        else:
            self._keep_as_spare(member)

    def _keep_as_spare(self, member: Member) -> None:
        self.spares.add(member)
        self._waiting[member.id][1].cancel()  # A spare waits for as long as the job runs.
        self._context.send([member], pb.Down(spare=pb.Empty()))
        self._await_growth(member)

    def _spare_seats(self) -> int:
        """How many of the free seats the spares could fill."""
        spares = (spare.weight for spare in self.spares.members.values())
        return self._rules.filled_up(self.seated, spares) - self.seated

    def _room_to_grow(self) -> int:
        return self._rules.world_size - self.seated if self._rules.grow and not self.forming else 0

    def _rank_taken_from_group(self, member: Member) -> pb.Refusal | None:
        """A spare may wait for a rank's holder to fail. One that the group would grow for must not unseat it."""
        return admission.rank_taken(member, self.seating) if member.weight <= self._room_to_grow() else None

    def _await_growth(self, spare: Member) -> None:
        if spare.weight <= self._room_to_grow():
            self._growth.set(self._quorum.last_call, partial(setattr, self, "is_due_to_grow", True))

    def _restarts_help(self) -> bool:
        return self._rules.max_restarts > 0 if self.forming else self.may_restart or self.restart_is_near

    def _may_claim(self, member: Member) -> bool:
        return _claim_key(member) not in self._claimants and len(self._claimants) < self._rules.world_size

    def _claim(self, member: Member, seconds: float) -> None:
        """Its predecessor may be dead without our knowing yet, so the joiner waits to see."""
        self._claimants[_claim_key(member)] = member
        self._context.after(seconds, partial(self._claim_expired, member))

    def _claim_expired(self, member: Member) -> None:
        if self._claimants.get(_claim_key(member)) is not member:
            return
        if self.restart_is_near:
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
            self.start_deadline()
        self._quorum.seats_taken()

    def _seat_spares(self, seats: int) -> None:
        for spare in list(self.spares.members.values()):
            if self.forming and spare.weight <= seats:
                seats -= spare.weight
                self.spares.remove(spare)
                self._consider(spare, may_wait=True)

    def _release_kept_seats(self) -> None:
        self._seats_kept_for_survivors = False
        self._fill_vacancies()

    def _fill_vacancies(self) -> None:
        """A survivor keeps its seats for as long as it runs its checks."""
        if self.forming and self.spares.members and not self._seats_kept_for_survivors:
            awaited = () if self._is_out_of_patience else self._awaited_launchers()
            kept = sum(launcher.weight for launcher in awaited if launcher.join.previous in self._survivors)
            self._seat_spares(self._rules.world_size - self.seated - kept)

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
            self._quorum.seats_freed()
            return True
        return False

    def _offer_seat_of(self, member: Member) -> None:
        if claimant := self._claimants.get(member.join.task_id):
            self._reconsider(claimant)
        elif not self._seats_kept_for_survivors:
            self._seat_spares(member.weight)

    def _give_up(self, member: Member) -> None:
        self._do_without_checks()
        if self._quorum.is_held_by(Blocker.BACK_OFF):  # Our own pause must make nobody time out.
            self._quorum.stop_backing_off()
        if self.preflight:
            self.preflight.hurry()
            self._hold_for_preflight()
        if not self.find(member.id):
            return
        # Workers that time out one after another must not be told that the earlier ones are missing.
        report = self._first_timeout = self._first_timeout or self.progress()
        verdict = pb.Down(join_timeout=report)
        verdict.join_timeout.waited = member.join.timeout
        self._context.send([member], verdict)
        if self._forget(member):
            self._offer_seat_of(member)

    def _time_out(self) -> None:
        self._do_without_checks()
        self._quorum.form_unless_held()
        if self._quorum.stage is QuorumState.HELD:
            self.start_deadline()
        elif self.forming:
            self.timed_out = self._first_timeout or self.progress()

    def _report(self, gap: float) -> None:
        longer = min(2 * gap, _LONGEST_REPORT_GAP)
        self._next_report.set(longer, partial(self._report, longer))
        if self._quorum.is_held_by(Blocker.BACK_OFF):
            return
        progress = self.progress()
        self._context.emit(Forming(progress))
        # While a crowd is still pouring in, telling each of them would only slow it down.
        if len(self.seating.members) < _CROWD or self._context.now - self._last_seated_at >= _LULL:
            self._context.send(self.seating.members.values(), missing.brief(progress))

    def _stop_forming(self) -> None:
        self._quorum.close()
        for alarm in (self._deadline, self._next_report, self._kept_seats, self._growth):
            alarm.cancel()


def _claim_key(member: Member) -> str:
    return member.join.task_id or member.id
