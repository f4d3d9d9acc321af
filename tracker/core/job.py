"""A job's life: forming, running, then finished or failed; or forming again.

forming ──► running ──► finished
   ▲ │         │
   │ └─────────┼──────► failed      timed out, stopped, or no restarts left
   └───────────┘                    a failure with restarts left, growth, or an operator's wish
"""

import enum

from tracker.core import standing
from tracker.core.forming import admission
from tracker.core.forming.lobby import Lobby
from tracker.core.generation import Generation
from tracker.core.healing import policy
from tracker.core.healing.fences import Fences
from tracker.core.healing.leavers import Leavers
from tracker.core.model.context import Context
from tracker.core.model.decisions import Action, Decision, Reason
from tracker.core.model.events import (
    Began,
    Blamed,
    Declined,
    Dropped,
    Ended,
    Event,
    Excluded,
    Formed,
    Intervened,
    Joined,
    Logged,
    NotGrowing,
    Paused,
    Readmitted,
    Received,
    Restarting,
    Step,
    Stop,
    WindingDown,
)
from tracker.core.model.member import Member, Seat
from tracker.core.model.rules import Rules
from tracker_proto.errors import ProtocolError
from tracker_proto.v1 import journal_pb2 as journal
from tracker_proto.v1 import tracker_pb2 as pb

KEY = "job"
_OF_WORKERS, _OF_SPEAKING_LAUNCHERS = ("enter", "call"), ("arrivals", "visit", "call")
_GOODBYE = pb.Down(goodbye=pb.Empty())


class Phase(enum.Enum):
    FORMING = "forming"
    RUNNING = "running"
    FINISHED = "finished"
    FAILED = "failed"


