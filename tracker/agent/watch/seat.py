"""What the agent can see of one seat: the probes of its processes, and behind them /proc and py-spy."""

import asyncio
import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tracker.agent.system.loop import Loop
from tracker.agent.system.process import Runner
from tracker.agent.watch import py_spy
from tracker.agent.watch.probe_peer import ProbePeer
from tracker.agent.watch.probe_socket import ProbeConnection
from tracker.core.progress.count import Reading
from tracker_proto import limits
from tracker_proto.v1 import tracker_pb2 as pb
from tracker_proto.v1.debug_pb2 import Scope
from worker._common import procfs, stacks, tcp
from worker._probe.channel import PROFILING
from worker._probe.waits import loaders_wait
from worker._watch import spending
from worker._watch.observer import SILENT_SECONDS, Observer
from worker._watch.samples import Sample, Spot
from worker._watch.state import Sign
from worker._watch.training import Sight

_ANSWER_SECONDS = 0.5
_DUMP_SECONDS = 0.1
_LOCALS_SECONDS = 1.3
_TEARDOWN_SECONDS = 10.0  # Until then only the exit status counts, since even a finaliser may still make it 0.
_SPY_GAP = 5.0
_MOST_OTHERS = 64
_WRAPPER_SECONDS = 5.0  # How long after its Python a wrapper may exit, and still be taken to have failed because of it.


@dataclasses.dataclass(frozen=True)
class LastSigns:
    """What the probe has seen of a process's end. Times are in seconds before now."""

    unseen_for: float = 0
    """Its death may be this old, since the launcher was held up."""
    leaving_for: float = 0
    uncaught: pb.Raised | None = None
    raised_for: float = 0
    crash: str = ""
    """What faulthandler has written."""


