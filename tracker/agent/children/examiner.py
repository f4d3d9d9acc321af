"""Monitors the machine for one generation, and explains its ranks' failures.

What does the work is loaded only once the ranks have started, so it never delays them. Whatever goes wrong in it costs
only the explanation.
"""

import asyncio
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from tracker.agent.children.child import Child
from tracker.agent.machine import cgroups
from tracker.agent.setup.spec import WorkerSpec
from tracker_proto.v1 import tracker_pb2 as pb
from worker._client.link import Link
from worker._common import console

if TYPE_CHECKING:
    from tracker.agent.machine.gpu_watch import GpuUse
    from tracker.agent.machine.vitals import Monitor

_FIRST_READING_SECONDS = 0.25


class Examiner:
    def __init__(self, link: Link, clock: Callable[[], float], spec: WorkerSpec) -> None:
        """It is made before the ranks start, so that only the kernel's later kills count."""
        self._link = link
        self._clock = clock
        self._spec = spec
        self._began = clock()
        self._earlier_kills = cgroups.MemoryCgroup(cgroups.membership()).oom_kills()
        self._monitor: Monitor | None = None
        self._children: dict[int, Child] = {}
        self._unmonitored: dict[int, bool] = {}  # The seats that the monitor has yet to get, and whether each runs.
        self._harmless = console.Harmless()

    def add(self, seat: int, child: Child) -> None:
        self._children[seat], self._unmonitored[seat] = child, True

    def remove(self, seat: int) -> None:
        if seat in self._unmonitored:
            self._unmonitored[seat] = False
        elif self._monitor:
            self._monitor.remove(seat)

    async def keep_watch(self) -> None:
        await asyncio.sleep(_FIRST_READING_SECONDS)
        await self._current().watch()

    def gpus(self) -> "list[GpuUse]":
        return self._monitor.gpus() if self._monitor else []

    def tell_now(self) -> None:
        """Whether a failure counts against its host depends on how the other hosts fare at that moment."""
        with self._harmless:
            if self._monitor or self._link.seat().world_size > self._spec.seats:
                self._current().tell_now()

    def explain_exit(self, seat: int, report: pb.Exit, age: float) -> None:
        child = self._children[seat]
        if not report.cause or child.is_ending:
            return
        with self._harmless:
            from tracker.agent.children import fatal_error, findings

            error = fatal_error.find(report, child.output.recent, child.output.native, time.time() - age)
            findings.explain(report, error, self._current().scene(seat))

    def explain_exception(self, seat: int, report: pb.Exit | pb.Raised) -> None:
        """For a rank that has not exited yet. Tearing torch down takes longer than the tracker waits for a verdict."""
        child = self._children.get(seat)
        if not (child and report.cause and report.traceback) or child.is_ending:
            return
        child.output.catch_up()  # A kernel's assertion is printed before its exception is raised.
        with self._harmless:
            from tracker.agent.children import fatal_error, findings

            error = fatal_error.of_traceback(report.cause, report.traceback, child.output.native)
            findings.explain(report, error, self._current().scene(seat))

    def close(self) -> None:
        if self._monitor:
            self._monitor.close()

    def _current(self) -> "Monitor":
        if not self._monitor:
            from tracker.agent.machine.vitals import Monitor

            spec, age = self._spec, self._clock() - self._began
            self._monitor = Monitor(
                self._link, self._clock, spec.command, spec.flags.virtual_local_rank, age, self._earlier_kills
            )
        for seat, runs in self._unmonitored.items():
            child = self._children[seat]
            self._monitor.add(seat, child.process.pid, child.script_pid)
            if not runs:
                self._monitor.remove(seat)
        self._unmonitored.clear()
        return self._monitor
