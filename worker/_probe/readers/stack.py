"""Where the thread is, for how long it has been there, and whether it runs."""

from __future__ import annotations

import time

from ..frames import stack_of
from ..tasks import with_task
from .base import Reader, View

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ..waits import Frame

_RUNNING_CPU_SHARE = 0.0015  # A blocked thread may wake to check for signals, but uses less than this.
_BUSY_CPU_SHARE = 0.02  # So does a loop that sleeps between polls.


class Stack(Reader):
    subject = "the stack"

    def __init__(self, view: View) -> None:
        super().__init__(view)
        self._cpu_clock = time.pthread_getcpuclockid(view.thread) if hasattr(time, "pthread_getcpuclockid") else None
        self._cpu = 0.0
        self._place: list[Frame] = []
        self._was_elsewhere = False
        self._woke_at = 0.0

    def tick(self) -> None:
        view = self.view
        earlier, view.stack = view.stack, []  # If this tick raises, the other readers get no stale stack.
        cpu = time.clock_gettime(self._cpu_clock) if self._cpu_clock is not None else 0.0
        view.stack = with_task(stack_of(view.thread), view.thread)
        share, self._cpu = (cpu - self._cpu) / max(view.step, 0.25), cpu
        view.cpu_share = share
        if share > 0:
            self._woke_at = view.now
        if view.stack != earlier or share > _RUNNING_CPU_SHARE:
            view.stood_at = view.now
        if share > _BUSY_CPU_SHARE:
            view.busy_at = view.now
        # A loop that polls is now and then caught between two sleeps, and has gone nowhere.
        if view.stack != self._place and (share > _BUSY_CPU_SHARE or self._was_elsewhere):
            self._place, view.arrived_at = view.stack, view.now
        elif view.stirred_at >= view.now - view.step and share > _BUSY_CPU_SHARE:
            view.arrived_at = view.now
        self._was_elsewhere = view.stack != self._place

    def report(self, sample: dict[str, Any]) -> None:
        view = self.view
        sample.update(stack=view.stack, standing=view.now - view.stood_at, asleep=view.now - self._woke_at)
        sample.update(in_place=view.now - view.arrived_at, idle=view.now - view.busy_at)
