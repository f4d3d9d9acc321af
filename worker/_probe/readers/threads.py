"""The stacks of the other threads that run the user's code."""

from __future__ import annotations

import _thread
import sys

from ..frames import stack_of, without_gc
from ..waits import is_users, waits_for_threads
from .base import STILL_SECONDS, Reader

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_MOST_THREADS = 16


class Threads(Reader):
    subject = "other threads' stacks"

    def report(self, sample: dict[str, Any]) -> None:
        view = self.view
        if view.wants_threads or (view.now - view.arrived_at >= STILL_SECONDS and waits_for_threads(view.stack)):
            others = set(without_gc(sys._current_frames)) - {view.thread, _thread.get_ident()}
            stacks = (stack_of(thread) for thread in sorted(others)[: 8 * _MOST_THREADS])
            sample["threads"] = [stack for stack in stacks if any(is_users(frame[0]) for frame in stack)][
                :_MOST_THREADS
            ]
