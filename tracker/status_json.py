"""A job's status as JSON, for `tracker status --json` and `/api/status` alike."""

from typing import Any

from tracker_proto import kinds
from tracker_proto.v1 import tracker_pb2 as pb
from worker._common.reports import missing_of


def as_json(status: pb.JobStatus) -> dict[str, Any]:
    waiting, stall = status.waiting, status.stall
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
            worker_as_json(one.rank if one.HasField("rank") else None, one.task_id, one.host, one.pid, one.state)
            for one in status.workers
        ],
        "failure": failure_as_json(status.failure) if status.HasField("failure") else None,
        "stall": {
            "ranks": list(stall.ranks),
            "seconds": round(stall.seconds, 1),
            "where": stall.where or None,
            "why": stall.why,
        }
        if status.HasField("stall")
        else None,
        "stopped": status.stopped or None,
        "waiting": {"what": waiting.what, "arrived": waiting.arrived, "missing": list(waiting.missing)}
        if status.HasField("waiting")
        else None,
    }


def failure_as_json(failure: pb.Failure) -> dict[str, Any]:
    """The job's record has the same keys."""
    return {
        "rank": None if failure.no_culprit else failure.rank,
        "host": None if failure.no_culprit else failure.host,
        "kind": kinds.name_of(failure.kind) or None,
        "cause": failure.cause,
        "traceback": failure.traceback,
        "last_lines": list(failure.last_lines),
        "consequences": list(failure.consequences),
    }


def worker_as_json(rank: int | None, task_id: str, host: str, pid: int, state: str) -> dict[str, Any]:
    return {"rank": rank, "task_id": task_id or None, "host": host, "pid": pid or None, "state": state}
