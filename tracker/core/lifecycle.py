"""A job's life: forming, running, then finished or failed; or forming again.

forming ──► running ──► finished
   ▲ │         │
   │ └─────────┼──────► failed      timed out, stopped, or no restarts left
   └───────────┘                    a failure with restarts left, growth, or an operator's wish
"""

import enum
import itertools
import math
from collections import Counter

from tracker.core.blame.hosts import suspicion_of
from tracker.core.diagnosis import stacks
from tracker.core.forming.lobby import Lobby
from tracker.core.generation import Generation
from tracker.core.healing import policy
from tracker.core.healing.fences import Fences
from tracker.core.healing.leavers import Leavers, longest_grace
from tracker.core.healing.policy import Fault, Standing
from tracker.core.model.context import Context
from tracker.core.model.decisions import Action, Decision, Reason
from tracker.core.model.events import Intervened
from tracker.core.model.member import Member, Seat
from tracker.core.model.notices import (
    Blamed,
    Ended,
    Excluded,
    Formed,
    NotGrowing,
    Readmitted,
    Recovered,
    Restarting,
    WindingDown,
)
from tracker.core.model.rules import Rules
from tracker.core.progress.warnings import Warnings
from tracker_proto import kinds
from tracker_proto.v1 import journal_pb2 as journal
from tracker_proto.v1 import tracker_pb2 as pb
from worker._common import consequences

KEY = "job"


class Phase(enum.Enum):
    FORMING = "forming"
    RUNNING = "running"
    FINISHED = "finished"
    FAILED = "failed"


