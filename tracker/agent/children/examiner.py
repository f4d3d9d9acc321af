"""Monitors the machine for one generation, and explains its ranks' failures.

What does the work is loaded only once the ranks have started, so it never delays them. Whatever goes wrong in it costs
only the explanation.
"""

import asyncio
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from tracker.agent.children.native_errors import NativeErrors
from tracker.agent.machine import cgroups
from tracker.agent.setup.spec import WorkerSpec
from tracker_proto.v1 import tracker_pb2 as pb
from worker._client.link import Link
from worker._client.outbox import Line
from worker._common import console

if TYPE_CHECKING:
    from tracker.agent.machine.gpu_watch import GpuUse
    from tracker.agent.machine.vitals import Monitor

_FIRST_READING_SECONDS = 0.25


class Examiner:
    def __init__(self, link: Link, clock: Callable[[], float], spec: WorkerSpec) -> None:
        """It is made before the ranks start, so that the kernel's kills go by what they have risen since."""
        self._link = link
        self._clock = clock
        self._spec = spec
        self._began = clock()
        self._earlier_kills = cgroups.MemoryCgroup(cgroups.membership()).oom_kills()
        self._monitor: Monitor | None = None
        self._unwatched: dict[int, tuple[int, Callable[[], int]]] = {}
        self._ended_unwatched: set[int] = set()
        self._harmless = console.Harmless()

    def add(self, seat: int, pid: int, script: Callable[[], int]) -> None:
        """`script` gives the id of the rank's script, which is further down if `pid` is a wrapper."""
        self._unwatched[seat] = pid, script

    def remove(self, seat: int) -> None:
        if seat in self._unwatched:
            self._ended_unwatched.add(seat)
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

    def explain_exit(
        self, seat: int, report: pb.Exit, last_lines: Sequence[Line], native: NativeErrors, ended_at: float
    ) -> None:
        with self._harmless:
            from tracker.agent.children import fatal_error, findings

            error = fatal_error.find(report, last_lines, native, ended_at)
            findings.explain(report, error, self._current().scene(seat))

    def explain_exception(self, seat: int, report: pb.Exit | pb.Raised, native: NativeErrors) -> None:
        """For a rank that has not exited yet. Tearing torch down takes longer than the tracker waits for a verdict."""
        with self._harmless:
            from tracker.agent.children import fatal_error, findings

            error = fatal_error.of_traceback(report.cause, report.traceback, native)
            findings.explain(report, error, self._current().scene(seat))

    def close(self) -> None:
        if self._monitor:
            self._monitor.close()

    def _current(self) -> "Monitor":
        if not self._monitor:
            from tracker.agent.machine.vitals import Monitor

            spec, age = self._spec, self._clock() - self._began
            self._monitor = Monitor(
                self._link, self._clock, spec.command, spec.has_virtual_local_rank, age, self._earlier_kills
            )
        for seat, (pid, script) in self._unwatched.items():
            self._monitor.add(seat, pid, script)
            if seat in self._ended_unwatched:
                self._monitor.remove(seat)
        self._unwatched.clear()
        return self._monitor
