"""Workers and launchers for the simulation. They follow the protocol as worker/_link.py does."""

from tracker_proto.seats import seat_ticket
from tracker_proto.v1 import tracker_pb2 as pb


class Stream:
    """Both directions keep their order, and lose what is in flight when it breaks."""

    def __init__(self, member):
        self.member, self.attempt = member, member.join.attempt
        self.open = True
        self.clear_at = {"up": 0.0, "down": 0.0}


class Member:
    def __init__(self, world, task_id, parent=None, **fields):
        self.world, self.parent = world, parent
        self.id = f"m{len(world.members)}"
        self.machine = parent.machine if parent else f"host-{self.id}"
        self.join = pb.Join(
            **{"incarnation": self.id, "task_id": task_id, "machine": self.machine, "seats": 1, **fields}
        )
        self.alive, self.at_fault, self.leaving = True, False, False
        self.stream = self.seat = self.question = None
        self.statements = []
        world.members.append(self)

    def connect(self):
        if not self.alive:
            return
        if self.stream:  # The tracker notices sooner or later that the earlier one is closed.
            self.world.after(self.world.random.uniform(0, 4), self.world.stream_ended, self.stream)
        self.join.attempt += 1
        self.stream = Stream(self)
        self.world.carry(self.stream, "up", self.world.stream_opened, pb.Join.FromString(self.join.SerializeToString()))
        for message in filter(None, [self.question, *self.statements]):
            self.send(message)

    def lost(self, stream):
        if stream is self.stream:
            self.connect()

    def send(self, message):
        self.world.carry(self.stream, "up", self.world.received, message)

    def tell(self, **kind):
        self.statements.append(pb.Up(**kind))
        self.send(self.statements[-1])

    def leave(self):
        if self.alive and not self.leaving:
            self.leaving, self.question = True, None
            self.tell(leave={})

    def hear(self, stream, message):
        if stream is not self.stream or not self.alive:
            return
        kind = message.WhichOneof("kind")
        if kind == "assignment":
            self.world.check_seat(self, message.assignment)
            if not self.seat:
                self.seat, self.join.generation = message.assignment, message.assignment.generation
                self.begin()
        elif kind == "failure":
            self.failed(message.failure)
        elif kind in ("round", "reply"):
            self.answered(kind, getattr(message, kind))
        elif kind in ("finished", "stopped"):
            self.leave()
        elif kind in ("refusal", "join_timeout", "goodbye"):
            self.end(0 if kind == "goodbye" and not self.statements[:-1] else 1)

    def failed(self, failure):
        assert self.seat, "an outcome came before the assignment"
        self.world.check_cause(self.seat, failure)
        if failure.restarting and not self.leaving and not self.parent:
            self.world.after(self.world.random.random(), self.successor().connect)
        self.leave()

    def end(self, status):
        self.alive = False
        if self.stream:
            self.world.cut(self.stream)
        if self.parent and self.parent.alive:
            self.world.after(0.05, self.parent.child_exited, self, status)

    def kill(self):
        world = self.world
        heard = self.seat and self.stream.open and world.streams.get(self.id) is self.stream and not world.held
        self.at_fault, was_working = True, self.is_working()
        self.end(-9)
        if heard and was_working:  # Its peers' sockets break too.
            for peer in world.members:
                if peer.seat and peer.seat.generation == self.seat.generation and world.random.random() < 0.5:
                    world.after(world.random.uniform(0, 0.1), peer.fail, "a peer has gone", False)
        if not self.parent and world.random.random() < 0.7:  # As a scheduler would.
            world.after(world.random.uniform(0, 6), self.successor().connect)


class Worker(Member):
    def successor(self):
        return Worker(self.world, self.join.task_id)

    def is_working(self):
        return self.alive and not self.leaving

    def begin(self):
        self.steps = self.program(self.seat)
        self.proceed(None)

    def program(self, seat):
        def call(id_, op, key, **more):
            return pb.Up(call=pb.StoreCall(id=id_, oldest_open=id_, op=op, keys=[key], **more))

        following = (seat.rank + 1) % seat.world_size
        self.world.check_total(seat, (yield call(1, "ADD", "count", amount=1)).number)
        gathered = yield pb.Up(enter=pb.Enter(round=0, kind="ALLGATHER", value=b"%d" % seat.rank))
        assert list(gathered.values) == [b"%d" % rank for rank in range(seat.world_size)], "a wrong allgather"
        yield call(2, "SET", f"from {seat.rank}", value=b"%d" % seat.generation)
        assert (yield call(3, "GET", f"from {following}")).value == b"%d" % seat.generation, "an old store"
        assert (yield call(4, "GET", "count")).value == b"%d" % seat.world_size, "an add was lost or counted twice"
        yield pb.Up(enter=pb.Enter(round=1, name="end"))

    def proceed(self, answer):
        if self.alive and not self.leaving:
            try:
                self.question = self.steps.send(answer)
                self.send(self.question)
            except StopIteration:
                self.leave()

    def answered(self, kind, answer):
        asked = self.question
        if not asked or asked.WhichOneof("kind") != {"round": "enter", "reply": "call"}[kind]:
            return
        if (asked.enter.round != answer.round) if kind == "round" else (asked.call.id != answer.id):
            return
        self.question = None
        if answer.HasField("problem"):
            assert answer.problem.kind == pb.Problem.PEER_LEFT, f"an unexpected problem: {answer.problem.detail}"
            self.fail("a peer has left", False)
        else:
            self.world.after(self.world.random.uniform(0, 0.6), self.proceed, answer)

    def fail(self, cause, at_fault=True):
        if self.alive and self.seat and not self.leaving:
            self.at_fault |= at_fault
            self.tell(exit={"cause": cause})
            self.leave()


class Launcher(Member):
    def __init__(self, world, task_id, seats):
        super().__init__(world, task_id, role=pb.Join.LAUNCHER, seats=seats)
        self.children = []

    def successor(self):
        return Launcher(self.world, self.join.task_id, self.join.seats)

    def is_working(self):
        return any(child.is_working() for child in self.children)

    def begin(self):
        for rank in range(self.seat.rank, self.seat.rank + self.join.seats):
            self.children.append(Worker(self.world, "", self, role=pb.Join.CHILD, ticket=seat_ticket(self.id, rank)))
            self.world.after(self.world.random.uniform(0, 0.5), self.children[-1].connect)

    def child_exited(self, child, status):
        if self.alive and not self.leaving:
            cause = f"status {status}" if status else ""
            self.tell(exit={"seat": self.children.index(child), "cause": cause, "status": status})

    def fail(self, cause, at_fault=True):
        """A launcher runs none of the user's code."""

    def leave(self):
        super().leave()
        self.end_children()

    def end(self, status):
        super().end(status)
        self.end_children()

    def end_children(self):
        for child in self.children:
            if child.alive:
                child.end(-15)
