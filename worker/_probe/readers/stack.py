"""Where the thread is, and for how long it has not run."""

from __future__ import annotations

import time

from ..frames import stack_of
from .base import Reader, View

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_RUNNING_CPU_SHARE = 0.0015  # A blocked thread may wake to check for signals, but uses less than this.


class Stack(Reader):
    subject = "the stack"

    def __init__(self, view: View) -> None:
        super().__init__(view)
        self._cpu_clock = time.pthread_getcpuclockid(view.thread) if hasattr(time, "pthread_getcpuclockid") else None
        self._cpu = 0.0

    def tick(self) -> None:
        view = self.view
        earlier, view.stack = view.stack, []  # If this tick raises, the other readers get no stale stack.
        cpu = time.clock_gettime(self._cpu_clock) if self._cpu_clock is not None else 0.0
        view.stack = stack_of(view.thread)
        if view.stack != earlier or cpu - self._cpu > _RUNNING_CPU_SHARE * max(view.step, 0.25):
            view.stood_at = view.now
        self._cpu = cpu

    def report(self, sample: dict[str, Any]) -> None:
        sample.update(stack=self.view.stack, standing=self.view.now - self.view.stood_at)
