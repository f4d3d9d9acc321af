"""Where the threads are, and where the main one's time goes."""

from __future__ import annotations

import _thread
import sys
import time

from ..frames import frames_of, listed, stack_of, without_gc
from ..waits import find_wait, is_users, loaders_wait, waits_for_threads
from .base import STILL_SECONDS, Reader, View

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ..waits import Frame

_RUNNING_CPU_SHARE = 0.0015  # A blocked thread may wake to check for signals, but uses less than this.
_BUSY_CPU_SHARE = 0.02  # So does a loop that sleeps between polls.
_MOST_AWAITS = 64
_MOST_THREADS = 16
_PROFILED_FRAMES = 12


class Stack(Reader):
    """Where the thread is, for how long it has been there, and whether it runs."""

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
        view.stack = _with_task(stack_of(view.thread), view.thread)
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


def _with_task(stack: list[Frame], thread: int) -> list[Frame]:
    """A thread that waits in asyncio's loop stands in `select`, whatever its tasks are doing.

    So the awaits of the loop's main task go on top of the stack, through the tasks that it waits for.
    """
    if len(stack) < 2 or stack[1][2] != "_run_once" or not stack[0][0].endswith("/selectors.py"):
        return stack
    runs = [frame for frame in frames_of(thread) if frame.f_code.co_name == "run_until_complete"]
    task: Any = runs[0].f_locals.get("future") if runs else None
    frames = []
    for _ in range(_MOST_AWAITS):
        awaited: Any = getattr(task, "_coro", None)
        while (frame := getattr(awaited, "cr_frame", None)) is not None:
            frames.append(frame)
            awaited = awaited.cr_await
        gathered = (child for child in getattr(task, "_children", ()) if not child.done())
        if (task := getattr(task, "_fut_waiter", None) or next(gathered, None)) is None:
            break
    return listed(frames[::-1][:_MOST_AWAITS]) + stack


class Threads(Reader):
    """The stacks of the other threads that run the user's code."""

    subject = "other threads' stacks"

    def report(self, sample: dict[str, Any]) -> None:
        view = self.view
        if view.wants_threads or (view.now - view.arrived_at >= STILL_SECONDS and waits_for_threads(view.stack)):
            others = set(without_gc(sys._current_frames)) - {view.thread, _thread.get_ident()}
            stacks = (stack_of(thread) for thread in sorted(others)[: 8 * _MOST_THREADS])
            own = [stack for stack in stacks if any(is_users(frame[0]) for frame in stack)]
            sample["threads"] = own[:_MOST_THREADS]


class Profiler(Reader):
    """Counts the stacks that the glances find."""

    subject = "where the time goes"

    def __init__(self, view: View) -> None:
        super().__init__(view)
        self._counts: dict[tuple[Frame, ...], int] = {}
        self._latest: tuple[Frame, ...] = ()
        self._instruction = 0

    def glance(self) -> None:
        frames = frames_of(self.view.thread)
        stack, instruction = tuple(listed(frames)), frames[0].f_lasti if frames else 0
        self._counts[stack] = self._counts.get(stack, 0) + 1
        if (stack, instruction) != (self._latest, self._instruction):
            self._instruction, self.view.stepped_at = instruction, self.view.now
        if stack != self._latest:
            self._latest, self.view.stirred_at = stack, self.view.now

    def report(self, sample: dict[str, Any]) -> None:
        """Of each stack it keeps the user's own frames, the innermost frame of all, and the wait that it shows."""
        counts, self._counts = self._counts, {}
        depth = _PROFILED_FRAMES if self.view.is_profiling else 1
        sample["glances"] = []
        for stack, count in counts.items():
            own = [frame for frame in stack if is_users(frame[0])][:depth]
            if stack:
                sample["glances"].append([count, own, loaders_wait(stack) or stack[0], find_wait(list(stack))[1]])
