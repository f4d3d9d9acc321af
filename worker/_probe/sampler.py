"""Follows one thread. A sample is a dict of JSON types, which `worker._client.observer` reads."""

from __future__ import annotations

import _thread
import atexit
import os
import sys
import time

from . import torch_counts, waits
from .exceptions import Exceptions
from .frames import frames_of, listed, mark, stack_of, without_gc

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, TypeVar

    _T = TypeVar("_T")

_LONGEST_STEP = 1.5  # Any more than this passed while the process was stopped or suspended.
_MOST_THREADS = 16
_RUNNING_CPU_SHARE = 0.0015  # A blocked thread may wake to check for signals, but uses less than this.
_STILL_SECONDS = 0.7
_LOCK_SECONDS = 2.0
_NATIVE_WAITS = {".wait(": "work.wait()", ".block_until_ready(": "a JAX computation"}
_FRAMEWORKS = ("torch", "jax", "xgboost", "worker")
_monotonic = time.monotonic


class Sampler:
    def __init__(self) -> None:
        """Follows the calling thread, which must be the main one."""
        self._thread = _thread.get_ident()
        self._cpu_clock = time.pthread_getcpuclockid(self._thread) if hasattr(time, "pthread_getcpuclockid") else None
        self._exceptions = Exceptions(self._thread)
        self._torch_lock = _thread.allocate_lock()
        self._holds_for_fork = self._had_groups = self._is_pending = False
        self._read_at, self._now = _monotonic(), 0.0
        self._moved_at = self._entered_at = self._stood_at = self._cpu = 0.0
        self._stack: list[waits.Frame] = []
        self._op = ""
        self._counts: dict[str, int] = {}
        self._completed: list[str] = []
        self._parties: dict[str, Any] | None = None
        self._pending: dict[str, Any] | None = None
        """Empty if the counts were misleading: gloo's threads can complete operations out of order."""
        self._ticks = self._waiting_ticks = 0
        # A thread that is inside torch when the interpreter ends aborts the process. So the lock is taken, and kept.
        atexit.register(self._torch_lock.acquire, True, _LOCK_SECONDS)
        os.register_at_fork(before=self._before_fork, after_in_parent=self._after_fork, after_in_child=self._after_fork)

    def tick(self) -> None:
        """A few times a second."""
        earlier, self._read_at = self._read_at, _monotonic()
        step = min(self._read_at - earlier, _LONGEST_STEP)
        self._now = now = self._now + step
        frames = frames_of(self._thread)
        stack = listed(frames)
        depth, op = waits.find_wait(stack)
        is_new_call = bool(op) and mark(frames[depth])
        del frames  # At once, or the variables of a call that has returned meanwhile would be freed on this thread.
        self._exceptions.note(self._read_at)
        if is_new_call or op != self._op:
            self._entered_at, self._parties = now, None
            if self._op and self._op != waits.STORE_OP:  # It has come out of a wait. Polling the store is no progress.
                self._moved_at = now
        cpu = time.clock_gettime(self._cpu_clock) if self._cpu_clock is not None else 0.0
        if stack != self._stack or cpu - self._cpu > _RUNNING_CPU_SHARE * max(step, 0.25):
            self._stood_at = now
        self._stack, self._op, self._cpu = stack, op, cpu
        completed, self._is_pending = self._in_torch(torch_counts.completions) or ([], False)
        if completed != self._completed:
            self._completed, self._moved_at, self._pending = completed, now, None
        self._ticks += 1
        self._waiting_ticks += (self._is_pending and self._pending != {}) or bool(op)

    def sample(self, *, with_threads: bool = False, for_blame: bool = False) -> dict[str, Any]:
        """About once a second, straight after a tick."""
        now, counts = self._now, self._in_torch(torch_counts.counts)
        if counts and counts != self._counts:
            self._counts, self._moved_at, self._pending = counts, now, None
        self._had_groups |= counts is not None
        sample = {
            "stack": self._stack,
            "wait": self._wait(),
            "still": now - self._moved_at,
            "standing": now - self._stood_at,
            "counts": self._counts,
            "waiting_share": self._waiting_ticks / max(self._ticks, 1),
            "has_framework": any(name in sys.modules for name in _FRAMEWORKS),
            "is_leaving": (self._had_groups and not torch_counts.has_groups()) or self._has_ended(),
            "raised": self.raised(for_blame),
            "threads": self._other_stacks() if with_threads else [],
        }
        self._ticks = self._waiting_ticks = 0
        return sample

    def raised(self, in_full: bool) -> dict[str, Any] | None:
        return self._exceptions.describe(_monotonic(), in_full)

    def _has_ended(self) -> bool:
        return bool(self._stack) and self._stack[-1][2] not in ("<module>", "_run_module_as_main")

    def _wait(self) -> dict[str, Any] | None:
        if self._is_pending and self._pending is None and self._now - self._moved_at >= _STILL_SECONDS:
            self._pending = self._in_torch(torch_counts.pending) or {}
        if self._is_pending and self._pending:
            return {**self._pending, "age": self._now - self._moved_at}
        op = self._op or self._native_wait()
        # One call is one wait, whatever other threads complete meanwhile.
        age = self._now - (self._entered_at if self._op else max(self._stood_at, self._moved_at))
        if self._op and self._parties is None and age >= _STILL_SECONDS:
            self._parties = self._parties_by_frame()
        return {"op": op, "age": age, **(self._parties or {})} if op else None

    def _parties_by_frame(self) -> dict[str, Any]:
        frames = frames_of(self._thread)
        depth, op = waits.find_wait(listed(frames))
        return (op and self._in_torch(lambda: torch_counts.parties(frames[depth], op))) or {}

    def _native_wait(self) -> str:
        """`work.wait()` has no Python frame of its own, so only the caller's line shows it."""
        if not (
            self._stack and self._now - self._stood_at >= _STILL_SECONDS and (self._counts or "jax" in sys.modules)
        ):
            return ""
        file, line, _ = self._stack[0]
        if not (waits.is_users(file) or "/torch/distributed/" in file or "/jax/" in file):
            return ""
        source = sys.modules["linecache"].getline(file, line)  # Both frameworks have loaded it.
        return next((op for text, op in _NATIVE_WAITS.items() if text in source), "")

    def _other_stacks(self) -> list[list[waits.Frame]]:
        others = set(without_gc(sys._current_frames)) - {self._thread, _thread.get_ident()}
        stacks = (stack_of(thread) for thread in sorted(others)[: 8 * _MOST_THREADS])
        return [stack for stack in stacks if any(waits.is_users(frame[0]) for frame in stack)][:_MOST_THREADS]

    def _in_torch(self, read: Callable[[], _T]) -> _T | None:
        if not self._torch_lock.acquire(False):
            return None
        try:
            return read() if torch_counts.has_groups() else None
        except Exception:  # Another version of torch. Stacks alone still tell much.
            return None
        finally:
            self._torch_lock.release()

    def _before_fork(self) -> None:
        """The child would inherit any mutex that we hold inside torch."""
        self._holds_for_fork = self._torch_lock.acquire(True, 0.2)

    def _after_fork(self) -> None:
        if self._holds_for_fork:
            self._holds_for_fork = False
            self._torch_lock.release()
