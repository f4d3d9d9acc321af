"""A launcher for the simulation. It drives the real session and the real `Ending`, as the supervisor does."""

import math

from support.simulated_members import Member, Worker
from tracker.agent import ending_events as events
from tracker.agent.ending import Ending, Phase
from tracker.agent.proxy.session import ProxySession
from tracker_proto.seats import seat_ticket
from tracker_proto.v1 import tracker_pb2 as pb
from worker._client.session import Session, State

_TICK = 0.25


class Launcher(Member):
    make_child = Worker

    def __init__(self, world, task_id, seats, **fields):
        super().__init__(world, task_id, role=pb.Join.LAUNCHER, seats=seats, **fields)
        self.children, self.ending, self.was_signalled, self.has_frozen = [], None, False, False
        self.make_session = ProxySession if world.agents_speak else Session
        self._speak_at, self._suspended_seconds, self._reaped = math.inf, 0.0, set()

    def successor(self):
        return Launcher(self.world, self.join.task_id, self.join.seats)

    def is_working(self):
        return any(child.is_working() for child in self.children)

    def begin(self):
        policy = self.world.random.choice(["auto", "kill"]) if self.join.kills_after else "continue"
        self.ending = Ending(events.Terms.of(self.session, False, policy))
        for rank in range(self.seat.rank, self.seat.rank + self.join.seats):
            child = self.make_child(self.world, "", self, role=pb.Join.CHILD, ticket=seat_ticket(self.id, rank))
            self.children.append(child)
            self.world.after(self.world.random.uniform(0, 0.5), child.start)
        self._tick_ending()

    @property
    def breaks_promise(self):
        """For when a later group forms. One that is suspended or told to go can answer for nothing."""
        is_excused = self.has_frozen or self.was_signalled or self._suspended_seconds
        return self.join.kills_after and not is_excused and any(child.alive for child in self.children)

    # ---- Faults ----

    def fail(self, cause, at_fault=True):
        """A launcher runs none of the user's code."""

    def interrupt(self):
        """Nor does it make any call."""

    def signal(self):
        if self.ending and not self.was_signalled and not self.puts_off(self.signal):
            self.at_fault = self.was_signalled = True
            self._handle(events.GotSignal(15))

    def suspend(self, seconds):
        if self.ending and self.frozen_until <= self.world.now:
            self.at_fault, self.frozen_until = True, self.world.now + seconds
            self._suspended_seconds += seconds
            self.ending.handle(events.Suspended(seconds), self.frozen_until - self._suspended_seconds)
            if seconds > (heartbeat := self.world.rules.heartbeat_timeout):  # It answers no ping.
                self.world.after(heartbeat, self.world.network.cut, self.stream)

    def end(self, status):
        super().end(status)
        self._kill_children()

    # ---- As tracker/agent/supervisor.py ----

    def child_exited(self, child, status):
        if not self.puts_off(self.child_exited, child, status):
            self._reaped.add(seat := self.children.index(child))
            report = pb.Exit(cause=f"status {status}" if status else "", status=status)
            self._handle(events.Exited(seat, report, self.world.now - (child.failed_at or self.world.now)))
            self._changed()

    def _tick_ending(self):
        if self.alive and not self.leaving and not self.puts_off(self._tick_ending):
            self._changed()
            self.world.after(_TICK, self._tick_ending)

    def _changed(self):
        if not self.alive or self.puts_off(self._changed):
            return
        if not self.ending:
            super()._changed()
        elif not self.leaving:
            left = set(range(self.join.seats)) - self._reaped
            self._handle(events.Heard.of(self.session, False, self.world.now))
            self._handle(events.Counted(left, left))
        if self.alive and self.leaving and self.session.state is State.CLOSED:
            self.end(0)

    def _handle(self, event):
        world = self.world
        if not self.alive or self.leaving:
            return
        for action in self.ending.handle(event, world.now - self._suspended_seconds):
            world.note(self.id, "does", action)
            self._perform(action)
            world.seen |= {"FINISHING"} if isinstance(action, events.LetGo) else set()  # It passes within one event.
        world.seen.add(self.ending.phase.name)
        if self.ending.phase is Phase.OVER:
            self.at_fault |= not self.session.outcome  # One that gives up on the tracker looks dead.
            if self.ending.rejoins:
                world.after(world.random.random(), self.successor().start)
            elif self.ending.exit_status == 0 and not self.was_signalled:
                assert all(child.has_finished for child in self.children), "a launcher exited 0 in mid-job"
            self.leave()

    def _perform(self, action):
        world = self.world
        match action:
            case events.Terminate():
                for child in self.children:
                    world.after(world.random.choice([0, 0.1, self.join.grace]), self._save_and_end, child)
            case events.Kill():
                self.at_fault |= not (self.session.outcome or self.session.wind_down)
                self._kill_children()
            case events.Freeze() | events.Thaw():
                self.has_frozen = isinstance(action, events.Freeze)
                if not self.has_frozen:
                    world.check_save(self.seat.generation)
            case events.AskGrace():
                self.apply(self.session.ask_grace)
            case events.Depart(report):
                self.apply(self.session.depart, report)
            case events.Report(seat, report, age):
                report.seat, report.time = seat, world.now - age
                self.apply(self.session.report, report, world.now - age)
            case events.TellOutcome(outcome) if outcome.HasField("failure"):
                world.check_cause(self.seat, outcome.failure)

    def _save_and_end(self, child):
        if self.world.now < self.frozen_until:  # So is the whole machine.
            self.world.at(self.frozen_until + 0.5, self._save_and_end, child)
        elif child.alive:
            if not self.was_signalled:  # A launcher that is told to go lets its children save, whatever it knows.
                self.world.check_save(self.seat.generation)
            child.end(0)

    def _kill_children(self):
        for child in self.children:
            if child.alive:
                self.world.blame_is_unknowable |= child.has_failed and not self.session.outcome
                child.end(-9)

    # ---- As tracker/agent/proxy/server.py ----

    def admit(self, child):
        if self.alive and child.alive and not self.puts_off(self.admit, child):
            join = pb.Up.FromString(child.session.opening("127.0.0.1", self.world.now)).join
            if refusal := self.session.refusal_of(join):
                child.hear(pb.Down(welcome=self.session.welcome))
                child.hear(pb.Down(refusal=refusal))
            else:
                self.apply(self.session.child_joined, self.children.index(child), join)

    def hear_child(self, child, message):
        if not message.HasField("seen"):
            self.apply(self.session.child_said, self.children.index(child), message)
            self._schedule()

    def _schedule(self):
        if self.alive and self.session.flush_at < self._speak_at:
            self._speak_at = self.session.flush_at
            self.world.after(max(self._speak_at - self.world.now, 0) + 0.001, self._speak)

    def _speak(self):
        if self.puts_off(self._speak):
            return
        self._speak_at = math.inf
        self.apply(self.session.flush)
        self._schedule()

    def lose_child(self, child):
        self.apply(self.session.child_dropped, self.children.index(child))
