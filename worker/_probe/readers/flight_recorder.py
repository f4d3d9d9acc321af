"""The operation that torch has begun and not completed, from its flight recorders. docs/gpus.md has their facts."""

from __future__ import annotations

import os
import sys

from ..torch_groups import groups, ranks_of, torch_version
from ..waits import SOME_COLLECTIVE
from .base import STILL_SECONDS, Reader, View

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    Entry = dict[str, Any]

NCCLS, GLOOS = "_dump_nccl_trace_json", "_dump_fr_trace_json"
_SAME_SHAPE = ("all_reduce", "broadcast")
_START_EVENTS = ("TORCH_NCCL_ENABLE_TIMING", "TORCH_NCCL_DESYNC_DEBUG")
_UNREAD = {"op": SOME_COLLECTIVE, "is_on_gpu": True}


class FlightRecorder(Reader):
    """The status is read all the time, and the entries only once the thread has stopped moving.

    NCCL's entries wait even until the tracker asks. Reading them queries CUDA, which can break the capture of a graph,
    and blocks if the driver is wedged.
    """

    subject = "torch's flight recorder"

    def __init__(self, view: View) -> None:
        super().__init__(view)
        self._statuses: dict[str, list[tuple[str, str]]] = {}
        self._counts = view.counts
        self._pending: dict[str, Any] | None = None
        """None until it is read, and empty if the status misled: operations can complete out of order."""

    def tick(self) -> None:
        view = self.view
        earlier, self._statuses = self._statuses, view.torch.read(statuses) or {}
        if _completed(self._statuses) != _completed(earlier):
            view.moved_at = view.now
        if self._statuses != earlier:
            self._pending = None

    def report(self, sample: dict[str, Any]) -> None:
        view = self.view
        if view.counts != self._counts:
            self._counts, self._pending = view.counts, None
        if view.counted_groups and not self._statuses.get(NCCLS) and any(view.counts.values()):
            sample["recorder_variable"] = (
                "TORCH_FR_BUFFER_SIZE" if torch_version() >= (2, 8) else "TORCH_NCCL_TRACE_BUFFER_SIZE"
            )
        if (age := view.now - view.moved_at) < STILL_SECONDS:
            return
        # Sends and receives share the status's numbers with collectives, so on NCCL it can hide one that is pending.
        is_asked = view.wants_threads and bool(self._statuses.get(NCCLS))
        if is_asked or (self._pending is None and self._is_behind(GLOOS)):
            self._pending = view.torch.read(lambda: pending([NCCLS, GLOOS] if is_asked else [GLOOS])) or {}
        wait = _UNREAD if self._pending is None and self._is_behind(NCCLS) and not view.op else self._pending
        if wait and not self._has_left_behind(wait):
            sample["wait"] = {**wait, "age": age}

    def _is_behind(self, recorder: str) -> bool:
        return any(enqueued != completed for enqueued, completed in self._statuses.get(recorder, ()))

    def _has_left_behind(self, wait: dict[str, Any]) -> bool:
        """A receive may be posted long before it is needed. A thread that does need it spins, or is in torch's wait."""
        view = self.view
        is_spinning = view.now - view.arrived_at >= STILL_SECONDS and view.now - view.busy_at < 2 * STILL_SECONDS
        return wait is not _UNREAD and "group" not in wait and not (view.op or is_spinning)


def has_start_events() -> bool:
    return any(os.environ.get(variable) == "1" for variable in _START_EVENTS)


def is_gpu_in_collective() -> bool:
    """Only start events tell. Without them, an operation that is only enqueued looks the same."""
    groups = _dump(NCCLS, with_entries=False).get("pg_status", {}).values()
    return any(int(one["last_started_collective"]) > int(one["last_completed_collective"]) for one in groups)


def statuses() -> dict[str, list[tuple[str, str]]]:
    """Returns the last operation enqueued and the last completed, for each group of each recorder. It is cheap."""
    return {
        recorder: [
            (status["last_enqueued_collective"], status["last_completed_collective"])
            for status in _dump(recorder, with_entries=False).get("pg_status", {}).values()
        ]
        for recorder in (NCCLS, GLOOS)
    }


def pending(recorders: list[str]) -> dict[str, Any] | None:
    """Returns the oldest operation that is not over, with collectives first. It costs tens of milliseconds."""
    entries = [entry for recorder in recorders for entry in _dump(recorder, with_entries=True).get("entries", ())]
    batches: dict[tuple[str, int], list[Entry]] = {_batch_of(one): [] for one in entries if _op_of(one) == "coalesced"}
    unfinished = []
    for entry in entries:
        if entry["is_p2p"] and _batch_of(entry) in batches:  # It never retires. Only its batch's closing entry does.
            batches[_batch_of(entry)].append(entry)
        # On gloo `state` never changes. On NCCL it changes before the watchdog retires the entry.
        elif not entry["retired"] and entry["state"] != "completed":
            unfinished.append(entry)
    if not unfinished:
        return None
    entry = min(unfinished, key=lambda entry: (entry["is_p2p"], entry["time_created_ns"]))
    name, op, is_on_gpu = entry["process_group"][0], _op_of(entry), entry["profiling_name"].startswith("nccl")
    ranks = ranks_of(next((group for group, its_name in groups() if its_name == name), None))
    wait: dict[str, Any] = {"op": op, "is_on_gpu": is_on_gpu}
    if entry["is_p2p"]:
        return {**wait, "peer": _peer_of(entry, ranks)}
    # Collectives can be coalesced too, and those have the number of the last batch, whose parts are older than they.
    parts = batches[_batch_of(entry)] if op == "coalesced" else []
    if parts and parts[-1]["collective_seq_id"] == entry["collective_seq_id"] and ranks:
        peers = {way: [_peer_of(one, ranks) for one in parts if _op_of(one) == way] for way in ("send", "recv")}
        return {**wait, "op": "batch_isend_irecv", "sends_to": peers["send"], "receives_from": peers["recv"]}
    if is_on_gpu and has_start_events():
        wait["has_started"] = entry["state"] == "started"
    shape = str(entry["input_sizes"]) if op in _SAME_SHAPE else ""
    return {
        **wait,
        "group": name if ranks else "",
        "members": ranks,
        "number": entry["collective_seq_id"],
        "shape": shape,
    }


def _completed(by_recorder: dict[str, list[tuple[str, str]]]) -> list[str]:
    return [completed for each in by_recorder.values() for _, completed in each]


def _op_of(entry: Entry) -> str:
    """From a name such as `nccl:recv 1<-0`."""
    op = str(entry["profiling_name"]).partition(":")[2].partition(" ")[0]
    return "barrier" if op == "all_reduce_barrier" else op


def _peer_of(entry: Entry, ranks: list[int]) -> int | None:
    other = entry["profiling_name"].replace("<-", "->").partition("->")[2]
    return ranks[int(other)] if ranks and other.isdigit() else None


def _batch_of(entry: Entry) -> tuple[str, int]:
    return entry["process_group"][0], entry["p2p_seq_id"]


def _dump(recorder: str, with_entries: bool) -> Any:
    native, json = sys.modules["torch._C._distributed_c10d"], sys.modules["json"]  # torch has loaded both.
    return json.loads(getattr(native, recorder)(with_entries, False)) if hasattr(native, recorder) else {}
