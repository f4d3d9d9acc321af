"""The operations that torch has begun and completed, by its counts and its flight recorders. See docs/dev/torch.md."""

from __future__ import annotations

import os
import sys

from ..torch_groups import MOST_GROUPS, c10d, collectives_begun, groups, ranks_of, torch_version
from ..waits import SOME_COLLECTIVE, is_users
from .base import STILL_SECONDS, Reader, View

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    Entry = dict[str, Any]

NCCLS, GLOOS = "_dump_nccl_trace_json", "_dump_fr_trace_json"
_SAME_SHAPE = ("all_reduce", "broadcast", "all_gather", "reduce_scatter", "reduce")
_VARIANTS = ("_coalesced", "_base", "_into_tensor", "_tensor", "_oop")
_CALLS_BEFORE, _CALLERS_FRAMES = 4, 4
_START_EVENTS = ("TORCH_NCCL_ENABLE_TIMING", "TORCH_NCCL_DESYNC_DEBUG")
_UNREAD = {"op": SOME_COLLECTIVE, "is_on_gpu": True}


class TorchCounts(Reader):
    """How many operations each process group has begun, and whether the script has destroyed the groups."""

    subject = "torch's counts of collectives"

    def __init__(self, view: View) -> None:
        super().__init__(view)
        self._had_groups = False

    def report(self, sample: dict[str, Any]) -> None:
        view = self.view
        counts = view.torch.read(collectives_begun)
        if counts and counts != view.counts:
            if counts.keys() != view.counts.keys():
                view.counted_groups = view.torch.read(_counted_groups) or []
            view.counts, view.moved_at = counts, view.now
        self._had_groups |= counts is not None
        sample["counts"] = view.counts
        if view.counted_groups:
            sample.update(counted_groups=view.counted_groups, counts_batches=torch_version() < (2, 6))
        if self._had_groups and not groups():
            sample["is_leaving"] = True


def _counted_groups() -> list[str]:
    """Gloo and MPI count sends and receives too. NCCL and the backends that follow it do not."""
    backends = c10d()._world.pg_backend_config  # As in `cpu:gloo,cuda:nccl`.
    return [
        str(name)
        for group, name in groups()[:MOST_GROUPS]
        if ranks_of(group) and not all(one.endswith(("gloo", "mpi")) for one in backends.get(group, "gloo").split(","))
    ]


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
        self._calls: list[dict[str, Any]] = []
        self._pending: dict[str, Any] | None = None
        """None until it is read, and empty if the status misled: operations can complete out of order."""

    def tick(self) -> None:
        view = self.view
        earlier, self._statuses = self._statuses, view.torch.read(statuses) or {}
        if _completed(self._statuses) != _completed(earlier):
            view.moved_at = view.now
        if self._statuses != earlier:
            self._pending, self._calls = None, []

    def report(self, sample: dict[str, Any]) -> None:
        view = self.view
        if view.counts != self._counts:
            self._counts, self._pending, self._calls = view.counts, None, []
        if view.counted_groups and not self._statuses.get(NCCLS) and any(view.counts.values()):
            sample["recorder_variable"] = (
                "TORCH_FR_BUFFER_SIZE" if torch_version() >= (2, 8) else "TORCH_NCCL_TRACE_BUFFER_SIZE"
            )
        if (age := view.now - view.moved_at) < STILL_SECONDS:
            return
        # Sends and receives share the status's numbers with collectives, so on NCCL it can hide one that is pending.
        is_asked = view.wants_threads and bool(self._statuses.get(NCCLS))
        if is_asked or (self._pending is None and self._is_behind(GLOOS)):
            self._pending = view.torch.read(lambda: self._read([NCCLS, GLOOS] if is_asked else [GLOOS])) or {}
        if self._calls:
            sample["calls"] = self._calls
        wait = _UNREAD if self._pending is None and self._is_behind(NCCLS) and not view.op else self._pending
        if wait and not self._has_left_behind(wait):
            sample["wait"] = {**wait, "age": age}

    def _read(self, recorders: list[str]) -> dict[str, Any] | None:
        entries = entries_of(recorders)
        self._calls, wait = last_calls(entries), pending(entries)
        if wait and wait["is_on_gpu"] and wait.get("number"):
            wait["caller"] = _caller(wait["group"], wait["number"])
        return wait

    def _is_behind(self, recorder: str) -> bool:
        return any(enqueued != completed for enqueued, completed in self._statuses.get(recorder, ()))

    def _has_left_behind(self, wait: dict[str, Any]) -> bool:
        """A receive may be posted long before it is needed. A thread that does need it spins, or is in torch's wait."""
        view = self.view
        is_spinning = view.now - view.arrived_at >= STILL_SECONDS and view.now - view.busy_at < 2 * STILL_SECONDS
        return wait is not _UNREAD and "group" not in wait and not (view.op or is_spinning)


