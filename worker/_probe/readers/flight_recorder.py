"""The operation that torch has begun and not completed, from its flight recorders."""

from __future__ import annotations

import sys

from ..torch_groups import groups, ranks_of
from .base import STILL_SECONDS, Reader, View

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_RECORDERS = ("_dump_nccl_trace_json", "_dump_fr_trace_json")  # NCCL has a flight recorder of its own.
_SAME_SHAPE = ("all_reduce", "broadcast")


class FlightRecorder(Reader):
    subject = "torch's flight recorder"

    def __init__(self, view: View) -> None:
        super().__init__(view)
        self._completed: list[str] = []
        self._counts = view.counts
        self._is_behind = False
        self._pending: dict[str, Any] | None = None
        """None until it is read, and empty if the marks misled: gloo's threads can complete operations out of order."""

    def tick(self) -> None:
        view = self.view
        view.is_pending = self._is_behind = False
        completed, self._is_behind = view.torch.read(completions) or ([], False)
        if completed != self._completed:
            self._completed, view.moved_at, self._pending = completed, view.now, None
        view.is_pending = self._is_behind and self._pending != {}

    def report(self, sample: dict[str, Any]) -> None:
        view = self.view
        if view.counts != self._counts:
            self._counts, self._pending = view.counts, None
        if self._is_behind and self._pending is None and view.now - view.moved_at >= STILL_SECONDS:
            view.is_pending = False  # It stays so if this read is the reader's last.
            self._pending = view.torch.read(pending) or {}
            view.is_pending = bool(self._pending)
        if self._is_behind and self._pending:
            sample["wait"] = {**self._pending, "age": view.now - view.moved_at}


def completions() -> tuple[list[str], bool]:
    """Returns marks that change when an operation completes, and whether any is pending. It costs microseconds."""
    statuses = [status for dump in _dumps(with_entries=False) for status in dump.get("pg_status", {}).values()]
    completed = [status["last_completed_collective"] for status in statuses]
    return completed, completed != [status["last_enqueued_collective"] for status in statuses]


def pending() -> dict[str, Any] | None:
    """Returns the oldest operation that is not over. It costs tens of milliseconds."""
    entries = [entry for dump in _dumps(with_entries=True) for entry in dump.get("entries", ())]
    # On gloo `state` never changes. On NCCL it changes before the watchdog retires the entry.
    entries = [entry for entry in entries if not entry["retired"] and entry["state"] != "completed"]
    if not entries:
        return None
    entry = min(entries, key=lambda entry: entry["time_created_ns"])
    op, _, route = entry["profiling_name"].partition(":")[2].partition(" ")  # As in `nccl:recv 1<-0`.
    name = entry["process_group"][0]
    ranks = ranks_of(next((group for group, its_name in groups() if its_name == name), None))
    if entry["is_p2p"]:
        other = route.replace("<-", "->").partition("->")[2]
        return {"op": op, "peer": ranks[int(other)] if ranks and other.isdigit() else None}
    shape = str(entry["input_sizes"]) if op in _SAME_SHAPE else ""
    return {
        "op": op,
        "group": name if ranks else "",
        "members": ranks,
        "number": entry["collective_seq_id"],
        "shape": shape,
    }


def _dumps(with_entries: bool) -> list[Any]:
    native, json = sys.modules["torch._C._distributed_c10d"], sys.modules["json"]  # torch has loaded both.
    return [json.loads(getattr(native, name)(with_entries, True)) for name in _RECORDERS if hasattr(native, name)]
