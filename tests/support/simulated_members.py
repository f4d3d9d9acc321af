"""Workers for the simulation. Each drives a real session, as worker/_client/link.py does with threads."""

import math

from tracker_proto.errors import PeerFailed, TrackerError, TrackerLost, WaitTimeout
from tracker_proto.v1 import tracker_pb2 as pb
from worker._client import actions
from worker._client.requests import grace_for
from worker._client.retry import Retry
from worker._client.session import Session, State, Timeouts


class Interrupted(Exception):
    """What a signal handler raises."""


_LOCAL_DELAY = 0.0001


class Member:
    make_session = Session

    def __init__(self, world, task_id, parent=None, **fields):
        self.world, self.parent = world, parent
        self.id = f"m{len(world.members)}"
        self.machine = parent.machine if parent else fields.get("machine", f"host-{self.id}")
        self.join = pb.Join(
            **{"incarnation": self.id, "task_id": task_id, "machine": self.machine, "seats": 1, **fields}
        )
        self.alive, self.at_fault, self.leaving, self.failed_at = True, False, False, None
        self.session = self.stream = self.seat = None
        self.cut_off_until, self.frozen_until, self._tick_at = 0.0, 0.0, math.inf
        world.members.append(self)

    @property
    def has_failed(self):
        return self.failed_at is not None

    @property
    def agent(self):
        """The launcher that speaks for this member, if one does."""
        return self.parent if self.world.agents_speak else None

    def puts_off(self, action, *arguments):
        """Whatever a frozen process would do, it does when it wakes, in the same order."""
        if is_frozen := self.world.now < self.frozen_until:
            self.world.at(self.frozen_until, action, *arguments)
        return is_frozen

    def start(self):
        if self.alive:
            timeouts = Timeouts(form=30, connect=15, heartbeat=self.world.rules.heartbeat_timeout, reconnect=8)
            self.session = self.make_session(self.join, timeouts, Retry(draw=self.world.random.random), self.world.now)
            self.apply(self.session.start)

    def apply(self, step, *arguments):
        world = self.world
        if not self.alive or self.puts_off(self.apply, step, *arguments):
            return
        for action in step(*arguments, world.now):
            match action:
                case actions.Send(data) if self.agent:
                    world.after(_LOCAL_DELAY, self.agent.hear_child, self, pb.Up.FromString(data))
                case actions.Dial() if self.agent:
                    world.after(_LOCAL_DELAY, self.agent.admit, self)
                case actions.Tell(seats, data):
                    for seat in seats:
                        world.after(_LOCAL_DELAY, self.children[seat].hear, pb.Down.FromString(data))
                case actions.Send(data):
                    world.network.send_up(self.stream, data)
                case actions.Reply(request, answer):
                    request.answer(answer)
                case actions.Dial(pause):
                    world.after(pause, world.network.dial, self)
                case actions.Look(look):
                    world.after(0, self.apply, self.session.tell_seen, pb.Seen(request=look.request))
                case actions.Changed():
                    world.note(self.id, "is", self.session.state.name, self.session.error or "")
                    world.after(0, self._changed)
        if self.session.wake_at < self._tick_at:
            self._tick_at = self.session.wake_at
            world.after(max(self._tick_at - world.now, 0) + 0.001, self._tick, self._tick_at)

    def hear(self, down):
        if not self.alive:
            return
        if down.HasField("assignment"):
            self.world.check_seat(self, down.assignment)
        assert self.session.assignment or not down.HasField("failure"), "an outcome came before the assignment"
        self.apply(self.session.received, down)

    def report(self, since, **fields):
        self.apply(self.session.report, pb.Exit(time=since, **fields), since)

    def leave(self):
        if self.alive and not self.leaving:
            self.leaving = True
            self.apply(self.session.leave)

    def end(self, status):
        self.alive = False
        if self.stream:
            self.world.network.cut(self.stream)
        if self.agent:
            self.world.after(2 * _LOCAL_DELAY, self.agent.lose_child, self)
        if self.parent and self.parent.alive:
            self.world.after(0.05, self.parent.child_exited, self, status)

    def kill(self):
        world, was_working = self.world, self.is_working()
        # The tracker can order only what it can see: a drop that it notices, and is sure to remember.
        is_seen = self.seat and world.is_heard(self) and (self.parent is None or world.is_heard(self.parent))
        world.blame_is_unknowable |= self.has_failed
        self.at_fault = True
        self.end(-9)
        if is_seen and was_working:
            self.break_peers(0, 0.1)
        if not self.parent and world.random.random() < 0.7:  # As a scheduler would.
            world.after(world.random.uniform(0, 6), self.successor().start)

    def break_peers(self, earliest, latest):
        """Its peers' sockets break too."""
        world = self.world
        for peer in world.members:
            if peer.seat and peer.seat.generation == self.seat.generation and world.random.random() < 0.5:
                world.after(world.random.uniform(earliest, latest), peer.fail, "a peer has gone", False)

    def _tick(self, due):
        if due == self._tick_at:
            self._tick_at = math.inf
            self.apply(self.session.tick)

    def _changed(self):
        session, world = self.session, self.world
        if self.alive and session.assignment and not self.seat:
            self.seat = session.assignment
            self.begin()
        if self.alive and session.outcome and self.seat and not self.leaving:
            if isinstance(session.error, PeerFailed):
                world.check_cause(self.seat, session.outcome.failure)
                if session.error.restarting and not self.parent:
                    world.after(world.random.random(), self.successor().start)
            self.leave()
        if self.alive and session.state is State.CLOSED:
            # One that gives up on a tracker that is there all along looks dead, and may be called so.
            self.at_fault |= not self.leaving
            self.end(0 if self.leaving and not (self.has_failed or session.outcome) else 1)


