"""Runs the readers. A sample is a dict of JSON's types, which `worker._client.observer` reads."""

from __future__ import annotations

import os
from time import monotonic  # By name, because a script may replace it in `time`.

from .readers.base import Reader, View
from .readers.calls import Calls
from .readers.ending import Ending
from .readers.exceptions import Exceptions
from .readers.flight_recorder import FlightRecorder
from .readers.frameworks import Frameworks
from .readers.lock_files import LockFiles
from .readers.parties import Parties
from .readers.stack import Stack
from .readers.threads import Threads
from .readers.torch_counts import TorchCounts

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import Any

READERS = (Stack, TorchCounts, FlightRecorder, Calls, Parties, LockFiles, Exceptions, Ending, Frameworks, Threads)
"""In the order in which they run."""

_LONGEST_STEP = 1.5  # Any more than this passed while the process was stopped or suspended.
_MOST_ERRORS = 3  # In a row. A single one may only mean that the script changed something while it was being read.


class Sampler:
    def __init__(self, readers: Iterable[Callable[[View], Reader]] = READERS) -> None:
        """Follows the calling thread, which must be the main one."""
        self._view = View()
        self._read_at = monotonic()
        self._readers: list[Reader] = []
        self._errors: dict[Callable[..., None], int] = {}
        self._untold: dict[str, str] = {}
        for make in readers:
            try:
                self._readers.append(make(self._view))
            except Exception as error:
                self._untold[getattr(make, "subject", "one of its subjects")] = describe_error(error)

    def tick(self) -> bool:
        """Call it a few times a second. It returns whether there is news that should not wait for the next sample."""
        view, earlier, self._read_at = self._view, self._read_at, monotonic()
        view.step = min(self._read_at - earlier, _LONGEST_STEP)
        view.now += view.step
        view.is_urgent = False
        for reader in list(self._readers):
            self._run(reader, reader.tick)
        return view.is_urgent

    def sample(self, *, with_threads: bool = False, for_blame: bool = False) -> dict[str, Any]:
        """Call it about once a second, straight after a tick. Under `stopped`, each reader that stops is named once."""
        self._view.wants_threads, self._view.wants_blame = with_threads, for_blame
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
    """Gives the type and the place. The message is left out, because it may quote the script's secrets."""
    trace, place = error.__traceback__, ""
    while trace:
        place = f" at {os.path.basename(trace.tb_frame.f_code.co_filename)}:{trace.tb_lineno}"
        trace = trace.tb_next
    return type(error).__name__ + place
