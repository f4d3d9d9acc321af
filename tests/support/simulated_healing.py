"""Schedules for a job that heals: hosts that fail, leave and return, and an operator who restarts and excludes.

A scheduler brings every host back, and restarts never run out. So once the faults stop, the job must finish.
"""

import heapq

from support.simulated_launcher import Launcher
from support.simulated_members import Worker
from support.simulated_world import FAULTS_END, START, World
from tracker.core.model import events, notices
from tracker.core.model.rules import Rules
from tracker_proto.v1 import tracker_pb2 as pb

_GRACE = 3.0
_PLANNED = ("restart", "exclude", "readmit", "reset")
_FAILURES = ("kill", "raise", "partition", "cut off", "depart", "crash", "pause", "suspend", "hang")


class Trainer(Worker):
    """Works until the faults are over."""

    def successor(self):
        return Absent()

    absorbed_until = 0.0

    def _changed(self):
        if self.world.now < self.absorbed_until:
            self.world.at(self.absorbed_until, self._changed)
        elif not (self.parent and self.session.outcome):  # Like most scripts, it goes on until its launcher ends it.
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
    make_child = Trainer

    def __init__(self, world, task_id, seats, **fields):
        kills_after = world.random.choice([0, world.rules.heartbeat_timeout])
        super().__init__(world, task_id, seats, grace=_GRACE, kills_after=kills_after, **fields)
        world.agents.append(self)

    def successor(self):
        return Absent()

    def start(self):
        """Some run a health check first, which may outlast the last call."""
        self._prepare(self.world.now + self.world.random.choice([0, 0, 0, 0.5, 4]))

    def _prepare(self, until):
        world = self.world
        if world.now >= until:
            super().start()
        elif self.alive:
            if tracker := world.tracker:
                tracker.run(None, lambda _: tracker.engine.handle(events.Prepared(self.join, "net", 3)))
                if not tracker.is_paused and world.is_gentle and world.lacks_members:
                    world.awaited.add(self)
            world.after(min(until - world.now, 1), self._prepare, until)


class HealingWorld(World):
    def make_rules(self):
        rng = self.random
        self.seats = {f"host-{n}": rng.choice([0, 1, 1, 2]) for n in range(rng.randint(2, 5))}  # 0 is a bare worker.
        size, spares = sum(seats or 1 for seats in self.seats.values()), rng.choice([0, 1, 2])
        self.seats |= {f"spare-{n}": 1 for n in range(spares)}
        self.is_gentle = rng.random() < 0.3
        self.bad_host = None if self.is_gentle else rng.choice([None, *self.seats])
        self.failures, self.awaited, self.agents = 0, set(), []
        return Rules(
            world_size=size,
            min_workers=rng.choice([size, rng.randint(1, size)]),
            spares=spares,
            max_restarts=1000,
            grow=rng.random() < 0.7,
            timeout=120,
            last_call=1,
            heartbeat_timeout=4,
            hang_warn=5,
            hang_timeout=2,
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
            member = self.make_member(host, **named)
            member.start()
        self.after(self.random.uniform(0.1, 1), self.keep_up, host, member)

    def make_member(self, host, **fields):
        return Agent(self, host, self.seats[host], **fields) if self.seats[host] else Trainer(self, host, **fields)

    def choose_fault(self):
        return self.random.choice(_PLANNED if self.is_gentle else _PLANNED + _FAILURES)

    def apply_fault(self, fault, victim):
        self.failures += fault in _FAILURES
        if fault == "restart":
            self.intervene(restart=pb.Empty())
        elif fault in ("exclude", "readmit"):
            self.intervene(**{fault: self.random.choice(list(self.seats))})
        elif fault == "depart" and isinstance(victim, Agent):
            victim.signal()
        elif fault == "suspend" and isinstance(victim, Agent):
            victim.suspend(self.random.choice([1.5, 6, 15]))
        elif fault == "cut off" and (launchers := [one for one in self.agents if one.alive and one.stream]):
            victim = self.random.choice(launchers)
            victim.cut_off_until = max(victim.cut_off_until, self.now + self.random.choice([8, 20]))
            self.disconnect(victim, "partition")
            for child in victim.children:  # They are at work, and notice nothing.
                child.at_fault, child.absorbed_until = True, victim.cut_off_until
        elif fault == "hang" and isinstance(victim, Trainer):
            victim.at_fault, victim.hung_until = True, self.now + self.random.choice([8, 40])
        else:
            super().apply_fault(fault, victim)

    def intervene(self, **wish):
        if tracker := self.tracker:
            tracker.run(None, lambda _: tracker.engine.handle(events.Intervened(pb.Intervention(**wish), "here")))

    def readmit_all(self):
        """The operator may have left out more than the job can spare."""
        for host in self.seats:
            self.intervene(readmit=host)

    @property
    def lacks_members(self):
        job = self.tracker.engine.job
        return job.lobby.forming and not job.lobby.excluded and job.lobby.seating.weight < self.rules.min_workers

    def check_waited_for_checks(self, size, seconds):
        """No group forms short while a launcher that would fit is running its checks, unless somebody's time is up."""
        if not self.tracker.engine.job.lobby.excluded and seconds < 30:
            left_out = [
                one for one in self.awaited if not one.session and size + one.join.seats <= self.rules.world_size
            ]
            assert not left_out, "a group formed without a launcher that was running its checks"
            self.seen |= {"checks"} if self.awaited else set()
        self.awaited.clear()

    def noticed(self, notice):
        if isinstance(notice, notices.Formed):
            self.check_waited_for_checks(notice.world_size, notice.seconds)
            earlier = (one for one in self.agents if one.ending and one.seat.generation < notice.generation)
            assert not any(one.breaks_promise for one in earlier), "a group formed beside ranks that could still write"
        super().noticed(notice)
        self.seen.add(type(notice).__name__)
        if isinstance(notice, notices.Restarting) and notice.cause.joiners:
            self.seen.add("growth")
        if isinstance(notice, notices.Blamed) and notice.failure.kind == pb.KIND_HANG:
            self.seen.add("hang")
        if isinstance(notice, notices.Excluded) and "blamed" in notice.why:
            self.seen.add("struck out")

    def check_seat(self, member, seat):
        super().check_seat(member, seat)
        assert seat.generation - seat.planned_ends <= self.failures, "a restart was spent without a failure"
