"""What torch's process groups have begun and completed. Every call here is private to torch, and may stop working."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

_RECORDERS = ("_dump_nccl_trace_json", "_dump_fr_trace_json")  # NCCL has a flight recorder of its own.
_SAME_SHAPE = ("all_reduce", "broadcast")
_MOST_GROUPS = 64


def has_groups() -> bool:
    return bool(_groups())


def counts() -> dict[str, int]:
    """Operations begun, sends and receives too, by the name of the group."""
    begun = {}
    for group, name in _groups()[:_MOST_GROUPS]:
        try:
            begun[str(name)] = int(group._get_sequence_number_for_group())
        except Exception:  # Not every backend counts.
            continue
    return begun


def completions() -> tuple[list[str], bool]:
    """Marks that change when an operation completes, and whether any is pending. It costs microseconds."""
    statuses = [status for dump in _dumps(with_entries=False) for status in dump.get("pg_status", {}).values()]
    completed = [status["last_completed_collective"] for status in statuses]
    return completed, completed != [status["last_enqueued_collective"] for status in statuses]


def pending() -> dict[str, Any] | None:
    """The oldest operation that is not over. It costs tens of milliseconds."""
    entries = [entry for dump in _dumps(with_entries=True) for entry in dump.get("entries", ())]
    # On gloo `state` never changes. On NCCL it changes before the watchdog retires the entry.
    entries = [entry for entry in entries if not entry["retired"] and entry["state"] != "completed"]
    if not entries:
        return None
    entry = min(entries, key=lambda entry: entry["time_created_ns"])
    op, _, route = entry["profiling_name"].partition(":")[2].partition(" ")  # As in `nccl:recv 1<-0`.
    name = entry["process_group"][0]
    ranks = _ranks(next((group for group, its_name in _groups() if its_name == name), None))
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


def parties(frame: FrameType, op: str) -> dict[str, Any]:
    """Whom a call into torch.distributed waits for, by its arguments. Gloo records no send or receive."""
    if frame.f_globals is not getattr(_c10d(), "__dict__", None) or not has_groups() or "group" not in frame.f_locals:
        return {}
    arguments = frame.f_locals
    group = arguments["group"] or _c10d()._world.default_pg
    if not (ranks := _ranks(group)):
        return {}
    if not op.startswith(("send", "recv")):
        return {"group": str(dict(_groups())[group]), "members": ranks}
    side = "dst" if op.startswith("send") else "src"
    within = arguments.get(f"group_{side}")
    return {"peer": arguments.get(side) if within is None else ranks[within]}


def _c10d() -> Any:
    return sys.modules.get("torch.distributed.distributed_c10d")


def _groups() -> list[tuple[Any, str]]:
    world = vars(module).get("_world") if (module := _c10d()) else None
    return list(world.pg_names.items()) if world else []


def _ranks(group: Any) -> list[int]:
    """The job's ranks, in the group's order. None where the script numbers its processes in a way of its own."""
    world = _c10d()._world
    whole = world.default_pg
    if whole is None or os.environ.get("RANK", str(whole.rank())) != str(whole.rank()):
        return []
    return list(world.pg_group_ranks.get(group, ()))


def _dumps(with_entries: bool) -> list[Any]:
    native, json = sys.modules["torch._C._distributed_c10d"], sys.modules["json"]  # torch has loaded both.
    return [json.loads(getattr(native, name)(with_entries, True)) for name in _RECORDERS if hasattr(native, name)]