class Lifecycle:
    def __init__(
        self, context: Context, rules: Rules, lobby: Lobby, leavers: Leavers, fences: Fences, warnings: Warnings
    ) -> None:
        self._context = context
        self._rules = rules
        self._lobby = lobby
        self._leavers = leavers
        self._fences = fences
        self.generation = 0
        self.group: Generation | None = None
        self.formed_at = context.now
        self.history = journal.History()
        self.failure: pb.Failure | None = None
        self.planned_end: pb.Failure | None = None
        """Why the last generation ended, if nobody failed in it."""
        self.last_stacks: list[pb.StackGroup] = []
        """The stacks of the ranks that outlived the latest failure."""
        self.ending: pb.Down | None = None
        self.is_closed = False
        """Whether joiners are turned away from now on."""
        self.earlier_ranks: dict[str, int] = {}
        self.reforming = journal.Reforming()
        self.warnings = warnings
        self.reached = rules.reached
        """How far the job had come before this generation."""
        self._slow_by_design: set[int] = set()
        self._recovering_from: pb.Failure | None = None

    @property
    def phase(self) -> Phase:
        if self.ending:
            return Phase.FINISHED if self.ending.HasField("finished") else Phase.FAILED
        return Phase.RUNNING if self.group else Phase.FORMING

    def open_lobby(self, has_last_call: bool = True) -> None:
        self._lobby.hold(bool(self._fences))
        self._lobby.open(self.earlier_ranks, self.reforming, has_last_call)

    def seat(self, owners: list[Member]) -> Generation:
        self.group = Generation(
            self._context,
            self._rules,
            owners,
            number=self.generation,
            restarts=self.history.restarts,
            slow_by_design=self._slow_by_design,
            reached=self.reached,
            warnings=self.warnings,
        )
        self._lobby.may_restart = self.history.restarts < self._rules.max_restarts
        return self.group

    def decide(self, event: Intervened) -> Decision:
        """What the job would do about an operator's wish. This changes nothing."""
        now, wish = self._standing(), event.wish
        if wish.HasField("close"):
            return Decision(Action.KEEP, Reason.ASKED)
        if self.ending:
            return Decision(Action.REFUSE, Reason.NOT_RUNNING)
        asker = f"`tracker {'restart' if wish.HasField('restart') else 'exclude'}` from {event.origin}"
        if wish.HasField("exclude"):
            return policy.on_exclude(self._rules, self.history, now, wish.exclude, asker)
        if wish.HasField("readmit"):
            return policy.on_readmit(self.history, wish.readmit, asker)
        return policy.on_restart(now, asker)

    def close(self) -> None:
        self.is_closed = True
        self._context.save(KEY, self._encode)
        self._lobby.dismiss_spares(are_unneeded=True)

    def depart(self, group: Generation, launcher: Member, report: pb.Exit) -> None:
        if self.ending or not (ranks := group.seats.undecided(launcher)):
            return
        group.depart(launcher)
        self._fences.grant_grace(launcher)
        if not (group.wind_down or group.inquiry.is_open):
            failure = pb.Failure(rank=ranks[0], host=launcher.join.machine, cause=report.cause, status=report.status)
            failure.kind, failure.since = pb.KIND_PREEMPTED, self._context.now
            self._wind_down(group, pb.Down(failure=failure))

    def advance(self) -> None:
        """Runs after every event and timer. The lobby and the generation only record what they have come to."""
        lobby = self._lobby
        self._advance_preflight()
        if self.group and not (self.ending or self.warnings.fatal):
            self._advance_group(self.group)
        if self.warnings.fatal and not self.ending:
            self._stop_on(self.warnings.fatal)
        if self.ending:
            return
        lobby.hold(bool(self._fences))
        if owners := lobby.formed:  # Spares can fill a group in the instant of a restart.
            lobby.formed = None
            self._start(owners)
        elif lobby.timed_out:
            self._end(pb.Down(join_timeout=lobby.timed_out))
        group = self.group
        lobby.restart_is_near = group is not None and bool(group.wind_down or (group.in_doubt and lobby.may_restart))

    def stop(self, outcome: pb.Down, is_planned: bool) -> None:
        group = self.group
        if not (is_planned and group) or group.inquiry.is_open:
            self._end(outcome)
        elif not group.wind_down:
            self._wind_down(group, outcome)
        elif not group.wind_down.outcome.HasField("stopped"):
            group.wind_down.outcome = outcome
            self._context.save(KEY, self._encode)

    def intervene(self, event: Intervened) -> None:
        decision = self.decide(event)
        self._remember(policy.applied(decision, self.history))
        if not (group := self.group):
            return
        if decision.action is Action.FORM_AGAIN:
            self._plan_end(group, decision.why)
        elif decision.action is Action.EXCLUDE and decision.host in self._standing().seats:
            self._plan_end(group, f"without {decision.host}, {decision.why}")

    def tell_outcome(self, members: list[Member], outcome: pb.Down) -> None:
        finished = outcome.HasField("finished")
        self._context.send((member for member in members if member.is_launcher or not finished), outcome)

    def _start(self, owners: list[Member]) -> None:
        self.formed_at = self._context.now
        self._context.save(KEY, self._encode)
        group = self.seat(owners)
        group.start()
        hosts = [(owner.join.machine, owner.ranks) for owner in group.seats.owners]
        roles = [owner.role for owner in group.seats.owners]
        seconds = self.formed_at - self._lobby.opened_at
        self._context.emit(Formed(len(group.seats), self.generation, seconds, hosts, roles))

    def _stop_on(self, warning: pb.Warning) -> None:
        """This ends the job, even if it would have finished or restarted in the same instant."""
        cause, now = f"--stop-on {warning.kind} ends the job, because {warning.text}", self._context.now
        failure = pb.Failure(cause=cause, kind=pb.KIND_WARNING, no_culprit=True, time=now, since=now)
        failure.generation, self.failure, self.planned_end = self.generation, failure, None
        self._context.emit(Blamed(failure))
        self._end(pb.Down(failure=failure))

    def _advance_preflight(self) -> None:
        if not (preflight := self._lobby.preflight):
            return
        preflight.advance()
        if preflight.objections and not self.ending:
            if history := preflight.leave_out_faults(self.history, self._standing()):
                self._remember(history)
            elif not preflight.may_await_spares:
                self._end(preflight.refusal)

    def _advance_group(self, group: Generation) -> None:
        group.release_store_calls()
        if self._recovering_from and group.steps.stepped_at > -math.inf:
            self._context.emit(_recovery(group, self._recovering_from, self._context.now, self.formed_at))
            self._recovering_from = None
        preflight = self._lobby.preflight
        if verdict := group.verdict():
            is_explained = verdict.kind in kinds.OF_MACHINES
            if is_explained or not (preflight and preflight.delays(verdict, group.seats, group.seen)):
                self._blame(group, verdict)
            return
        if preflight:
            preflight.follow(group.watch.stall, group.seats, group.seen)
        if not group.unfinished:
            group.review.conclude()
            if not self.warnings.fatal:
                self._end(pb.Down(finished=pb.Empty()))
            return
        if self._lobby.is_due_to_grow and not group.in_doubt and (seats := self._lobby.take_growth()):
            decision = policy.on_joiners(self._standing(), seats)
            if decision.action is Action.FORM_AGAIN:
                self._plan_end(group, decision.why, seats)
            elif not group.wind_down:
                self._context.emit(NotGrowing(decision.why))
        if group.wind_down and group.wind_down.is_over:
            outcome, summary = group.wind_down.outcome, group.wind_down.close()
            if outcome.HasField("stopped"):
                self._end(outcome)
            elif outcome.failure.is_planned:
                self._form_again(group, outcome.failure, None)
            else:
                self._blame(group, outcome.failure)
            self._context.emit(summary)

    def _plan_end(self, group: Generation, why: str, joiners: int = 0) -> None:
        cause = f"nobody failed, but the group forms again {why}"
        planned = pb.Failure(cause=cause, is_planned=True, no_culprit=True, joiners=joiners)
        self._wind_down(group, pb.Down(failure=planned))

    def _wind_down(self, group: Generation, outcome: pb.Down) -> None:
        wind_down = group.begin_wind_down(outcome)
        self._context.save(KEY, self._encode)
        if not wind_down.is_over:
            self._context.emit(WindingDown(wind_down.why))

    def _blame(self, group: Generation, failure: pb.Failure) -> None:
        group.review.conclude()
        self.failure, self.last_stacks = failure, stacks.grouped(group.inquiry.look)
        failure.role = "" if failure.no_culprit else group.seats.role(failure.rank)
        group.readings.add_to(failure, group.seats.owner_of[failure.rank])
        fault, standing = _fault(group, failure, self._context.now, self.formed_at), self._standing()
        decision, history = policy.after_failure(self._rules, self.history, standing, fault)
        policy.annotate(failure, self.history, history, standing, fault)
        failure.generation, failure.time = self.generation, self._context.now
        failure.restarting = decision.action is not Action.GIVE_UP and not (self.is_closed or self.warnings.fatal)
        self._context.emit(Blamed(failure, ends_loop=decision.reason is Reason.TOO_MANY_REPEATS))
        self._remember(history)
        if failure.restarting:
            self._form_again(group, failure, decision)
        elif not self.warnings.fatal:
            self.planned_end = None
            self._end(pb.Down(failure=failure))

    def _remember(self, history: journal.History) -> None:
        before, after = self._lobby.excluded, {one.host: one.why for one in history.excluded}
        self.history = history
        self._context.save(KEY, self._encode)
        for host in sorted(before.keys() ^ after.keys()):
            self._context.emit(Excluded(host, after[host]) if host in after else Readmitted(host))
        self._lobby.exclude(after)

    def _form_again(self, group: Generation, cause: pb.Failure, decision: Decision | None) -> None:
        cause.restarting, cause.generation, cause.time = True, self.generation, self._context.now
        self.planned_end, self._recovering_from = (cause, None) if cause.is_planned else (None, cause)
        self._context.emit(Restarting(cause, decision, self.history.restarts, self._rules.max_restarts))
        self.tell_outcome(group.present, pb.Down(failure=cause))
        self._leavers.retired.update((member.id, member) for member in group.present if member.dropped_at is None)
        self._fences.await_kills(group.seats.owners)
        returning = [owner for owner in group.seats.owners if self._is_expected_back(owner)]
        self.reached = group.review.reached()
        group.end()
        group.discard()
        self.earlier_ranks = {owner.join.task_id: owner.rank for owner in group.seats.owners if owner.join.task_id}
        self.group, self._lobby.restart_is_near = None, False
        self.generation += 1
        pause, survivors = decision.pause if decision else 0, {owner.id: owner.weight for owner in returning}
        self.reforming = journal.Reforming(
            not_before=self._context.now + pause, pause=pause, survivors=survivors, grace=longest_grace(returning)
        )
        self._context.save(KEY, self._encode)
        # A last call is for whoever may still come. That is nobody after our own decision, or if they can join later.
        is_settled = decision is None or decision.action is Action.EXCLUDE or self._rules.grow
        self.open_lobby(has_last_call=not is_settled)

    def _is_expected_back(self, owner: Member) -> bool:
        if owner.id not in self._leavers.retired or owner.departs or owner.join.machine in self._lobby.excluded:
            return False
        return owner.is_launcher or owner.seats != [Seat.FAILED]

    def _end(self, ending: pb.Down) -> None:
        if self.group:
            self.group.review.conclude()
        self.ending = ending
        self._context.save(KEY, self._encode)
        self._context.emit(Ended(ending))
        unranked = self._lobby.close(succeeded=self.phase is Phase.FINISHED)
        self._context.send(unranked, ending)
        present = self.group.present if self.group else []
        if self.group:
            self.group.end()
        self.tell_outcome(present, ending)
        connected = [member for member in present if member.dropped_at is None and member.has_stream]
        self._leavers.drain(connected, has_finished=self.phase is Phase.FINISHED)

    def _standing(self) -> Standing:
        group, lobby = self.group, self._lobby
        seats: Counter[str] = Counter()
        owners = group.seats.owners if group else lobby.seating.members.values()
        for owner in owners:
            seats[owner.join.machine] += owner.weight if owner.dropped_at is None and not owner.departs else 0
        spares = [(spare.join.machine, spare.weight) for spare in lobby.spares.members.values()]
        return Standing(seats, spares, _obstacle(group))

    def _encode(self) -> bytes:
        wind_down = self.group.wind_down if self.group and not self.ending else None
        return journal.Job(
            generation=self.generation,
            ending=self.ending,
            failure=self.failure,
            ranks=self.earlier_ranks,
            history=self.history,
            winding_down=wind_down.outcome if wind_down else None,
            planned_end=self.planned_end,
            formed_at=self.formed_at,
            is_closed=self.is_closed,
            reached=self.reached if self.reached.source else None,
            reforming=None if self.group else self.reforming,
        ).SerializeToString()


