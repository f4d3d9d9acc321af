"""A job's life: forming, running, then finished or failed; or forming again, while restarts are left.

forming ──► running ──► finished
   ▲ │         │
   │ └─────────┼──────► failed      timed out, stopped, or no restarts left
   └───────────┘                    a failure, with restarts left
"""

import enum
from collections.abc import Sequence
from functools import partial

from tracker.core import admission
from tracker.core.context import Context
from tracker.core.events import (
    Blamed,
    Drained,
    Dropped,
    Ended,
    Event,
    Formed,
    Joined,
    Logged,
    Paused,
    Received,
    Step,
    Stop,
)
from tracker.core.generation import Generation
from tracker.core.lobby import Lobby
from tracker.core.members import Member, Seat
from tracker.core.rules import Rules
from tracker_proto.errors import ProtocolError
from tracker_proto.v1 import journal_pb2 as journal
from tracker_proto.v1 import tracker_pb2 as pb

KEY = "job"
DRAIN_SECONDS = 3.0
_LONGEST_GRACE = 600.0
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
        self.generation = 0
        self.group: Generation | None = None
        self.failure: pb.Failure | None = None
        self.last_stacks: list[pb.StackGroup] = []
        """Of those that outlived the latest failure."""
        self.ending: pb.Down | None = None
        self.earlier_ranks: dict[str, int] = {}
        self._retired: dict[str, Member] = {}  # Of earlier generations, and still sending their last lines.
        self._awaited: set[str] | None = None  # After the end: who has yet to say goodbye.

    @property
    def phase(self) -> Phase:
        if self.ending:
            return Phase.FINISHED if self.ending.HasField("finished") else Phase.FAILED
        return Phase.RUNNING if self.group else Phase.FORMING

    def seated(self, member_id: str) -> Member | None:
        return self.group.members.get(member_id) if self.group else None

    def sender(self, member_id: str) -> Member | None:
        """Whoever may send log lines."""
        return self.seated(member_id) or self._retired.get(member_id)

    def begin(self, survivors: int = 0, grace: float = 0) -> None:
        self.lobby.open(self.earlier_ranks, survivors, grace)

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
            case Logged(member_id, lines) if self.group and (member := self.seated(member_id)):
                self.group.logged(member, lines)
            case Paused(seconds):
                self.context.pause(seconds)
            case Stop(how) if not self.ending:
                self._end(pb.Down(stopped=how))
            case Stop() if self.phase is Phase.FINISHED:
                self._drained()
        self._advance_phase()
        return self.context.take_step()

    def seat(self, owners: list[Member]) -> Generation:
        self.group = Generation(self.context, self.rules, self.generation, owners)
        self.lobby.may_restart = self.generation < self.rules.max_restarts
        return self.group

    def drain(self, members: Sequence[Member]) -> None:
        """Gives `members` a bounded time to hear the outcome and send their last lines."""
        self._awaited = {member.id for member in members}
        self.context.after(DRAIN_SECONDS + _grace_of(members) if members else 0, self._drained)

    def _join(self, joiner: Member) -> None:
        if self.lobby.find(joiner.id):
            return
        if self.group and (member := self.seated(joiner.id)):
            self.group.resume(member)
            if self.ending:
                self._tell([member], self.ending)
        elif joiner.join.HasField("generation"):
            if self.failure and joiner.join.generation < self.generation:
                self.context.send([joiner], pb.Down(failure=self.failure))
            elif self.ending and self.ending.HasField("stopped"):  # A journal that is behind has lost its seat too.
                self.context.send([joiner], self.ending)
            if joiner.id not in self._retired:
                self.context.send([joiner], _GOODBYE)
        elif self.ending or (joiner.is_child and not self.group):
            self.lobby.refuse(joiner, admission.finished())
        elif not (joiner.is_child and self.group):
            self._retired.pop(joiner.id, None)  # It never heard its assignment, so it starts over.
            self.lobby.enter(joiner)
        elif refusal := self.group.attach(joiner):
            self.lobby.refuse(joiner, refusal)

    def _receive(self, member_id: str, message: pb.Up) -> None:
        kind = message.WhichOneof("kind")
        member = self.seated(member_id)
        if kind == "leave":
            self._leave(member_id)
        elif member is None or self.group is None:
            if self.lobby.find(member_id) and kind not in ("exit", "seen"):
                raise ProtocolError(f"{kind} came before the assignment")
        elif kind == "seen":
            self.group.seen.hear(member, message.seen)
        elif kind == "exit":
            if message.exit.seat >= member.join.seats:
                raise ProtocolError(f"seat {message.exit.seat} is not this member's")
            self.group.exit(member, message.exit)
        elif kind not in ("enter", "call") or member.is_launcher or member.left:
            raise ProtocolError(f"{kind or 'an empty message'} is not expected from this member now")
        elif self.ending:
            return
        elif kind == "call":
            self.group.call_store(member, message.call)
        elif message.enter.root >= len(self.group.seats):
            raise ProtocolError(f"root {message.enter.root} is not a rank")
        else:
            self.group.rounds.enter(member, message.enter)

    def _leave(self, member_id: str) -> None:
        if waiting := self.lobby.find(member_id):
            self.lobby.withdraw(waiting)
        elif self.group and (member := self.seated(member_id)):
            self.group.leave(member)
        self._retired.pop(member_id, None)
        self.context.send_to([member_id], _GOODBYE)
        self._stop_awaiting(member_id)

    def _stop_awaiting(self, member_id: str) -> None:
        if self._awaited is not None:
            self._awaited.discard(member_id)
            if not self._awaited:
                self._drained()

    def _drop(self, member_id: str) -> None:
        if waiting := self.lobby.find(member_id):
            self.lobby.withdraw(waiting)
        elif self.group and (member := self.seated(member_id)):
            self.group.dropped(member)
            if self.ending:
                self.context.after(DRAIN_SECONDS, partial(self._stop_awaiting_if_gone, member))
        if self._retired.pop(member_id, None):
            self._stop_awaiting(member_id)

    def _stop_awaiting_if_gone(self, member: Member) -> None:
        if member.dropped_at is not None:
            self._stop_awaiting(member.id)

    def _advance_phase(self) -> None:
        """After every event and timer. The lobby and the generation only record what they have come to."""
        lobby, group = self.lobby, self.group
        if self.ending:
            return
        if group:
            group.release_store_calls()
        if group and (verdict := group.verdict()):
            self._blame(group, verdict)
        elif group and not group.unfinished:
            self._end(pb.Down(finished=pb.Empty()))
        if owners := lobby.formed:  # Spares can fill a group in the instant of a restart.
            lobby.formed = None
            self.seat(owners).start()
            size = sum(owner.join.seats for owner in owners)
            self.context.emit(Formed(size, self.generation, self.context.now - lobby.opened_at))
        elif lobby.timed_out:
            self._end(pb.Down(join_timeout=lobby.timed_out))
        lobby.group_in_doubt = self.group is not None and self.group.in_doubt

    def _blame(self, group: Generation, failure: pb.Failure) -> None:
        self.failure, self.last_stacks = failure, group.inquiry.look.stack_groups()
        failure.restarting = self.lobby.may_restart
        self.context.emit(Blamed(failure))
        if failure.restarting:
            self._restart(group, failure)
        else:
            self._end(pb.Down(failure=failure))

    def _restart(self, group: Generation, failure: pb.Failure) -> None:
        present = [member for member in group.members.values() if not member.left]
        self._tell(present, pb.Down(failure=failure))
        self._retired.update((member.id, member) for member in present if member.dropped_at is None)
        returning = [owner for owner in group.seats.owners if owner.id in self._retired]
        survivors = sum(owner.join.seats for owner in returning if owner.is_launcher or owner.seats != [Seat.FAILED])
        group.end()
        group.discard()
        self.earlier_ranks = {owner.join.task_id: owner.rank for owner in group.seats.owners if owner.join.task_id}
        self.group, self.lobby.group_in_doubt = None, False
        self.generation += 1
        self.context.save(KEY, self._encode)
        self.begin(survivors, _grace_of(returning))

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
        if self.phase is not Phase.FINISHED:
            self.drain(connected)
        elif senders := {member.id for member in (*connected, *self._retired.values()) if member.is_launcher}:
            self._awaited = senders  # For as long as they stay connected: a finished job loses no line.
        else:
            self.drain([])

    def _tell(self, members: list[Member], outcome: pb.Down) -> None:
        finished = outcome.HasField("finished")
        self.context.send((member for member in members if member.is_launcher or not finished), outcome)

    def _drained(self) -> None:
        if self._awaited is not None:
            self._awaited = None
            self.context.emit(Drained())

    def _encode(self) -> bytes:
        saved = journal.Job(
            generation=self.generation, ending=self.ending, failure=self.failure, ranks=self.earlier_ranks
        )
        return saved.SerializeToString()


def _grace_of(members: Sequence[Member]) -> float:
    """How long the launchers among them may take to end their children."""
    return max((min(member.join.grace, _LONGEST_GRACE) for member in members if member.join.grace > 0), default=0)