class WatchedSeat:
    def __init__(
        self,
        loop: Loop,
        runner: Runner,
        seat: int,
        pid: int,
        welcome: pb.Welcome,
        window: spending.Window | None,
        on_stuck_exit: Callable[[], None],
        on_rank: Callable[[int, bool], None],
        read_lines: Callable[[], list[tuple[str, float]]],
    ) -> None:
        """`on_stuck_exit` is called long after an uncaught exception has ended the script.

        `on_rank` is told of the script, of any other process that has loaded a framework, and of their ends.
        """
        self.seat = seat
        self.observer = Observer(seat, pid, welcome.report_after, loop.clock.now())
        self.read_lines = read_lines
        """Gives what it has printed since the last call, each line with its age."""
        self.window = window
        self.heard_at = loop.clock.now()
        self._profiles: list[Counter[Spot]] = []
        self._ranks: set[int] = set()
        self._on_stuck_exit = on_stuck_exit
        self._on_rank = on_rank
        self._glances_per_second = spending.glances_per_second(welcome.slow_window)
        self._loop = loop
        self._runner = runner
        self._clock = loop.clock.now
        self._pid = pid
        self._report_after = welcome.report_after
        self._family = [pid]
        self._probed: list[ProbePeer] = []
        self._main: ProbePeer | None = None
        self._main_ended_at = self._leaving_since = self._raised_at = math.inf
        self._spied_at = -math.inf
        self._awaits_loader = False

    @property
    def own_probe(self) -> ProbePeer | None:
        """The probe of the very process that the launcher has started."""
        return next((probed for probed in self._probed if probed.pid == self._pid), None)

    @property
    def script(self) -> ProbePeer | None:
        """The probe of the process that is the rank, while it can be asked."""
        return self._main if self._main and not self._main.has_ended else None

    @property
    def stands_alone(self) -> bool:
        """Whether it has long been in one place, and waits for no other rank. Its variables may then say why."""
        now, sample = self._clock(), self.observer.sample
        has_stood = now - sample.last[Sign.NEW_STACK] >= self._report_after
        return has_stood and not (sample.wait or self.observer.is_unresponsive(now))

    @property
    def loop(self) -> Reading | None:
        return self._main.loop if self._main else None

    def sight(self) -> Sight:
        training, pids = self._main.training if self._main else {}, [probed.pid for probed in self._probed]
        return Sight(self.seat, training, self.observer.sample.stack, self._fresh_others(), pids or [self._pid])

    @property
    def is_exiting(self) -> bool:
        """Whether the script is over, or has failed, so that no signal could make it save anything."""
        self.catch_up()
        main = self._main
        if main is None or not main.connection.is_open:
            return False
        return main.has_ended or (main.uncaught is not None and main.sample.is_leaving)  # Or another thread trains on.

    def printed(self, size: int, last_line: str) -> None:
        self.observer.printed(size, last_line, self._clock())

    def take_lines(self) -> list[tuple[str, float]]:
        self.observer.read_lines(lines := self.read_lines(), self._clock())
        return lines

    def change(self, rose_at: float) -> pb.Activity | None:
        """Call it every second."""
        now, observer = self._clock(), self._current(rose_at)
        if self._awaits_loader or (observer.needs_usage(now) and stacks.waits_for_processes(observer.sample.stack)):
            for probed in self._others():
                if probed.is_helper:
                    probed.ask_for_sample()
        return observer.change(now)

    def answer(self, rose_at: float, asked_at: float) -> pb.Activity:
        """The tracker counts an exception's age back from its look, so that is as of `asked_at`, by `Clock.real`."""
        activity = self._current(rose_at).answer(self._clock())
        if (main := self._main) and main.sample.raised and activity.HasField("raised"):
            activity.raised.age = asked_at - main.spoke_at + main.sample.raised.age
        return activity

    def greet(self, connection: ProbeConnection, hello: dict[str, Any]) -> ProbePeer | None:
        if len(self._probed) >= limits.PROBED_PROCESSES or (hello["is_helper"] and connection.is_scarce):
            return None
        self._probed.append(probed := ProbePeer(connection, hello, self._loop.clock, self._hear))
        self._hear(probed, False)
        return probed

    def read_usage(self, tree: procfs.ProcessTree) -> None:
        now = self._clock()
        if is_needed := self.observer.needs_usage(now):
            self._family = tree.family(self._pid, limits.PROBED_PROCESSES)
        self.observer.use(procfs.usage_of(self._family if is_needed else []), now)

    def read_traffic(self, by_socket: Mapping[int, int], family: Sequence[int] = ()) -> None:
        own = tcp.sockets_of(family or self._family) & by_socket.keys()
        self.observer.use_network({socket: by_socket[socket] for socket in own}, self._clock())

    def is_due_for_spy(self) -> bool:
        """Only a process that has come to rest, or has stopped answering, is worth py-spy's 30 ms."""
        now, observer = self._clock(), self.observer
        if not py_spy.program() or now - self._spied_at < max(_SPY_GAP, observer.quiet_for(now) / 2):
            return False
        if self.script:
            return observer.is_unresponsive(now) and observer.quiet_for(now) > 0
        return observer.quiet_for(now) >= self._report_after

    async def spy(self) -> bool:
        self._spied_at, heard = self._clock(), self.observer.sample
        pid = self.script.pid if self.script else next(filter(procfs.is_python, self._family), None)
        stack = await py_spy.main_stack(self._runner, pid) if pid else []
        if stack and self.observer.sample is heard:
            self.observer.hear_stack(stack, self._clock())
        return bool(stack)

    async def refresh(self, for_blame: bool) -> None:
        """Makes what the observer has as fresh as it can be."""
        loop, main = self._loop, self.script
        for probed in self._probed:
            probed.ask(for_blame)
        if main and not self.observer.is_unresponsive(self._clock()):
            await loop.until(lambda: main.has_answered, _ANSWER_SECONDS)
        if main and main.has_answered:
            awaited = self._others() if stacks.waits_for_processes(main.sample.stack) else []
            await loop.until(lambda: all(probed.has_answered for probed in awaited), _ANSWER_SECONDS)
        elif not await self.spy() and main and self.observer.is_unresponsive(self._clock()):
            main.ask_by_signal()
            await asyncio.sleep(_DUMP_SECONDS)
            if stack := main.dumped_stack:
                self.observer.hear_stack(stack, self._clock())

    async def read_locals(self) -> list[Scope]:
        if not (script := self.script):
            return []
        script.ask_for_locals()
        await self._loop.until(lambda: script.scopes is not None or script.has_ended, _LOCALS_SECONDS)
        return script.scopes or []

    async def profile(self, seconds: float) -> Counter[Spot]:
        """Each end asks for a sample, so that no glance from before or after is counted."""
        await self._drain_glances()
        self._profiles.append(spots := Counter[Spot]())
        self._set_glances()
        try:
            await asyncio.sleep(seconds)
            await self._drain_glances()
            return spots
        finally:
            self._profiles = [other for other in self._profiles if other is not spots]
            self._set_glances()

    def catch_up(self) -> None:
        for probed in list(self._probed):
            probed.connection.read()

    def last_signs(self) -> LastSigns:
        now, main, held_for = self._loop.clock.real(), self._main, self._loop.clock.held_for()
        if not main or (main.pid != self._pid and self._clock() - self._main_ended_at > _WRAPPER_SECONDS):
            return LastSigns(held_for)
        leaving_for, raised_for = max(now - self._leaving_since, 0), max(now - self._raised_at, 0)
        return LastSigns(min(held_for, now - main.spoke_at), leaving_for, main.uncaught, raised_for, main.crash)

    def close(self) -> None:
        for probed in list(self._probed):
            probed.connection.close()

    async def _drain_glances(self) -> None:
        if main := self.script:
            main.ask(for_blame=False)
            await self._loop.until(lambda: main.has_answered, _ANSWER_SECONDS)

    def _set_glances(self) -> None:
        per_second = PROFILING if self._profiles else self._glances_per_second
        for probed in self._probed:
            if not probed.is_helper:
                probed.set_glances(per_second if probed is self._main else 0)

    def _others(self) -> list[ProbePeer]:
        return [probed for probed in self._probed if probed is not self._main][:_MOST_OTHERS]

    def _fresh_others(self) -> list[Sample]:
        return [probed.sample for probed in self._others() if self._clock() - probed.heard_at <= SILENT_SECONDS]

    def _current(self, rose_at: float) -> Observer:
        observer, main = self.observer, self._main
        observer.rose_at, observer.others = rose_at, self._fresh_others()
        observer.crash = main.dumped_stack if main and main.crash else []
        return observer

    def _hear(self, probed: ProbePeer, is_routine: bool) -> None:
        now, observer = self._clock(), self.observer
        if not probed.connection.is_open:
            self._probed.remove(probed)
        if probed is not self._main and self._outranks_main(probed):
            self._main, observer.pid = probed, probed.pid
            self._main_ended_at = self._leaving_since = self._raised_at = math.inf
            self._set_glances()
        is_rank = probed.connection.is_open and (probed.sample.has_framework or probed is self._main)
        if (is_rank := is_rank and not probed.is_helper) != (probed.pid in self._ranks):
            self._ranks ^= {probed.pid}
            self._on_rank(probed.pid, is_rank)
        if probed is self._main:
            sample = probed.sample
            observer.hear(sample, now, is_probed=not probed.has_ended)
            self._spend(sample, now)
            self._leaving_since = min(self._leaving_since, probed.spoke_at) if sample.is_leaving else math.inf
            if probed.uncaught:
                self._raised_at = min(self._raised_at, probed.spoke_at - probed.uncaught.age)
            if probed.uncaught and probed.has_ended and probed.connection.is_open and probed.pid == self._pid:
                self._loop.events.call_later(_TEARDOWN_SECONDS, self._on_stuck_exit)
            if not probed.connection.is_open:
                self._main_ended_at = now
                if not sample.is_leaving or probed.pid != self._pid:  # The seat goes on in another program.
                    observer.lose_probe(now)
                    observer.pid = self._pid
        if not is_routine:
            self._loop.changed()

    def _spend(self, sample: Sample, now: float) -> None:
        self.heard_at = now
        self._awaits_loader = any(loaders_wait([spot.leaf]) for spot, _ in sample.glances)
        if self._awaits_loader:
            sample.glances = spending.into_loader(sample.glances, self._fresh_others())
        if self.window:
            self.window.hear(sample, now)
        for spots in self._profiles:
            spending.add(spots, sample.glances)
        sample.glances = []

    def _outranks_main(self, probed: ProbePeer) -> bool:
        """A seat may run a wrapper, the script, and the script's own tools. The script is the one that communicates."""
        main = self._main
        if probed.is_helper or probed.has_ended:
            return False
        if main is None or main.has_ended:
            return main is None or main.pid != self._pid or probed.pid == self._pid
        new, old = probed.sample, main.sample
        return (bool(new.counts), new.has_framework) > (bool(old.counts), old.has_framework)