class Job:
    """Made by `recovery.restore`. Outside the core, use only `handle` and `queries`."""

    def __init__(self, rules: Rules, now: float, *, journalled: bool = False) -> None:
        self.rules = rules
        self.context = Context(now, journalled)
        self.lobby = Lobby(self.context, rules)
        self.leavers = Leavers(self.context)
        self.generation = 0
        self.group: Generation | None = None
        self.formed_at = now
        self.history = journal.History()
        self.failure: pb.Failure | None = None
        self.planned_end: pb.Failure | None = None
        """Of the last generation, if nobody failed in it."""
        self.last_stacks: list[pb.StackGroup] = []
        """Of those that outlived the latest failure."""
        self.ending: pb.Down | None = None
        self.is_closed = False
        """To joiners."""
        self.earlier_ranks: dict[str, int] = {}
        self._fences = Fences(self.context, rules)

    @property
    def phase(self) -> Phase:
        if self.ending:
            return Phase.FINISHED if self.ending.HasField("finished") else Phase.FAILED
        return Phase.RUNNING if self.group else Phase.FORMING

    def seated(self, member_id: str) -> Member | None:
        return self.group.members.get(member_id) if self.group else None

    def sender(self, member_id: str) -> Member | None:
        """Whoever may send log lines."""
        return self.seated(member_id) or self.leavers.retired.get(member_id)

    def handle(self, event: Event, now: float) -> Step:
        """Raises ProtocolError for a message that its sender may not send now, which then has changed nothing."""
        while self.context.run_next_timer(now - event.seconds if isinstance(event, Paused) else now):
            self._advance_phase()
        match event:
            case Received():
                self._receive(event.member, event.message)
            case Joined(join, origin):
                self._join(Member(join.incarnation, join, origin))
            case Dropped(member_id):
                self._drop(member_id)
            case Logged(member_id, lines, sender) if self.group and self.seated(member_id):
                self.group.logged(sender or member_id, lines)
            case Paused(seconds):
                self.context.pause(seconds)
            case Stop(how, is_planned) if not self.ending:
                self._stop(pb.Down(stopped=how), is_planned)
            case Stop() if self.phase is Phase.FINISHED:
                self.leavers.give_up()
            case Began() if self.lobby.forming:
                self.lobby.start_deadline()
            case Intervened(wish) if wish.HasField("close"):
                self.is_closed = True
                self.context.save(KEY, self._encode)
                self.lobby.dismiss_spares(are_unneeded=True)
            case Intervened():
                self._intervene(self.decide(event))
            case Declined(join) if not self.ending:
                self._fences.lower(join.previous)
                self.lobby.do_without(event)
        self._advance_phase()
        return self.context.take_step()

    def seat(self, owners: list[Member]) -> Generation:
        self.group = Generation(self.context, self.rules, self.generation, self.history.restarts, owners)
        self.lobby.may_restart = self.history.restarts < self.rules.max_restarts
        return self.group

    def decide(self, event: Intervened) -> Decision:
        """Changes nothing."""
        now, wish = standing.of(self.lobby, self.group), event.wish
        if wish.HasField("close"):
            return Decision(Action.KEEP, Reason.ASKED)
        if self.ending:
            return Decision(Action.REFUSE, Reason.NOT_RUNNING)
        asker = f"`tracker {'restart' if wish.HasField('restart') else 'exclude'}` from {event.origin}"
        if wish.HasField("exclude"):
            return policy.on_exclude(self.rules, self.history, now, wish.exclude, asker)
        if wish.HasField("readmit"):
            return policy.on_readmit(self.history, wish.readmit, asker)
        return policy.on_restart(now, asker)

    # ---- What members say ----

    def _join(self, joiner: Member) -> None:
        if self.lobby.find(joiner.id):
            return
        if self.group and (member := self.seated(joiner.id)):
            self.group.resume(member)
            if self.ending:
                self._tell([member], self.ending)
        elif joiner.join.HasField("generation"):
            if (end := self.planned_end or self.failure) and joiner.join.generation < self.generation:
                self.context.send([joiner], pb.Down(failure=end))
            elif self.ending and self.ending.HasField("stopped"):  # A journal that is behind has lost its seat too.
                self.context.send([joiner], self.ending)
            if joiner.id not in self.leavers.retired:
                self.context.send([joiner], _GOODBYE)
        elif self.ending or (not self.group if joiner.is_child else self.is_closed):
            self.lobby.refuse(joiner, admission.finished())
        elif not (joiner.is_child and self.group):
            self.leavers.retired.pop(joiner.id, None)  # It never heard its assignment, so it starts over.
            self._fences.lower(joiner.id)
            self._fences.lower(joiner.join.previous)
            self.lobby.enter(joiner)
        elif refusal := self.group.attach(joiner):
            self.lobby.refuse(joiner, refusal)

    def _receive(self, member_id: str, message: pb.Up) -> None:
        kind = message.WhichOneof("kind")
        member = self.seated(member_id)
        if kind == "leave":
            self._leave(member_id)
        elif kind == "ask_grace":
            self._grant_grace(member_id)
        elif member is None or self.group is None:
            if self.lobby.find(member_id) and kind not in ("exit", "seen", "depart"):
                raise ProtocolError(f"{kind} came before the assignment")
        elif kind == "seen":
            self.group.seen.hear(member, message.seen)
        elif kind == "exit":
            if message.exit.seat >= member.join.seats:
                raise ProtocolError(f"seat {message.exit.seat} is not this member's")
            self.group.exit(member, message.exit)
        elif kind == "depart" and member.is_launcher:
            self._depart(self.group, member, message.depart)
        elif kind not in (_OF_SPEAKING_LAUNCHERS if member.is_launcher else _OF_WORKERS) or member.left:
            raise ProtocolError(f"{kind or 'an empty message'} is not expected from this member now")
        elif not self.ending:
            self.group.hear(member, kind, message)

    def _grant_grace(self, member_id: str) -> None:
        member = self.sender(member_id)
        is_latest = self.seated(member_id) or (member and not self.group and member.generation == self.generation - 1)
        if member and is_latest:
            self._fences.grant_grace(member)
        self.context.send_to([member_id], pb.Down(grace=bool(is_latest)))

    def _depart(self, group: Generation, launcher: Member, report: pb.Exit) -> None:
        if self.ending or not (ranks := group.seats.undecided(launcher)):
            return
        group.depart(launcher)
        self._fences.grant_grace(launcher)
        if not (group.wind_down or group.inquiry.is_open):
            failure = pb.Failure(rank=ranks[0], host=launcher.join.machine, cause=report.cause, status=report.status)
            failure.since = self.context.now
            self._wind_down(group, pb.Down(failure=failure))

    def _leave(self, member_id: str) -> None:
        if waiting := self.lobby.find(member_id):
            self.lobby.withdraw(waiting)
        elif self.group and (member := self.seated(member_id)):
            self.group.leave(member)
        self.context.send_to([member_id], _GOODBYE)
        self._fences.lower(member_id)
        self.leavers.left(member_id)

    def _drop(self, member_id: str) -> None:
        if waiting := self.lobby.find(member_id):
            self.lobby.withdraw(waiting)
        elif self.group and (member := self.seated(member_id)):
            self.group.dropped(member)
            if self.ending:
                self.leavers.await_return(member)
        if member_id in self.leavers.retired:
            self.leavers.left(member_id)

    # ---- From one phase to the next ----

    def _advance_phase(self) -> None:
        """After every event and timer. The lobby and the generation only record what they have come to."""
        lobby = self.lobby
        if self.group and not self.ending:
            self._advance_group(self.group)
        if self.ending:
            return
        lobby.hold(bool(self._fences))
        if owners := lobby.formed:  # Spares can fill a group in the instant of a restart.
            lobby.formed, self.formed_at = None, self.context.now
            self.context.save(KEY, self._encode)
            (formed := self.seat(owners)).start()
            hosts = [(owner.join.machine, owner.ranks) for owner in formed.seats.owners]
            self.context.emit(Formed(len(formed.seats), self.generation, self.context.now - lobby.opened_at, hosts))
        elif lobby.timed_out:
            self._end(pb.Down(join_timeout=lobby.timed_out))
        group = self.group
        lobby.restart_is_near = group is not None and bool(group.wind_down or (group.in_doubt and lobby.may_restart))

    def _advance_group(self, group: Generation) -> None:
        group.release_store_calls()
        if verdict := group.verdict():
            self._blame(group, verdict)
            return
        if not group.unfinished:
            self._end(pb.Down(finished=pb.Empty()))
            return
        if self.lobby.is_due_to_grow and not group.in_doubt and (seats := self.lobby.take_growth()):
            decision = policy.on_joiners(standing.of(self.lobby, group), seats)
            if decision.action is Action.FORM_AGAIN:
                self._plan_end(group, decision.why, seats)
            elif not group.wind_down:
                self.context.emit(NotGrowing(decision.why))
        if group.wind_down and group.wind_down.is_over:
            outcome, summary = group.wind_down.outcome, group.wind_down.close()
            if outcome.HasField("stopped"):
                self._end(outcome)
            elif outcome.failure.is_planned:
                self._form_again(group, outcome.failure, None)
            else:
                self._blame(group, outcome.failure)
            self.context.emit(summary)

    def _stop(self, outcome: pb.Down, is_planned: bool) -> None:
        group = self.group
        if not (is_planned and group) or group.inquiry.is_open:
            self._end(outcome)
        elif not group.wind_down:
            self._wind_down(group, outcome)
        elif not group.wind_down.outcome.HasField("stopped"):
            group.wind_down.outcome = outcome
            self.context.save(KEY, self._encode)

    def _intervene(self, decision: Decision) -> None:
        self._remember(policy.applied(decision, self.history))
        if not (group := self.group):
            return
        if decision.action is Action.FORM_AGAIN:
            self._plan_end(group, decision.why)
        elif decision.action is Action.EXCLUDE and decision.host in standing.of(self.lobby, group).seats:
            self._plan_end(group, f"without {decision.host}, {decision.why}")

    def _plan_end(self, group: Generation, why: str, joiners: int = 0) -> None:
        cause = f"nobody failed, but the group forms again {why}"
        planned = pb.Failure(cause=cause, is_planned=True, no_culprit=True, joiners=joiners)
        self._wind_down(group, pb.Down(failure=planned))

    def _wind_down(self, group: Generation, outcome: pb.Down) -> None:
        wind_down = group.begin_wind_down(outcome)
        self.context.save(KEY, self._encode)
        if not wind_down.is_over:
            self.context.emit(WindingDown(wind_down.why))

    def _blame(self, group: Generation, failure: pb.Failure) -> None:
        self.failure, self.last_stacks = failure, group.inquiry.look.stack_groups()
        fault = standing.fault(group, failure, self.context.now - self.formed_at)
        decision, history = policy.after_failure(self.rules, self.history, standing.of(self.lobby, group), fault)
        failure.generation, failure.time = self.generation, self.context.now
        failure.restarting = decision.action is not Action.GIVE_UP and not self.is_closed
        self.context.emit(Blamed(failure))
        self._remember(history)
        if failure.restarting:
            self._form_again(group, failure, decision)
        else:
            self.planned_end = None
            self._end(pb.Down(failure=failure))

    def _remember(self, history: journal.History) -> None:
        before, after = self.lobby.excluded, {one.host: one.why for one in history.excluded}
        self.history = history
        self.context.save(KEY, self._encode)
        for host in sorted(before.keys() ^ after.keys()):
            self.context.emit(Excluded(host, after[host]) if host in after else Readmitted(host))
        self.lobby.exclude(after)

    def _form_again(self, group: Generation, cause: pb.Failure, decision: Decision | None) -> None:
        cause.restarting, cause.generation, cause.time = True, self.generation, self.context.now
        self.planned_end = cause if cause.is_planned else None
        self.context.emit(Restarting(cause, decision, self.history.restarts, self.rules.max_restarts))
        present = [member for member in group.members.values() if not member.left]
        self._tell(present, pb.Down(failure=cause))
        self.leavers.retired.update((member.id, member) for member in present if member.dropped_at is None)
        self._fences.await_kills(group.seats.owners)
        returning = [owner for owner in group.seats.owners if self._is_expected_back(owner)]
        group.end()
        group.discard()
        self.earlier_ranks = {owner.join.task_id: owner.rank for owner in group.seats.owners if owner.join.task_id}
        self.group, self.lobby.restart_is_near = None, False
        self.generation += 1
        self.context.save(KEY, self._encode)
        # A last call is for whoever may still come. That is nobody after our own decision, or if they can join later.
        is_settled = decision is None or decision.action is Action.EXCLUDE or self.rules.grow
        self.lobby.hold(bool(self._fences))
        self.lobby.open(self.earlier_ranks, returning, decision.pause if decision else 0, has_last_call=not is_settled)

    def _is_expected_back(self, owner: Member) -> bool:
        if owner.id not in self.leavers.retired or owner.departs or owner.join.machine in self.lobby.excluded:
            return False
        return owner.is_launcher or owner.seats != [Seat.FAILED]

    def _end(self, ending: pb.Down) -> None:
        self.ending = ending
        self.context.save(KEY, self._encode)
        self.context.emit(Ended(ending))
        unranked = self.lobby.close(succeeded=self.phase is Phase.FINISHED)
        self.context.send(unranked, ending)
        present = [member for member in self.group.members.values() if not member.left] if self.group else []
        if self.group:
            self.group.end()
        self._tell(present, ending)
        connected = [member for member in present if member.dropped_at is None and member.has_stream]
        if self.phase is Phase.FINISHED:
            self.leavers.drain_finished(connected)
        else:
            self.leavers.drain(connected)

    def _tell(self, members: list[Member], outcome: pb.Down) -> None:
        finished = outcome.HasField("finished")
        self.context.send((member for member in members if member.is_launcher or not finished), outcome)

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
        ).SerializeToString()
