"""Drives the real core through seeded schedules of faults, with a fake clock and network.

python -m support.simulation --schedules 100000
python -m support.simulation --seed 1234          replays one, and prints what happens
"""

import argparse
import heapq
import itertools
import multiprocessing
import random
from collections import Counter, defaultdict

from support.simulated_members import Launcher, Worker
from tracker.core import events, recovery, status
from tracker.core.job import Job
from tracker.core.rules import Rules

_FAULTS_END = 12.0
_TICK = 0.25


class World:
    def __init__(self, seed, verbose=False):
        self.random = rng = random.Random(seed)
        self.verbose = verbose
        size = rng.randint(1, 6)
        self.rules = Rules(
            world_size=size,
            min_workers=rng.choice([size, size, rng.randint(1, size)]),
            spares=rng.choice([0, 0, 2]),
            max_restarts=rng.choice([0, 1, 3]),
            timeout=20,
            last_call=2,
            heartbeat_timeout=4,
        )
        self.durable = rng.random() < 0.6
        self.now, self.agenda, self.order = 0.0, [], itertools.count()
        self.members, self.journal = [], {}
        self.drained = self.troubled = False
        self.agreed, self.holders, self.totals = {}, {}, defaultdict(set)
        self.generations_formed = []
        self.start_tracker()

    # ---- The schedule ----

    def run(self):
        rng, seats = self.random, self.rules.world_size
        tasks = itertools.count()
        while seats:
            task = next(tasks)
            count = rng.randint(1, min(seats, 3)) if rng.random() < 0.3 else 0
            task_id, seats = rng.choice([str(task), str(task), ""]), seats - (count or 1)
            self.after(rng.random(), (Launcher(self, task_id, count) if count else Worker(self, task_id)).connect)
        for _ in range(rng.choice([0, 1, 2, 4, 8, 16])):
            self.troubled = True
            self.after(rng.uniform(0, rng.choice([2, 4, 4, _FAULTS_END])), self.inject_fault)
        self.after(0, self.tick)
        deadline = _FAULTS_END + (self.rules.max_restarts + 1) * 45
        while not self.drained:
            self.now, _, action, arguments = heapq.heappop(self.agenda)
            assert self.now < deadline, "the job did not end once the faults had stopped"
            action(*arguments)
        assert self.troubled or self.job.phase == "finished", "a job without faults did not finish"
        return self.job.ending.WhichOneof("kind")

    def after(self, seconds, action, *arguments):
        heapq.heappush(self.agenda, (self.now + seconds, next(self.order), action, arguments))

    def note(self, *words):
        if self.verbose:
            print(f"{self.now:7.3f}", *(" ".join(str(word).split()) for word in words))

    def inject_fault(self):
        rng = self.random
        fault = rng.choice(["kill", "raise", "reset", "reset", "resend", "partition", "intruder", "tracker", "tracker"])
        victim = rng.choice([member for member in self.members if member.alive] or [None])
        self.note("FAULT", fault, victim and victim.id)
        if fault == "intruder":
            wishes = rng.choice([{}, {"rank": rng.randint(0, 6)}, {"world_size": 9}])
            Worker(self, rng.choice(["", "0", "x"]), **wishes).connect()
        elif fault == "tracker" and self.durable and self.job:
            self.crash_tracker()
        elif victim and fault == "kill":
            victim.kill()
        elif victim and fault == "raise":
            victim.fail("an injected error")
        elif victim and fault == "resend" and victim.stream:
            victim.connect()
        elif victim and fault in ("reset", "partition") and victim.stream:
            seconds = rng.uniform(0, 9) if fault == "partition" else 0
            victim.at_fault |= fault == "partition"
            self.cut(victim.stream, noticed_after=min(seconds, self.rules.heartbeat_timeout), back_after=seconds)

    # ---- The network ----

    def carry(self, stream, direction, action, *arguments):
        arrival = stream.clear_at[direction] = max(stream.clear_at[direction], self.now + self.random.uniform(0, 0.04))
        heapq.heappush(self.agenda, (arrival, next(self.order), self.arrive, (stream, action, arguments)))

    def arrive(self, stream, action, arguments):
        if stream.open:
            action(stream, *arguments)

    def cut(self, stream, noticed_after=0.0, back_after=0.0):
        stream.open = False
        self.after(noticed_after, self.stream_ended, stream)
        self.after(back_after + self.random.uniform(0, 0.2), stream.member.lost, stream)

    # ---- The tracker: what server/ does around the core ----

    def start_tracker(self):
        self.job = Job(self.rules, 0, journalled=self.durable)
        self.born, self.streams, self.held = self.now, {}, []
        recovery.restore(self.job, self.journal)

    def crash_tracker(self):
        if self.random.random() < 0.5:  # After the commit, but before anyone has heard of it.
            self.held = []
            self.commit(self.job)
        self.job = None
        for member in self.members:
            if member.stream:
                self.cut(member.stream)
        self.after(self.random.uniform(0, 3), self.start_tracker)

    def tick(self):
        self.handle(events.Tick())
        self.after(_TICK, self.tick)

    def stream_opened(self, stream, join):
        earlier = self.streams.get(stream.member.id)
        if not self.job or (earlier and earlier.attempt > stream.attempt):
            self.cut(stream)
            return
        self.handle(events.Tick())
        self.streams[stream.member.id] = stream
        before = self.seats()
        effects = self.handle(events.Joined(join, "net"))
        sends = [effect for effect in effects if isinstance(effect, events.Send)]
        if sends and all(send.members == [join.incarnation] and send.message.HasField("refusal") for send in sends):
            assert self.seats() == before, "a refusal changed the group"

    def seats(self):
        return self.job.phase, self.job.generation, list(status.workers(self.job))

    def received(self, stream, message):
        if self.streams.get(stream.member.id) is stream:
            self.handle(events.Received(stream.member.id, message))

    def stream_ended(self, stream):
        if self.streams.get(stream.member.id) is stream:
            del self.streams[stream.member.id]
            self.handle(events.Dropped(stream.member.id))

    def handle(self, event):
        if not self.job:
            return []
        if not isinstance(event, events.Tick):
            self.note("tracker gets", event)
        effects = self.job.handle(event, self.now - self.born)
        for effect in effects:
            self.held.append((effect, [self.streams.get(id_) for id_ in getattr(effect, "members", ())]))
        if self.held or self.job.context.dirty:
            self.after(self.random.uniform(0, 0.05) * self.durable, self.commit, self.job)
        return effects

    def commit(self, job):
        if job is not self.job:
            return
        merged = self.journal | job.context.take_changes()
        self.journal = {key: value for key, value in merged.items() if value is not None}
        held, self.held = self.held, []
        for effect, streams in held:
            self.note("tracker does", effect)
            self.drained |= isinstance(effect, events.Drained)
            if isinstance(effect, events.Formed):
                self.generations_formed.append(effect.generation)
            if isinstance(effect, events.Blamed):
                self.check_blame(effect.failure)
            for stream in filter(None, streams):
                self.carry(stream, "down", stream.member.hear, effect.message)
                if effect.message.WhichOneof("kind") in ("refusal", "join_timeout", "goodbye"):
                    self.after(0, self.stream_ended, stream)

    # ---- What must hold ----

    def agree(self, topic, generation, value):
        assert self.agreed.setdefault((topic, generation), value) == value, f"two views of {topic}"

    def check_seat(self, member, seat):
        self.agree("the roster", seat.generation, (seat.roster, seat.world_size))
        self.agree(f"the rank of {member.id}", None, (seat.rank, seat.generation))
        assert self.rules.min_workers <= seat.world_size <= self.rules.world_size, "a group of the wrong size"
        assert not member.join.HasField("rank") or member.join.rank == seat.rank, "a requested rank was ignored"
        for rank in range(seat.rank, seat.rank + member.join.seats) if not member.parent else ():
            assert rank < seat.world_size, "a rank outside the world"
            assert self.holders.setdefault((seat.generation, rank), member) is member, "a rank was given twice"

    def check_cause(self, seat, failure):
        # A member that was away for two failures hears only the later one.
        if not any(generation > seat.generation for generation in self.generations_formed):
            self.agree("the cause", seat.generation, (failure.rank, failure.host, failure.cause))

    def check_total(self, seat, total):
        assert total not in self.totals[seat.generation] and total <= seat.world_size, (
            "an add was lost or counted twice"
        )
        self.totals[seat.generation].add(total)

    def check_blame(self, failure):
        """Every machine has one member, and its children."""
        there = [member for member in self.members if member.machine == failure.host]
        assert any(member.at_fault for member in there), f"an innocent rank was blamed for: {failure.cause}"


def simulate(seed):
    try:
        return World(seed).run()
    except Exception as error:
        raise AssertionError(f"{error!r}; replay it with: python -m support.simulation --seed {seed}") from error


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--schedules", type=int, default=1000)
    parser.add_argument("--seed", type=int)
    asked = parser.parse_args()
    if asked.seed is not None:
        print(World(asked.seed, verbose=True).run())
    else:
        with multiprocessing.Pool() as pool:
            print(dict(Counter(pool.imap(simulate, range(asked.schedules), chunksize=200))))
