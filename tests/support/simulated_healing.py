"""Schedules for a job that heals: hosts that fail, leave and return, and an operator who restarts and excludes.

A scheduler brings every host back, and restarts never run out. So once the faults stop, the job must finish.
"""

import heapq

from support.simulated_members import Launcher, Worker
from support.simulated_world import FAULTS_END, START, World
from tracker.core.model import events
from tracker.core.model.rules import Rules
from tracker_proto.seats import seat_ticket
from tracker_proto.v1 import tracker_pb2 as pb
from worker._client.session import State

_GRACE = 3.0
_PLANNED = ("restart", "exclude", "readmit", "reset")
_FAILURES = ("kill", "raise", "partition", "depart", "crash", "pause")


class Trainer(Worker):
    """Works until the faults are over."""

    def successor(self):
        return Absent()

    def _changed(self):
        if not (self.parent and self.session.outcome):  # Like most scripts, it goes on until its launcher ends it.
            super()._changed()

    def _program(self, seat):
        world = self.world
        while True:
            if self.machine == world.bad_host and world.now < START + FAULTS_END:
                world.failures += 1
                self.fail("a bad host")
            is_late = b"%d" % (world.now > START + FAULTS_END)
            if b"0" not in (yield from self._collective(kind="ALLGATHER", value=is_late)):
                break
        yield from super()._program(seat)


class Absent:
    def start(self):
        """In these schedules, only the scheduler starts members."""


class Agent(Launcher):
    """Ends its children as tracker/agent/supervisor.py does."""

    def __init__(self, world, task_id, seats, **fields):
        super().__init__(world, task_id, seats, grace=_GRACE, **fields)
        self.is_asking = self.is_ending = self.departs = False

    def successor(self):
        return Absent()

    def begin(self):
        for rank in range(self.seat.rank, self.seat.rank + self.join.seats):
            self.children.append(Trainer(self.world, "", self, role=pb.Join.CHILD, ticket=seat_ticket(self.id, rank)))
            self.world.after(self.world.random.uniform(0, 0.5), self.children[-1].start)

    def depart(self):
        if self.seat and self.is_working() and not self.is_ending:
            self.at_fault = self.departs = True
            self.apply(self.session.depart, pb.Exit(cause="its launcher got SIGTERM", status=-15))
            self._ask_children()

    def child_exited(self, child, status):
        if not self.is_ending:
            super().child_exited(child, status)
        elif self.alive:
            self.report(self.world.now, seat=self.children.index(child), was_asked=True)
            self.world.after(0, self._changed)

    def _changed(self):
        session = self.session
        if not (self.alive and self.seat and any(child.alive for child in self.children)):
            if self.alive and self.departs:
                self.leave()
            super()._changed()
        elif session.state is State.CLOSED or session.grace is False:
            self.at_fault |= not session.outcome
            self.end(1)
        elif (session.wind_down or session.outcome) and not self.is_asking:
            self.is_asking = True
            self.apply(session.ask_grace)
        elif session.grace and not self.is_ending:
            self._ask_children()

    def _ask_children(self):
        self.is_ending = True
        for child in self.children:
            self.world.after(self.world.random.choice([0, 0.1, _GRACE]), self._save_and_end, child)

    def _save_and_end(self, child):
        if child.alive:
            if not self.departs:  # A launcher that is told to go lets its children save, whatever it knows.
                self.world.check_save(self.seat.generation)
            child.end(0)


class HealingWorld(World):
    def make_rules(self):
        rng = self.random
        self.seats = {f"host-{n}": rng.choice([0, 1, 1, 2]) for n in range(rng.randint(2, 5))}  # 0 is a bare worker.
        size, spares = sum(seats or 1 for seats in self.seats.values()), rng.choice([0, 1, 2])
        self.seats |= {f"spare-{n}": 1 for n in range(spares)}
        self.is_gentle = rng.random() < 0.3
        self.bad_host = None if self.is_gentle else rng.choice([None, *self.seats])
        self.failures, self.latest_generation, self.seen = 0, 0, set()
        return Rules(
            world_size=size,
            min_workers=rng.choice([size, rng.randint(1, size)]),
            spares=spares,
            max_restarts=1000,
            grow=rng.random() < 0.7,
            timeout=120,
            last_call=1,
            heartbeat_timeout=4,
        )

    def run(self):
        """Returns the kinds of thing that happened."""
        rng = self.random
        for host in self.seats:
            self.after(rng.choice([0, 0, 0, rng.uniform(0, 8)]) + rng.random(), self.keep_up, host, None)
        for _ in range(rng.choice([0, 1, 2, 4, 8])):
            self.after(rng.uniform(1, FAULTS_END), self.inject_fault)
        self.at(START + FAULTS_END + 20, self.readmit_all)
        while not self.drained:
            self.now, _, action, arguments = heapq.heappop(self.agenda)
            assert self.now < START + 200, "the job did not end once the faults had stopped"
            action(*arguments)
        assert self.tracker.engine.job.ending.HasField("finished"), "the job did not finish once the faults had stopped"
        return self.seen

    def keep_up(self, host, member):
        if member is None or not member.alive or (member.leaving and member.session.outcome):
            named = {"machine": host, "previous": member.id if member and member.leaving else ""}
            member = Agent(self, host, self.seats[host], **named) if self.seats[host] else Trainer(self, host, **named)
            member.start()
        self.after(self.random.uniform(0.1, 1), self.keep_up, host, member)

    def choose_fault(self):
        return self.random.choice(_PLANNED if self.is_gentle else _PLANNED + _FAILURES)

    def apply_fault(self, fault, victim):
        self.failures += fault in _FAILURES
        if fault == "restart":
            self.intervene(restart=pb.Empty())
        elif fault in ("exclude", "readmit"):
            self.intervene(**{fault: self.random.choice(list(self.seats))})
        elif fault == "depart" and isinstance(victim, Agent):
            victim.depart()
        else:
            super().apply_fault(fault, victim)

    def intervene(self, **wish):
        if tracker := self.tracker:
            tracker.run(None, lambda _: tracker.engine.handle(events.Intervened(pb.Intervention(**wish), "here")))

    def readmit_all(self):
        """The operator may have left out more than the job can spare."""
        for host in self.seats:
            self.intervene(readmit=host)

    def noticed(self, notice):
        super().noticed(notice)
        self.seen.add(type(notice).__name__)
        if isinstance(notice, events.Restarting) and notice.cause.joiners:
            self.seen.add("growth")
        if isinstance(notice, events.Excluded) and "blamed" in notice.why:
            self.seen.add("struck out")

    def check_seat(self, member, seat):
        super().check_seat(member, seat)
        self.latest_generation = max(self.latest_generation, seat.generation)
        assert seat.generation - seat.planned_ends <= self.failures, "a restart was spent without a failure"

    def check_save(self, generation):
        assert generation == self.latest_generation or self.tracker_was_away, "a stale generation saved"
