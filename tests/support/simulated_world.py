"""One seeded schedule of faults, and what must hold throughout it."""

import heapq
import itertools
import random
from collections import defaultdict

from support.simulated_launcher import Launcher
from support.simulated_members import Worker
from support.simulated_tracker import Network, Tracker
from tracker.core.model import notices
from tracker.core.model.rules import Rules

START = 1000.0
FAULTS_END = 12.0
_FAULTS = (
    "kill",
    "raise",
    "reset",
    "reset",
    "resend",
    "partition",
    "intruder",
    "crash",
    "crash",
    "pause",
    *["interrupt"] * 4,
)


class World:
    def __init__(self, seed, verbose=False):
        self.random = rng = random.Random(seed)
        self.verbose = verbose
        self.agents_speak = seed % 2 == 0  # Otherwise children dial the tracker themselves.
        self.rules = self.make_rules()
        self.journal = {} if rng.random() < 0.6 else None
        self.now, self.agenda, self.order = START, [], itertools.count()
        self.members, self.network = [], Network(self)
        self.drained = self.troubled = self.tracker_was_away = self.blame_is_unknowable = False
        self.agreed, self.holders, self.totals = {}, {}, defaultdict(set)
        self.generations_formed, self.refusals, self.last_refusal = [], 0, ""
        self.seen = set()
        self.start_tracker()

    # ---- The schedule ----

    def make_rules(self):
        rng = self.random
        size = rng.randint(1, 6)
        return Rules(
            world_size=size,
            min_workers=rng.choice([size, size, rng.randint(1, size)]),
            spares=rng.choice([0, 0, 2]),
            max_restarts=rng.choice([0, 1, 3]),
            timeout=20,
            last_call=2,
            heartbeat_timeout=4,
        )

    def run(self):
        rng, seats = self.random, self.rules.world_size
        tasks = itertools.count()
        while seats:
            task = next(tasks)
            count = rng.randint(1, min(seats, 3)) if rng.random() < 0.3 else 0
            task_id, seats = rng.choice([str(task), str(task), ""]), seats - (count or 1)
            self.after(rng.random(), (Launcher(self, task_id, count) if count else Worker(self, task_id)).start)
        for _ in range(rng.choice([0, 1, 2, 4, 8, 16])):
            self.after(rng.uniform(0, rng.choice([2, 4, 4, FAULTS_END])), self.inject_fault)
        deadline = START + FAULTS_END + 15 + (self.rules.max_restarts + 1) * 45
        while not self.drained:
            self.now, _, action, arguments = heapq.heappop(self.agenda)
            assert self.now < deadline, "the job did not end once the faults had stopped"
            action(*arguments)
        ending = self.tracker.engine.job.ending.WhichOneof("kind")
        assert self.troubled or ending == "finished", "a job without faults did not finish"
        return ending

    def after(self, seconds, action, *arguments):
        self.at(self.now + seconds, action, *arguments)

    def at(self, time, action, *arguments):
        heapq.heappush(self.agenda, (time, next(self.order), action, arguments))

    def note(self, *words):
        if self.verbose:
            print(f"{self.now - START:7.3f}", *(" ".join(str(word).split()) for word in words))

    def choose_fault(self):
        return self.random.choice(_FAULTS)

    def inject_fault(self):
        fault = self.choose_fault()
        victim = self.random.choice([member for member in self.members if member.alive and member.session] or [None])
        self.note("FAULT", fault, victim and victim.id)
        self.troubled |= fault != "interrupt"
        self.apply_fault(fault, victim)

    def apply_fault(self, fault, victim):
        rng, tracker = self.random, self.tracker
        if fault == "intruder":
            wishes = rng.choice([{}, {"rank": rng.randint(0, 6)}, {"world_size": 9}])
            Worker(self, rng.choice(["", "0", "x"]), **wishes).start()
        elif fault == "crash" and tracker and self.journal is not None:
            self.crash_tracker()
        elif fault == "pause" and tracker and not tracker.is_paused:
            self.pause_tracker(rng.choice([1.5, 2.5, 6, 15]))
        elif victim and fault == "kill":
            victim.kill()
        elif victim and fault == "raise":
            victim.fail("an injected error")
        elif victim and fault == "interrupt":
            victim.interrupt()
        elif victim and victim.stream and fault in ("reset", "resend", "partition"):
            self.disconnect(victim, fault)

    def disconnect(self, victim, fault):
        rng = self.random
        if fault == "partition":
            victim.at_fault, victim.cut_off_until = True, max(victim.cut_off_until, self.now + rng.uniform(0, 9))
            self.blame_is_unknowable |= victim.has_failed
            noticed = min(victim.cut_off_until - self.now, self.rules.heartbeat_timeout)
            self.network.cut(victim.stream, noticed, noticed)
        else:  # After a resend, the tracker notices only later that the earlier stream is closed.
            self.network.cut(victim.stream, rng.uniform(0, 4) if fault == "resend" else 0)

    def start_tracker(self):
        self.tracker = Tracker(self)

    def crash_tracker(self):
        # What it had seen but not stored is gone, and those that have died cannot say it again.
        self.blame_is_unknowable |= self.tracker.is_paused or self.tracker.has_unstored_changes
        self.tracker, self.tracker_was_away = None, True
        for member in self.members:
            if member.stream:
                self.network.cut(member.stream)
        self.after(self.random.uniform(0, 3), self.start_tracker)

    def pause_tracker(self, seconds):
        tracker = self.tracker
        tracker.is_paused = self.tracker_was_away = True
        self.after(seconds, tracker.wake)
        for member in self.members:
            if member.stream and seconds > self.rules.heartbeat_timeout:  # Its pings go unanswered.
                self.after(self.rules.heartbeat_timeout, self.network.cut, member.stream)

    def is_heard(self, member):
        tracker, member = self.tracker, member.agent or member
        return tracker and member.stream.open and tracker.engine.recipients.get(member.id) is member.stream

    def noticed(self, notice):
        match notice:
            case notices.Drained():
                self.drained = True
            case notices.Formed():
                self.generations_formed.append(notice.generation)
            case notices.Refused():
                self.refusals, self.last_refusal = self.refusals + 1, notice.reason
            case notices.Blamed():
                self.check_blame(notice.failure)
            case notices.Ended(ending):
                assert not ending.HasField("stopped"), f"the job was stopped {ending.stopped}"

    # ---- What must hold ----

    def agree(self, topic, generation, value):
        assert self.agreed.setdefault((topic, generation), value) == value, f"two views of {topic}"

    def check_seat(self, member, seat):
        self.agree("the roster", seat.generation, (seat.roster, seat.world_size))
        self.agree(f"the rank of {member.id}", None, (seat.rank, seat.generation))
        assert self.rules.min_workers <= seat.world_size <= self.rules.world_size, "a group of the wrong size"
        assert not member.join.HasField("rank") or member.join.rank == seat.rank, "a requested rank was ignored"
        if member.parent:
            return
        for rank in range(seat.rank, seat.rank + member.join.seats):
            assert rank < seat.world_size, "a rank outside the world"
            assert self.holders.setdefault((seat.generation, rank), member) is member, "a rank was given twice"

    def check_cause(self, seat, failure):
        # A member that was away for two failures hears only the later one.
        if not any(generation > seat.generation for generation in self.generations_formed):
            self.agree("the cause", seat.generation, (failure.rank, failure.host, failure.cause))

    def check_save(self, generation):
        assert all(generation >= formed for formed in self.generations_formed), "a stale generation saved"

    def check_total(self, seat, total):
        assert total not in self.totals[seat.generation] and total <= seat.world_size, (
            "an add was lost or counted twice"
        )
        self.totals[seat.generation].add(total)

    def check_blame(self, failure):
        """Every machine has one member, and its children."""
        there = [member for member in self.members if member.machine == failure.host]
        is_right = any(member.at_fault for member in there)
        if "fell silent at once" in failure.cause:
            is_right = len({member.machine for member in self.members if member.at_fault}) > 1 or self.tracker_was_away
        elif failure.no_culprit:
            is_right = self.tracker_was_away
        assert is_right or self.blame_is_unknowable, f"an innocent rank was blamed for: {failure.cause}"
