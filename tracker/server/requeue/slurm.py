"""Asks Slurm about this job, and has it requeued."""

import os
import re
import subprocess
from dataclasses import dataclass

from worker._common.variables import read

_ANSWER_SECONDS = 15.0


class SlurmError(Exception):
    pass


@dataclass(frozen=True)
class SlurmJob:
    is_running: bool = True
    """Otherwise Slurm has begun to end it."""
    limit: float = float("inf")
    seconds_left: float = float("inf")
    has_timed_out: bool = False
    is_preempted: bool = False
    restarts: int = 0
    is_batch: bool = True
    allows_requeue: bool = True


def job_id() -> str:
    """One task of an array has the array's own id, which would name all of them."""
    array, task = read("SLURM_ARRAY_JOB_ID"), read("SLURM_ARRAY_TASK_ID")
    return f"{array}_{task}" if array and task else read("SLURM_JOB_ID")


def restarts() -> int:
    """How often the job had been requeued when this run began."""
    return _number(read("SLURM_RESTART_COUNT"))


def look() -> SlurmJob:
    """Blocks. Raises SlurmError."""
    return parse(_scontrol("show", "job", job_id()))


def requeue() -> None:
    """Blocks. Raises SlurmError."""
    _scontrol("requeue", job_id())


def parse(shown: str) -> SlurmJob:
    """From `scontrol show job`. Its later fields hold the user's own text, so the first of each name counts."""
    fields = dict(reversed(re.findall(r"(?<!\S)(\w+)=(\S*)", shown)))
    if "JobState" not in fields:
        raise SlurmError("scontrol does not show the job's state")
    limit, preempted_at = _seconds(fields.get("TimeLimit", "")), fields.get("PreemptTime", "")
    return SlurmJob(
        is_running=fields["JobState"] == "RUNNING",
        limit=limit,
        seconds_left=limit - min(_seconds(fields.get("RunTime", "00:00:00")), limit, 1e9),
        has_timed_out=fields["JobState"] == "TIMEOUT" or fields.get("Reason") == "TimeLimit",
        is_preempted=fields["JobState"] != "CANCELLED"
        and preempted_at[:1].isdecimal()
        and preempted_at >= fields.get("StartTime", ""),  # It may be that of an earlier run.
        restarts=_number(fields.get("Restarts", "")),
        is_batch=fields.get("BatchFlag") != "0",
        allows_requeue=fields.get("Requeue") != "0",
    )


def _seconds(span: str) -> float:
    """Slurm writes `1-02:03:04`, `02:03:04`, or a word such as UNLIMITED."""
    if not (match := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d+):(\d+)", span)):
        return float("inf")
    return sum(int(part or 0) * unit for part, unit in zip(match.groups(), (86400, 3600, 60, 1), strict=True))


def _number(text: str) -> int:
    return int(text) if text.isdecimal() else 0


def _scontrol(*words: str) -> str:
    try:
        done = subprocess.run(
            ["scontrol", *words],
            env={**os.environ, "SLURM_TIME_FORMAT": "standard"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=_ANSWER_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise SlurmError(f"scontrol does not answer within {_ANSWER_SECONDS:g} s") from None
    except OSError as error:
        raise SlurmError(f"scontrol cannot be run ({error.strerror})") from None
    if done.returncode:
        raise SlurmError(done.stderr.strip()[:300] or f"scontrol has ended with status {done.returncode}")
    return done.stdout