class GpuWaits(Reader):
    """How often the GPU is inside a collective. One that is slower than its peers hardly ever is."""

    subject = "the GPU's waits"

    def __init__(self, view: View) -> None:
        super().__init__(view)
        self._is_on = False
        self._glances = self._waiting = 0

    def glance(self) -> None:
        if self._is_on and (is_waiting := self.view.torch.read(_is_gpu_in_collective)) is not None:
            self._glances += 1
            if is_waiting:
                self._waiting += 1

    def report(self, sample: dict[str, Any]) -> None:
        if self._glances:
            sample["gpu_waiting"] = self._waiting / self._glances
        self._glances = self._waiting = 0
        self._is_on = bool(self.view.counted_groups) and "recorder_variable" not in sample and _has_start_events()


def _has_start_events() -> bool:
    return any(os.environ.get(variable) == "1" for variable in _START_EVENTS)


def _is_gpu_in_collective() -> bool:
    """Only start events tell. Without them, an operation that is only enqueued looks the same."""
    return any(int(one["last_started_collective"]) > int(one["last_completed_collective"]) for one in _status(NCCLS))


def statuses() -> dict[str, list[tuple[str, str]]]:
    """Returns the last operation enqueued and the last completed, for each group of each recorder. It is cheap."""
    return {
        recorder: [(one["last_enqueued_collective"], one["last_completed_collective"]) for one in _status(recorder)]
        for recorder in (NCCLS, GLOOS)
    }


def entries_of(recorders: list[str]) -> list[Entry]:
    """It costs tens of milliseconds."""
    return [entry for recorder in recorders for entry in _dump(recorder, with_entries=True).get("entries", ())]


def last_calls(entries: list[Entry]) -> list[dict[str, Any]]:
    """The collectives up to the first that is not over. NCCL can let one rank out of a call that does not match."""
    calls = [one for one in entries if not one["is_p2p"] and _op_of(one) != "coalesced"]
    end = next((index for index, one in enumerate(calls) if not _is_over(one)), len(calls) - 1)
    known = {name for group, name in groups() if ranks_of(group)}
    return [_call(one) for one in calls[max(end - _CALLS_BEFORE, 0) : end + 1] if one["process_group"][0] in known]


def pending(entries: list[Entry]) -> dict[str, Any] | None:
    """Returns the oldest operation that is not over, with collectives first."""
    batches: dict[tuple[str, int], list[Entry]] = {_batch_of(one): [] for one in entries if _op_of(one) == "coalesced"}
    unfinished = []
    for entry in entries:
        if entry["is_p2p"] and _batch_of(entry) in batches:  # It never retires. Only its batch's closing entry does.
            batches[_batch_of(entry)].append(entry)
        elif not _is_over(entry):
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
    if is_on_gpu and _has_start_events():
        wait["has_started"] = entry["state"] == "started"
    return {**wait, **_call(entry), "group": name if ranks else "", "members": ranks}


def _call(entry: Entry) -> dict[str, Any]:
    op, sizes = _op_of(entry), entry["input_sizes"]
    shape = str(sizes[0] if len(sizes) == 1 else sizes) if op in _SAME_SHAPE else ""
    return {"op": op, "group": entry["process_group"][0], "number": entry["collective_seq_id"], "shape": shape}


def _caller(group: str, number: int) -> list[tuple[str, int, str]]:
    """The user's frames that called an operation. Its rank has gone on since, and only the pickled dump has them."""
    if not (dump := getattr(sys.modules["torch._C._distributed_c10d"], "_dump_nccl_trace", None)):
        return []
    for entry in sys.modules["pickle"].loads(dump(True, True, True)).get("entries", ()):
        if (entry["process_group"][0], entry["collective_seq_id"]) == (group, number):
            frames = [(one["filename"], one["line"], one["name"]) for one in entry.get("frames", ())]
            return [frame for frame in frames if is_users(frame[0])][:_CALLERS_FRAMES]
    return []


def _is_over(entry: Entry) -> bool:
    """On gloo `state` never changes. On NCCL it changes before the watchdog retires the entry."""
    return bool(entry["retired"] or entry["state"] == "completed")


def _completed(by_recorder: dict[str, list[tuple[str, str]]]) -> list[str]:
    return [completed for each in by_recorder.values() for _, completed in each]


def _op_of(entry: Entry) -> str:
    """As the user calls it, from a name such as `nccl:recv 1<-0` or `nccl:_reduce_scatter_base`."""
    op = str(entry["profiling_name"]).partition(":")[2].partition(" ")[0].lstrip("_")
    for variant in _VARIANTS:
        op = op.removesuffix(variant)
    op = op.replace("allreduce", "all_reduce").replace("allgather", "all_gather")
    return "barrier" if op == "all_reduce_barrier" else op


def _peer_of(entry: Entry, ranks: list[int]) -> int | None:
    other = entry["profiling_name"].replace("<-", "->").partition("->")[2]
    return ranks[int(other)] if ranks and other.isdigit() else None


def _batch_of(entry: Entry) -> tuple[str, int]:
    return entry["process_group"][0], entry["p2p_seq_id"]


def _status(recorder: str) -> list[dict[str, str]]:
    return list(_dump(recorder, with_entries=False).get("pg_status", {}).values())


def _dump(recorder: str, with_entries: bool) -> Any:
    native, json = sys.modules["torch._C._distributed_c10d"], sys.modules["json"]  # torch has loaded both.
    return json.loads(getattr(native, recorder)(with_entries, False)) if hasattr(native, recorder) else {}
