"""The variables in the user's frames. They are read only when somebody asks for them."""

from __future__ import annotations

import _thread
import sys

from .. import script, variables
from ..frames import frames_of, without_gc
from .base import Reader

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_MOST_THREADS, _THREADS_READ = 4, 128


class Locals(Reader):
    subject = "variables"

    def report(self, sample: dict[str, Any]) -> None:
        if self.view.wants_locals:
            sample["locals"] = without_gc(of_threads, self.view.thread)


def of_threads(main: int) -> list[list[variables.Scope]]:
    """That thread's scopes, and then those of a few others that run the user's code."""
    error = script.uncaught(main)
    threads = [variables.of_traceback(error) if error is not None else _of_thread(main)]
    for other in sorted(sys._current_frames().keys() - {main, _thread.get_ident()})[:_THREADS_READ]:
        if len(threads) <= _MOST_THREADS and (scopes := _of_thread(other)):
            threads.append(scopes)
    return threads


def _of_thread(thread: int) -> list[variables.Scope]:
    return variables.of_frames([(frame, frame.f_lineno or 0) for frame in frames_of(thread)])
