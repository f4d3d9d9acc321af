"""The network, and the process around the real engine, for the simulation."""

from tracker.core import queries
from tracker.core.blame import causes
from tracker.core.model import events
from tracker.server.engine import Engine
from tracker_proto.addresses import Address
from tracker_proto.v1 import tracker_pb2 as pb
from worker._client.retry import DialError, Stage
from worker._client.session import State

_TICK = 0.25
_LATENCY = 0.02


class Stream:
    """Both directions keep their order, and lose what is in flight when it breaks. To the engine, it is a recipient."""

    def __init__(self, network, member, tracker):
        self.network, self.member, self.tracker = network, member, tracker
        self.join = None
        self.open, self.is_closing = True, False
        self.clear_at = {"up": 0.0, "down": 0.0}

    def deliver(self, message, data):
        if not self.is_closing:
            self.network.carry(self, "down", self.network.heard, pb.Down.FromString(data))
            if message.WhichOneof("kind") in ("refusal", "join_timeout", "goodbye"):
                self.hang_up()

    def hang_up(self):
        self.is_closing = True
        self.network.world.after(0, self.tracker.run, self, self.tracker.engine.disconnect)
        self.network.carry(self, "down", self.network.cut)


class Network:
    def __init__(self, world):
        self.world = world

    def dial(self, member):
        world = self.world
        if not member.alive or member.session.state is State.CLOSED or member.puts_off(self.dial, member):
            return
        if world.now < member.cut_off_until or (world.tracker and world.tracker.is_paused):
            world.after(0.5, self._failed, member, True)
        elif not world.tracker:
            world.after(0.1, self._failed, member, False)
        else:
            member.stream = stream = Stream(self, member, world.tracker)
            stream.join = pb.Up.FromString(member.session.opening("127.0.0.1", world.now)).join
            self.carry(stream, "up", stream.tracker.run, stream.tracker.opened)

    def send_up(self, stream, data):
        self.carry(stream, "up", stream.tracker.run, stream.tracker.received, pb.Up.FromString(data))

    def carry(self, stream, direction, action, *arguments):
        world = self.world
        stream.clear_at[direction] = max(stream.clear_at[direction], world.now + world.random.uniform(0, _LATENCY))
        world.at(stream.clear_at[direction], lambda: stream.open and action(stream, *arguments))

    def heard(self, stream, down):
        if stream is stream.member.stream and not stream.member.puts_off(self.heard, stream, down):
            stream.member.hear(down)

    def cut(self, stream, tracker_notices_after=0.0, member_notices_after=0.0):
        if stream.open:
            stream.open = False
            self.world.after(tracker_notices_after, stream.tracker.run, stream, stream.tracker.engine.disconnect)
            self.world.after(member_notices_after, self._ended, stream)

    def _ended(self, stream):
        member = stream.member
        if member.puts_off(self._ended, stream):
            return
        if member.session.state in (State.JOINING, State.SEATED, State.ENDED):
            member.apply(member.session.dropped)
        else:
            self._failed(member, True)

    def _failed(self, member, silent):
        failure = DialError.at(Stage.CONNECTION, Address("tracker", 1), "no answer", silent)
        member.apply(member.session.dial_failed, failure)


class Tracker:
    """One process. To the engine, it is the host."""

    def __init__(self, world):
        self.world, self.is_paused, self.has_unstored_changes = world, False, False
        self._backlog = {}
        self.engine = Engine(world.rules, world.journal, world.random.getrandbits(64), self)
        self._welcome = pb.Down(
            welcome=pb.Welcome(
                instance="run",
                durable=world.journal is not None,
                resume_timeout=world.rules.resume_timeout,
            )
        )
        world.after(0, self.run, None, self._tick)

    def now(self):
        return self.world.now

    def leads(self):
        return True

    def request_commit(self):
        self.has_unstored_changes = True
        self.world.after(self.world.random.uniform(0, 0.02), self.run, None, self._begin_commit)

    def notify(self, notice):
        self.world.note("tracker does", notice)
        self.world.noticed(notice)

    def run(self, stream, action, *arguments):
        """Whatever this process does. While it is paused, each stream's work queues up."""
        if self.is_paused:
            self._backlog.setdefault(stream, []).append((action, arguments))
        elif self.world.tracker is self:
            action(stream, *arguments)

    def wake(self):
        self.is_paused = False
        backlog, self._backlog = list(self._backlog.items()), {}
        for stream, work in self.world.random.sample(backlog, len(backlog)):
            if stream and not stream.open and self.world.random.random() < 0.5:  # A reset discards what is unread.
                work = [(self.engine.disconnect, ())] if work[-1][0] == self.engine.disconnect else work
            for action, arguments in work:
                self.run(stream, action, *arguments)

    def opened(self, stream):
        self.world.note("tracker gets", stream.join)
        self.engine.handle(events.Tick())
        before, refusals = self._seats(), self.world.refusals
        stream.deliver(self._welcome, self._welcome.SerializeToString())
        if not self.engine.connect(stream, "net"):
            stream.hang_up()
        job, id_ = self.engine.job, stream.join.incarnation
        if self.world.refusals == refusals + 1 and not (job.lobby.find(id_) or job.sender(id_)):
            assert self._seats() == before or self.world.last_refusal == "bad_rank", "a refusal changed the group"

    def received(self, stream, message):
        if not stream.is_closing:
            self.world.note("tracker gets", stream.join.incarnation, message)
            if message.HasField("exit"):  # As tracker/server/intake.py does.
                causes.classify(message.exit, [line.text for line in message.exit.last_lines])
            self.engine.handle(events.Received(stream.join.incarnation, message))

    def _seats(self):
        job = self.engine.job
        return job.phase, job.life.generation, list(queries.workers(job))

    def _tick(self, _):
        self.engine.handle(events.Tick())
        self.world.after(_TICK, self.run, None, self._tick)

    def _begin_commit(self, _):
        # A crash may come before the writes are stored, or after that and before anyone has heard of them.
        self.world.after(self.world.random.uniform(0, 0.02), self.run, None, self._store, self.engine.begin_commit())

    def _store(self, _, writes):
        merged = self.world.journal | writes
        self.world.journal = {key: value for key, value in merged.items() if value is not None}
        self.world.after(self.world.random.uniform(0, 0.02), self.run, None, self._end_commit)

    def _end_commit(self, _):
        self.has_unstored_changes = False
        self.engine.end_commit()
