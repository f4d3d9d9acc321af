"""Whom a call into torch.distributed waits for, by its arguments. Gloo records no send or receive."""

from __future__ import annotations

from ..frames import frames_of, listed
from ..torch_groups import c10d, groups, ranks_of
from ..waits import find_wait
from .base import STILL_SECONDS, Reader, View

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class Parties(Reader):
    subject = "the arguments of torch's collectives"

    def __init__(self, view: View) -> None:
        super().__init__(view)
        self._entered_at = -1.0
        self._parties: dict[str, Any] = {}

    def report(self, sample: dict[str, Any]) -> None:
        view, wait = self.view, sample.get("wait")
        is_recorded = wait and ("group" in wait or "peer" in wait)
        if wait and view.op and not is_recorded and wait["age"] >= STILL_SECONDS:
            if self._entered_at != view.entered_at:  # Each call is read once.
                self._parties = view.torch.read(self._read) or {}
                self._entered_at = view.entered_at
            wait.update(self._parties)

    def _read(self) -> dict[str, Any]:
        frames = frames_of(self.view.thread)
        depth, op = find_wait(listed(frames))
        if not op or frames[depth].f_globals is not vars(c10d()) or "group" not in frames[depth].f_locals:
            return {}
        arguments = frames[depth].f_locals
        group = arguments["group"] or c10d()._world.default_pg
        if not (ranks := ranks_of(group)):
            return {}
        if not op.startswith(("send", "recv")):
            return {"group": str(dict(groups())[group]), "members": ranks}
        side = "dst" if op.startswith("send") else "src"
        within = arguments.get(f"group_{side}")
        return {"peer": arguments.get(side) if within is None else ranks[within]}
