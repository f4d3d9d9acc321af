"""The way into the core. It hands each event to the part that it concerns: the lobby, the group or the lifecycle."""

from collections.abc import Iterable

from tracker.core.forming import admission
from tracker.core.forming.lobby import Lobby
from tracker.core.generation import Generation
from tracker.core.healing.fences import Fences
from tracker.core.healing.leavers import Leavers
from tracker.core.lifecycle import Lifecycle, Phase
from tracker.core.model import events
from tracker.core.model.context import Context
from tracker.core.model.member import Member
from tracker.core.model.notices import StacksTaken
from tracker.core.model.rules import Rules
from tracker.core.progress.count import Reading
from tracker.core.progress.warnings import Warnings
from tracker_proto.errors import ProtocolError
from tracker_proto.v1 import tracker_pb2 as pb

_OF_WORKERS, _OF_SPEAKING_LAUNCHERS = ("enter", "call"), ("arrivals", "visit", "call")
_GOODBYE = pb.Down(goodbye=pb.Empty())


class Job:
    """Made by `recovery.restore`. Outside the core, use only `handle` and `queries`."""

    def __init__(self, rules: Rules, now: float, *, journalled: bool = False) -> None:
        self.context = Context(now, journalled)
        warnings = Warnings(self.context, rules.stop_on)
        self.lobby = Lobby(self.context, rules, warnings, self._is_present)
        self.leavers = Leavers(self.context)
        self.fences = Fences(self.context, rules)
        self.life = Lifecycle(self.context, rules, self.lobby, self.leavers, self.fences, warnings)

    @property
    def group(self) -> Generation | None:
        return self.life.group

    @property
    def ending(self) -> pb.Down | None:
        return self.life.ending

    @property
    def phase(self) -> Phase:
        return self.life.phase

    def seated(self, member_id: str) -> Member | None:
        return self.group.members.get(member_id) if self.group else None

    def sender(self, member_id: str) -> Member | None:
        """Finds a member that may send log lines: one of the group, or one that has yet to leave an earlier group."""
        return self.seated(member_id) or self.leavers.retired.get(member_id)

    def handle(self, event: events.Event, now: float) -> events.Effects:
        """Raises ProtocolError for a message that its sender may not send now, which then has changed nothing."""
        while self.context.run_next_timer(now - event.seconds if isinstance(event, events.Paused) else now):
            self.life.advance()
        match event:
            case events.Received():
                self._receive(event.member, event.message)
            case events.Joined(join, origin):
                self._join(Member(join.incarnation, join, origin))
            case events.Dropped(member_id):
                self._drop(member_id)
            case events.Logged(member_id, lines, sender) if self.group and self.seated(member_id):
                self.group.logged(sender or member_id, lines)
            case events.LoggedSteps() if self.group and self.seated(event.member) and not self.ending:
                readings = [Reading(step, total, losses=losses) for step, total, losses in event.steps]
                self._warn(self.group.steps.hear_logged(event.rank, event.host, readings), event.host)
            case events.Advised(warning, host):
                self._warn([warning], host)
            case events.HeldBack() if self.group:
                self.group.watch.excuse()
            case events.Debugged() if self.group:
                self.group.watch.stand()
                self.group.pacing.excuse()
            case events.Paused(seconds):
                self.context.pause(seconds)
            case events.Stop(how, is_planned) if not self.ending:
                self.life.stop(pb.Down(stopped=how), is_planned)
            case events.Stop(_, False):
                self.leavers.give_up()
            case events.Began() if self.lobby.forming:
                self.lobby.start_deadline()
            case events.Intervened(wish) if wish.HasField("close"):
                self.life.close()
            case events.Intervened():
                self.life.intervene(event)
            case events.StacksWanted():
                self._take_stacks(event)
            case events.Prepared(join, origin, seconds) if not (self.ending or self.life.is_closed):
                self.fences.lower(join.previous)
                if not self.sender(join.incarnation):
                    self.lobby.prepare(Member(join.incarnation, join, origin), seconds)
            case events.Declined(join) if not self.ending:
                self.fences.lower(join.previous)
                self.lobby.do_without(event)
        self.life.advance()
        return self.context.take_effects()

    def _is_present(self, member: Member) -> bool:
        if self.seated(member.id):
            return member.dropped_at is None and not member.left
        return self.lobby.find(member.id) is not None

    def _warn(self, warnings: Iterable[pb.Warning], host: str) -> None:
        if not self.ending:
            for warning in warnings:
                self.life.warnings.hear(warning, host, self.life.generation)

    def _join(self, joiner: Member) -> None:
        if self.lobby.find(joiner.id):
            return
        if self.group and (member := self.seated(joiner.id)):
            self.group.resume(member)
            if self.ending:
                self.life.tell_outcome([member], self.ending)
        elif joiner.join.HasField("generation"):
            if (end := self.life.planned_end or self.life.failure) and joiner.join.generation < self.life.generation:
                self.context.send([joiner], pb.Down(failure=end))
            elif self.ending and self.ending.HasField("stopped"):  # A journal that is behind has lost its seat too.
                self.context.send([joiner], self.ending)
            if joiner.id not in self.leavers.retired:
                self.context.send([joiner], _GOODBYE)
        elif self.ending or (not self.group if joiner.is_child else self.life.is_closed):
            self.lobby.refuse(joiner, admission.finished())
        elif not (joiner.is_child and self.group):
            self.leavers.retired.pop(joiner.id, None)  # It never heard its assignment, so it starts over.
            self.fences.lower(joiner.id)
            self.fences.lower(joiner.join.previous)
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
        elif kind == "checked":
            if self.lobby.preflight and (launcher := member or self.lobby.find(member_id)):
                self.lobby.preflight.hear(launcher, message.checked)
        elif member is None or self.group is None:
            if self.lobby.find(member_id) and kind not in ("exit", "seen", "depart"):
                raise ProtocolError(f"{kind} came before the assignment")
        elif kind == "seen":
            self.group.hear_seen(member, message.seen)
            self._warn(message.seen.warnings, member.join.machine)
        elif kind == "exit":
            self.group.exit(member, message.exit)
        elif kind == "depart" and member.is_launcher:
            self.life.depart(self.group, member, message.depart)
        elif kind not in (_OF_SPEAKING_LAUNCHERS if member.is_launcher else _OF_WORKERS) or member.left:
            raise ProtocolError(f"{kind or 'an empty message'} is not expected from this member now")
        elif not self.ending:
            self.group.hear(member, kind, message)

    def _grant_grace(self, member_id: str) -> None:
        member = self.sender(member_id)
        is_latest = self.seated(member_id) or (
            member and not self.group and member.generation == self.life.generation - 1
        )
        if member and is_latest:
            self.fences.grant_grace(member)
        self.context.send_to([member_id], pb.Down(grace=bool(is_latest)))

    def _leave(self, member_id: str) -> None:
        if waiting := self.lobby.find(member_id):
            self.lobby.withdraw(waiting)
        elif self.group and (member := self.seated(member_id)):
            self.group.leave(member)
        self.context.send_to([member_id], _GOODBYE)
        self.fences.lower(member_id)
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

    def _take_stacks(self, wanted: events.StacksWanted) -> None:
        if wanted.profile_seconds and (self.ending or not self.group):
            raise ProtocolError("no group is running, so there is nothing to profile; see `tracker status`")
        if (self.ending or not self.group) and (last := self.life.last_stacks):
            ranks = set(wanted.ranks)
            groups = [group for group in last if not ranks or not ranks.isdisjoint(group.ranks)]
            self.context.emit(StacksTaken(wanted.asker, groups))
        elif self.group:
            self.group.take_stacks(wanted)
        else:
            raise ProtocolError("no group has formed yet; `tracker status` shows who is missing")
