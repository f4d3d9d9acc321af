"""What the thread waits in, and for whom, as far as its frames show that."""

from __future__ import annotations

import os
import sys

from ..frames import frames_of, listed, mark
from ..torch_groups import c10d, groups, ranks_of
from ..waits import SOME_WORK, STORE_OP, find_wait, is_users
from .base import STILL_SECONDS, Reader, View

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_NATIVE_WAITS = {".wait(": SOME_WORK, ".block_until_ready(": "a JAX computation"}
# The file and the function that wait, and the attribute of their `self` that has the path.
_LOCK_WAITS = {("file_baton.py", "wait"): "lock_file_path", ("_api.py", "acquire"): "lock_file"}
_LOCK_FRAMES = 3
_MEETING_VARIABLES = ("MASTER_ADDR", "MASTER_PORT")
_RENDEZVOUS = ["_create_c10d_store", "_env_rendezvous_handler"]


class Calls(Reader):
    """The call in which the thread waits for other ranks."""

    subject = "what the script waits in"

    def tick(self) -> None:
        view = self.view
        earlier, view.op = view.op, ""
        view.op, is_new_call = self._call() if find_wait(view.stack)[1] else ("", False)
        if is_new_call or view.op != earlier:
            view.entered_at = view.now
            if earlier and earlier != STORE_OP:  # It has come out of a wait. Polling the store is no progress.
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
        depth, op = find_wait(listed(frames))
        return op, bool(op) and mark(frames[depth])

    def _native_wait(self) -> str:
        """`work.wait()` has no Python frame of its own, so only the caller's line shows it."""
        view, linecache = self.view, sys.modules.get("linecache")  # Both frameworks load it.
        is_standing = view.stack and view.now - view.stood_at >= STILL_SECONDS
        if not (is_standing and linecache and (view.counts or "jax" in sys.modules)):
            return ""
        file, line, _ = view.stack[0]
        if not (is_users(file) or "/torch/distributed/" in file or "/jax/" in file):
            return ""
        source = linecache.getline(file, line)
        return next((op for text, op in _NATIVE_WAITS.items() if text in source), "")


class Parties(Reader):
    """Whom a call into torch.distributed waits for, by its arguments. Gloo records no send or receive."""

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


class LockFiles(Reader):
    """The lock file that the thread waits for. One that a killed build has left holds up every rank for ever."""

    subject = "lock files"

    def report(self, sample: dict[str, Any]) -> None:
        view = self.view
        if view.now - view.arrived_at < STILL_SECONDS:
            return
        for frame in frames_of(view.thread)[:_LOCK_FRAMES]:
            name = _LOCK_WAITS.get((os.path.basename(frame.f_code.co_filename), frame.f_code.co_name))
            if name and isinstance(path := getattr(frame.f_locals.get("self"), name, None), str):
                sample["lock_file"] = os.path.abspath(path)


class Meeting(Reader):
    """Where the script looks for its peers, while torch's rendezvous by variables waits for them."""

    subject = "where the ranks meet"

    def __init__(self, view: View) -> None:
        super().__init__(view)
        self._given = {name: os.environ.get(name) for name in _MEETING_VARIABLES}

    def report(self, sample: dict[str, Any]) -> None:
        if [function for _, _, function in self.view.stack[:2]] != _RENDEZVOUS:
            return
        for frame in frames_of(self.view.thread)[:1]:
            if frame.f_code.co_name == _RENDEZVOUS[0]:
                own = frame.f_locals
                sample["meeting"] = {
                    "address": own.get("hostname"),
                    "port": own.get("port"),
                    "rank": own.get("rank"),
                    "world_size": own.get("world_size"),
                    "replaced": [name for name, value in self._given.items() if os.environ.get(name) != value],
                }
