"""The lock file for which the thread waits. One that a killed build has left behind holds up every rank for ever."""

from __future__ import annotations

import os

from ..frames import frames_of
from .base import STILL_SECONDS, Reader

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# The file and the function that wait, and the attribute of their `self` that has the path.
_WAITS = {("file_baton.py", "wait"): "lock_file_path", ("_api.py", "acquire"): "lock_file"}
_DEEPEST = 3


class LockFiles(Reader):
    subject = "lock files"

    def report(self, sample: dict[str, Any]) -> None:
        view = self.view
        if view.now - view.arrived_at < STILL_SECONDS:
            return
        for frame in frames_of(view.thread)[:_DEEPEST]:
            name = _WAITS.get((os.path.basename(frame.f_code.co_filename), frame.f_code.co_name))
            if name and isinstance(path := getattr(frame.f_locals.get("self"), name, None), str):
                sample["lock_file"] = os.path.abspath(path)
