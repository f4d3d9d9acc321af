"""Where the thread's time goes, by frequent glances at its stack."""

from __future__ import annotations

from ..frames import frames_of, listed
from ..waits import find_wait, is_users, loaders_wait
from .base import Reader, View

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ..waits import Frame

_PROFILED_FRAMES = 12


class Glances(Reader):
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
        depth, sample["glances"] = _PROFILED_FRAMES if self.view.is_profiling else 1, []
        for stack, count in counts.items():
            own = [frame for frame in stack if is_users(frame[0])][:depth]
            if stack:
                sample["glances"].append([count, own, loaders_wait(stack) or stack[0], find_wait(list(stack))[1]])