class Worker(Member):
    """Runs a program, in which a call may time out or be interrupted, and is then made again."""

    def __init__(self, *arguments, **fields):
        super().__init__(*arguments, **fields)
        self._request, self.has_finished, self.hung_until = None, False, 0.0

    def successor(self):
        return Worker(self.world, self.join.task_id)

    def is_working(self):
        return self.alive and not self.leaving

    def begin(self):
        self._round, self._steps = self.seat.round, self._program(self.seat)
        self._proceed(None, None)

    def fail(self, cause, at_fault=True):
        if self.alive and self.seat and not self.leaving:
            self.at_fault |= at_fault
            self.failed_at = self.world.now
            if cause == "an injected error" and self.cut_off_until < self.world.now:
                self.break_peers(0.1, 1)
            self.report(self.failed_at, cause=cause)
            self.leave()

    def interrupt(self):
        request = self._request
        if request and request.message.call.op != pb.StoreCall.ADD:  # Nobody could tell whether an add had counted.
            self.apply(self.session.abandon, request)
            self._proceed(request, Interrupted())

    def _program(self, seat):
        ranks, following = range(seat.world_size), (seat.rank + 1) % seat.world_size
        self.world.check_total(seat, (yield from self._call("ADD", "count", amount=1)).number)
        for step in (b"a", b"b"):
            values = yield from self._collective(kind="ALLGATHER", value=b"%s%d" % (step, seat.rank))
            assert values == [b"%s%d" % (step, rank) for rank in ranks], "another round's values"
        yield from self._call("SET", f"from {seat.rank}", value=b"%d" % seat.generation)
        assert (yield from self._call("GET", f"from {following}")).value == b"%d" % seat.generation, "an old store"
        total = (yield from self._call("GET", "count")).value
        assert total == b"%d" % seat.world_size, "an add was lost or counted twice"
        yield from self._collective(name="end")

    def _timeout(self):
        return self.world.random.choice([math.inf, math.inf, 0.3, 2])

    def _call(self, op, key, **more):
        while True:
            answer = yield (
                pb.Up(call=pb.StoreCall(op=op, keys=[key], **more)),
                self._timeout() if op == "GET" else math.inf,
            )
            if isinstance(answer, TrackerLost) and op == "ADD":
                self.fail("the tracker is lost")
            elif isinstance(answer, pb.Down) and self._is_sound(answer.reply):
                return answer.reply

    def _collective(self, **fields):
        is_counted = False  # An earlier try has no timeout, so the tracker can never have withdrawn it.
        may_time_out = False  # A try with a timeout is unanswered. No later one is sent meanwhile.
        while True:
            if is_counted and self.world.random.random() < 0.5:
                other = pb.Enter(**{**fields, "value": b"next", "round": self._round})
                answer = yield pb.Up(enter=other), math.inf
                is_answered = isinstance(answer, pb.Down) and answer.round.problem.kind != pb.Problem.PEER_LEFT
                assert not is_answered, "another round's values"
            timeout = math.inf if is_counted else self._timeout()
            answer = yield pb.Up(enter=pb.Enter(round=self._round, **fields)), timeout
            assert type(answer) is not TrackerError, "a retry was refused"
            may_time_out = (may_time_out or timeout < math.inf) and not isinstance(answer, pb.Down)
            is_counted = not (may_time_out or isinstance(answer, pb.Down))
            if isinstance(answer, pb.Down) and self._is_sound(answer.round):
                self._round += 1
                return list(answer.round.values)

    def _is_sound(self, result):
        if result.problem.kind == pb.Problem.PEER_LEFT:
            self.fail("a peer has left", False)
        else:
            assert not result.HasField("problem") or result.problem.kind == pb.Problem.TIMEOUT, result.problem.detail
        return not result.HasField("problem")

    def _proceed(self, request, answer):
        world = self.world
        if request is not self._request or not self.is_working() or self.session.outcome:
            return
        if world.now < self.hung_until:
            world.at(self.hung_until, self._proceed, request, answer)
            return
        try:
            message, timeout = self._steps.send(answer)
        except StopIteration:
            self._request, self.has_finished = None, True
            self.leave()
            return
        asked_at = world.now

        def answered(answer):
            assert world.now - asked_at < timeout + grace_for(timeout) + 0.01, "a call outlasted its timeout"
            assert timeout < math.inf or not isinstance(answer, WaitTimeout), "a call without a timeout timed out"
            world.after(
                world.random.uniform(0, 0.4), self._proceed, request, answer
            )  # It can be interrupted till then.

        self._request = request = actions.Request(message, answered, timeout)
        if self.is_working():
            self.apply(self.session.ask, request)
