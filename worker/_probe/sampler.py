"""Runs the readers. A sample is a dict of JSON's types, which `worker._watch.samples` reads."""

from __future__ import annotations

import os
from time import monotonic  # By name, because a script may replace it in `time`.

from .channel import PROFILING
from .frames import traceback_stack
from .readers.base import Reader, View
from .readers.collectives import FlightRecorder, GpuWaits, TorchCounts
from .readers.loops import Loops, Turns
from .readers.program import Exceptions, Frameworks, Locals, ScriptEnd
from .readers.stacks import Profiler, Stack, Threads
from .readers.waiting import Calls, LockFiles, Parties

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import Any

READERS = (
    *(Stack, TorchCounts, FlightRecorder, Calls, Parties, LockFiles, Exceptions, ScriptEnd, Frameworks, Threads),
    *(Profiler, GpuWaits, Loops, Turns, Locals),
)
"""In the order in which they run."""

_GOLDEN = 0.6180339887
_LONGEST_STEP = 1.5  # Any more than this passed while the process was stopped or suspended.
_MOST_ERRORS = 3  # In a row. A single one may only mean that the script changed something while it was being read.


class Sampler:
    def __init__(self, readers: Iterable[Callable[[View], Reader]] = READERS) -> None:
        """Follows the calling thread, which must be the main one."""
        self._view = View()
        self._read_at = monotonic()
        self._glances_per_second = 0
        self._glance_at = self._jitter = 0.0
        self._readers: list[Reader] = []
        self._errors: dict[Callable[..., None], int] = {}
        self._untold: dict[str, str] = {}
        for make in readers:
            try:
                self._readers.append(make(self._view))
            except Exception as error:
                self._untold[getattr(make, "subject", "one of its subjects")] = describe_error(error)

    def set_glances(self, per_second: int) -> None:
        self._glances_per_second, self._view.is_profiling = per_second, per_second == PROFILING

    def glance(self, until: float) -> float:
        """Takes a glance if one is due. Returns the seconds until the next one, or until the time `until`."""
        now = monotonic()
        if not self._glances_per_second:
            return max(until - now, 0)
        if now >= self._glance_at:
            for reader in [reader for reader in self._readers if type(reader).glance is not Reader.glance]:
                self._run(reader, reader.glance)
            # Even gaps could fall in with the rhythm of the script's steps, and then always find it in one place.
            self._jitter = (self._jitter + _GOLDEN) % 1
            self._glance_at = now + (0.5 + self._jitter) / self._glances_per_second
        return max(min(self._glance_at, until) - now, 0)

    def tick(self) -> bool:
        """Call it a few times a second. It returns whether there is news that should not wait for the next sample."""
        view, earlier, self._read_at = self._view, self._read_at, monotonic()
        view.step = min(self._read_at - earlier, _LONGEST_STEP)
        view.now += view.step
        view.is_urgent = False
        for reader in list(self._readers):
            self._run(reader, reader.tick)
        return view.is_urgent

    def sample(
        self, *, with_threads: bool = False, for_blame: bool = False, with_locals: bool = False
    ) -> dict[str, Any]:
        """Call it about once a second, straight after a tick. Under `stopped`, each reader that stops is named once."""
        self._view.wants_threads, self._view.wants_blame = with_threads, for_blame
        self._view.wants_locals = with_locals
        sample: dict[str, Any] = {}
        for reader in list(self._readers):
            self._run(reader, reader.report, sample)
        if self._untold:
            sample["stopped"], self._untold = self._untold, {}
        return sample

    def _run(self, reader: Reader, step: Callable[..., None], *arguments: Any) -> None:
        try:
            step(*arguments)
            self._errors.pop(step, None)
        except Exception as error:
            self._errors[step] = self._errors.get(step, 0) + 1
            if self._errors[step] >= _MOST_ERRORS:
                self._readers.remove(reader)
                self._untold[reader.subject] = describe_error(error)


def describe_error(error: BaseException) -> str:
    """Gives the type and place of a caught error. The message is left out, since it may quote the script's secrets."""
    file, line, _ = traceback_stack(error)[0]
    return f"{type(error).__name__} at {os.path.basename(file)}:{line}"