def _fault(group: Generation, failure: pb.Failure, now: float, formed_at: float) -> Fault:
    is_preempted = failure.kind == pb.KIND_PREEMPTED or group.seats.owner_of[failure.rank].departs
    is_hostless = failure.no_culprit or is_preempted or failure.waits_on_socket
    host, symptom = "" if is_hostless else failure.host, _symptom(failure)
    # A bare exit status says too little: a peer's death may have caused it.
    is_telling = bool(failure.traceback) and not consequences.is_one(failure.consequence)
    is_examined = failure.kind in kinds.OF_MACHINES
    alike = {other.failure.host for other in group.suspects.by_rank.values() if _symptom(other.failure) == symptom}
    is_shared = (is_telling or is_examined) and bool(alike - {failure.host})
    others = group.readings.of_hosts(apart_from={failure.host, *alike}) if is_examined else []
    steps = group.steps.now()
    steps.latest.age = max(steps.latest.age - (now - (failure.since or now)), 0)
    return Fault(
        host,
        failure.rank,
        symptom,
        is_shared,
        lasted=now - formed_at,
        steps=steps,
        was_starting=not steps.source and (failure.was_starting or group.seen.is_setting_up),
        is_preemption=is_preempted,
        suspicion=suspicion_of(failure, others, is_shared),
        is_own_error=failure.kind in (pb.KIND_EXCEPTION, pb.KIND_EXIT),
    )


def _recovery(group: Generation, failure: pb.Failure, now: float, formed_at: float) -> Recovered:
    times = failure.since or failure.time, failure.time, formed_at, now - group.steps.now().first.age
    return Recovered(*(max(end - start, 0) for start, end in itertools.pairwise(times)))


def _symptom(failure: pb.Failure) -> str:
    return failure.symptom or f"kind {failure.kind}"


def _obstacle(group: Generation | None) -> Reason | None:
    if group is None or group.over:
        return Reason.NOT_RUNNING
    if group.wind_down or group.inquiry.is_open:
        return Reason.BUSY
    if group.unfinished < len(group.seats) - len(group.seats.sidecars):
        return Reason.FINISHING
    return None if all(owner.has_stream for owner in group.seats.owners) else Reason.DEAF
