"""A job's status as JSON, for `tracker status --json` and `/api/status` alike."""

import math
from typing import Any

from tracker.vitals import is_waiting
from tracker_proto import kinds
from tracker_proto.v1 import tracker_pb2 as pb
from tracker_proto.v1.vitals_pb2 import Vitals
from worker._common.reports import missing_of

_SOURCES = {number: name.lower() for name, number in pb.Steps.Source.items() if number}


def as_json(status: pb.JobStatus) -> dict[str, Any]:
    waiting = status.waiting
    return {
        "job": status.job or None,
        "phase": status.phase,
        "generation": status.generation,
        "restarts": status.restarts,
        "excluded": sorted(status.excluded),
        "unhealthy": sorted(status.unhealthy),
        "world_size": status.progress.world_size,
        "joined": status.progress.joined,
        "missing": missing_of(status.progress),
        "workers": [
            worker_as_json(
                one.rank if one.HasField("rank") else None, one.task_id, one.host, one.pid, one.state, one.role
            )
            for one in status.workers
        ],
        "failure": failure_as_json(status.failure) if status.HasField("failure") else None,
        "stall": _stall(status.stall) if status.HasField("stall") else None,
        "note": _stall(status.note) if status.HasField("note") else None,
        "progress": progress_as_json(status.steps),
        "stragglers": list(status.stragglers),
        "held": list(status.held),
        "debugged": list(status.debugged),
        "slowdown": status.slowdown or None,
        "hosts": [host_as_json(one) for one in status.hosts],
        "warnings": [
            {"time": one.time, "host": one.host, "kind": one.kind, "text": one.text} for one in status.warnings
        ],
        "stopped": status.stopped or None,
        "waiting": {"what": waiting.what, "arrived": waiting.arrived, "missing": list(waiting.missing)}
        if status.HasField("waiting")
        else None,
    }


def progress_as_json(steps: pb.Steps) -> dict[str, Any] | None:
    if steps.source not in _SOURCES:
        return None
    rate = float(f"{steps.per_second:.4g}") if steps.HasField("per_second") else None
    counts_steps = steps.source != pb.Steps.COLLECTIVES
    return {
        "step": steps.latest.step if counts_steps else None,
        "total": steps.total or None,
        "epoch": steps.latest.epoch if steps.latest.HasField("epoch") else None,
        "epochs": steps.epochs or None,
        "steps_per_second": rate if counts_steps else None,
        "collectives_per_second": None if counts_steps else rate,
        "eta_seconds": round(steps.left / rate, 1) if rate and steps.HasField("left") and steps.due_in >= 0 else None,
        "source": _SOURCES[steps.source],
        "loss": (steps.loss if math.isfinite(steps.loss) else "NaN") if steps.HasField("loss") else None,
    }


def failure_as_json(failure: pb.Failure) -> dict[str, Any]:
    """The job's record has the same keys."""
    return {
        "rank": None if failure.no_culprit else failure.rank,
        "host": None if failure.no_culprit else failure.host,
        "role": failure.role or None,
        "kind": kinds.name_of(failure.kind) or None,
        "cause": failure.cause,
        "traceback": failure.traceback,
        "last_lines": list(failure.last_lines),
        "consequences": list(failure.consequences),
        "step": failure.step if failure.HasField("step") else None,
        "repeats": failure.repeats,
        "is_programs": failure.is_program_bug,
        "counts_against_host": failure.counts_against_host,
        "last_reading": list(failure.last_reading),
    }


def host_as_json(vitals: Vitals) -> dict[str, Any]:
    """Sizes are in bytes. What is not known is null."""
    return {
        "host": vitals.host,
        "memory_used": vitals.memory_used if vitals.memory_limit else None,
        "memory_limit": vitals.memory_limit or None,
        "gpus": [_gpu_as_json(gpu) for gpu in vitals.gpus],
        "disks": [
            {"mount": disk.mount, "used": disk.used, "size": disk.size}
            for disk in (vitals.shared_memory, *vitals.disks)
            if disk.size
        ],
        "open_files": vitals.open_files if vitals.open_files_limit else None,
        "open_files_limit": vitals.open_files_limit or None,
        "link_errors": vitals.link_errors,
    }


def _gpu_as_json(gpu: Vitals.Gpu) -> dict[str, Any]:
    return {
        "index": gpu.index,
        "uuid": gpu.uuid or None,
        "name": gpu.name or None,
        "memory_used": gpu.memory_used if gpu.memory_total else None,
        "memory_total": gpu.memory_total or None,
        "utilization": gpu.utilization if gpu.HasField("utilization") else None,
        "power": gpu.power or None,
        "power_limit": gpu.power_limit or None,
        "waiting": is_waiting(gpu),
        "temperature": gpu.temperature if gpu.HasField("temperature") else None,
        "throttled": gpu.throttled or None,
        "fault": gpu.fault or None,
        "ranks": list(gpu.ranks),
    }


def worker_as_json(rank: int | None, task_id: str, host: str, pid: int, state: str, role: str) -> dict[str, Any]:
    return {
        "rank": rank,
        "task_id": task_id or None,
        "host": host,
        "pid": pid or None,
        "state": state,
        "role": role or None,
    }


def _stall(stall: pb.Stall) -> dict[str, Any]:
    return {
        "ranks": list(stall.ranks),
        "role": stall.role or None,
        "seconds": round(stall.seconds, 1),
        "where": stall.where or None,
        "why": stall.why,
        "killed_in_seconds": round(stall.killed_in, 1) if stall.HasField("killed_in") else None,
    }
