"""Whether the interpreter has begun to exit, and whether the program's work is over."""

from __future__ import annotations

import sys

from .. import script
from .base import Reader, View

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class Ending(Reader):
    subject = "whether the script has ended"

    def __init__(self, view: View) -> None:
        super().__init__(view)
        self._is_exiting = False

    def tick(self) -> None:
        if not self._is_exiting and script.has_ended(self.view.thread):
            self._is_exiting = self.view.is_urgent = True

    def report(self, sample: dict[str, Any]) -> None:
        sample["is_exiting"] = self._is_exiting
        # A script may start a thread and end at once. That thread is then the program, and may train for days.
        if self._is_exiting and not _has_threads_to_join():
            sample["is_leaving"] = True


def _has_threads_to_join() -> bool:
    if not (threading := sys.modules.get("threading")):
        return False
    threads = [*threading._limbo.values(), *threading._active.values()]  # `enumerate()` would wait for a lock.
    return any(not thread.daemon and thread is not threading.main_thread() for thread in threads)
