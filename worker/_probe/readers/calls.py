"""The call in which the thread waits for other ranks, as far as its stack shows one."""

from __future__ import annotations

import sys

from .. import waits
from ..frames import frames_of, listed, mark
from .base import STILL_SECONDS, Reader

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_NATIVE_WAITS = {".wait(": waits.SOME_WORK, ".block_until_ready(": "a JAX computation"}


class Calls(Reader):
    subject = "what the script waits in"

    def tick(self) -> None:
        view = self.view
        earlier, view.op = view.op, ""
        view.op, is_new_call = self._call() if waits.find_wait(view.stack)[1] else ("", False)
        if is_new_call or view.op != earlier:
            view.entered_at = view.now
            if earlier and earlier != waits.STORE_OP:  # It has come out of a wait. Polling the store is no progress.
                view.moved_at = view.now

    def report(self, sample: dict[str, Any]) -> None:
        view = self.view
        if "wait" not in sample and (op := view.op or self._native_wait()):
            # One call is one wait, whatever other threads complete meanwhile.
            since = view.entered_at if view.op else max(view.stood_at, view.moved_at)
            sample["wait"] = {"op": op, "age": view.now - since}
        sample["still"] = view.now - view.moved_at

    def _call(self) -> tuple[str, bool]:
        """Returns the wait's name, and whether this call of it is seen for the first time."""
        frames = frames_of(self.view.thread)
        depth, op = waits.find_wait(listed(frames))
        return op, bool(op) and mark(frames[depth])

    def _native_wait(self) -> str:
        """`work.wait()` has no Python frame of its own, so only the caller's line shows it."""
        view, linecache = self.view, sys.modules.get("linecache")  # Both frameworks load it.
        is_standing = view.stack and view.now - view.stood_at >= STILL_SECONDS
        if not (is_standing and linecache and (view.counts or "jax" in sys.modules)):
            return ""
        file, line, _ = view.stack[0]
        if not (waits.is_users(file) or "/torch/distributed/" in file or "/jax/" in file):
            return ""
        source = linecache.getline(file, line)
        return next((op for text, op in _NATIVE_WAITS.items() if text in source), "")
