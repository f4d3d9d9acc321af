"""Asks Slurm about this job, and has it requeued.

A job inherits the variables of the job that submitted it, and Slurm replaces only those that apply to the new one. So
SLURM_JOB_ID is ours, but SLURM_ARRAY_* and SLURM_RESTART_COUNT may be another job's. We ask for those.
"""

import contextlib
import math
import os
import random
import re
import subprocess
import time
from dataclasses import dataclass

from worker._common.variables import read

_ANSWER_SECONDS = 15.0
_QUESTIONS_A_SECOND = 100
_LONGEST_SPREAD = 10.0  # The answer must come within the default grace.
_ATTEMPTS = 2
_WARNING_SECONDS = 900.0
_EARLY_SIGNAL_SECONDS = 60.0  # Slurm may send the signal of `sbatch --signal` this much too soon.
_RUNNING = ("RUNNING", "CONFIGURING", "RESIZING", "SIGNALING", "STOPPED", "SUSPENDED")
_FOR_THE_USERS_SCONTROL = ("SCONTROL_", "SLURM_CLUSTERS")  # They change its format, or the cluster that it asks.


class SlurmError(Exception):
    pass


@dataclass(frozen=True)
class SlurmJob:
    name: str
    """Names this job alone. One task of an array has the array's own id, which would name all of them."""
    state: str
    limit: float
    seconds_left: float
    ends_at: float
    """When Slurm will begin to end it, or has. Like `preempted_at`, it is a Unix time, or infinite for none."""
    preempted_at: float
    has_timed_out: bool
    restarts: int
    is_batch: bool
    allows_requeue: bool

    @property
    def is_running(self) -> bool:
        """Otherwise Slurm has begun to end it, and sends SIGKILL after its KillWait."""
        return self.state in _RUNNING

    @property
    def is_in_grace(self) -> bool:
        """It is preempted, and runs on for its GraceTime."""
        return self.is_running and self.preempted_at < math.inf

    @property
    def is_near_limit(self) -> bool:
        """Nothing but its time tells the warning of `sbatch --signal` from somebody's `kill`."""
        return self.seconds_left <= min(_WARNING_SECONDS, self.limit / 2 + _EARLY_SIGNAL_SECONDS)


def job_id() -> str:
    return read("SLURM_JOB_ID")


def look() -> SlurmJob:
    """Blocks. Raises SlurmError."""
    return parse(_scontrol("show", "job", job_id()), job_id())


def is_ending_job() -> bool:
    """Whether Slurm is ending this job, or is about to. False if it does not say. Blocks.

    If so, and without --grace, we do not count the ranks' time to save. Slurm ends a GraceTime or a time limit late,
    whenever it next looks, adds its KillWait, and then sends SIGKILL itself. After somebody's `kill` that never comes,
    and a rank that does not end would keep its nodes until the time limit.
    """
    if not job_id():
        return False
    # Every launcher of a job comes here in the same moment, so each first waits for a random part of a spread.
    nodes = read("SLURM_JOB_NUM_NODES")
    spread = min((int(nodes) if nodes.isdecimal() else 1) / _QUESTIONS_A_SECOND, _LONGEST_SPREAD)
    for attempt in range(_ATTEMPTS):
        time.sleep(attempt + random.uniform(0, spread))
        with contextlib.suppress(SlurmError):
            job = look()
            return not job.is_running or job.is_in_grace or job.is_near_limit
    return False


def requeue(job: SlurmJob) -> None:
    """Slurm silently leaves a running job alone if it has been cancelled since the look. Blocks. Raises SlurmError."""
    mode = ["Incomplete"] if job.is_running else []
    _scontrol("requeue", *mode, job.name)


def parse(shown: str, own_id: str) -> SlurmJob:
    """From `scontrol show job`, which may show other tasks of an array too. Raises SlurmError."""
    jobs = map(_fields, re.split(r"^(?=JobId=)", shown, flags=re.MULTILINE))
    fields = next((one for one in jobs if one.get("JobId") == own_id and "JobState" in one), None)
    if fields is None:
        raise SlurmError(f"scontrol does not show the state of job {own_id}")
    limit, preempted_at = _seconds(fields.get("TimeLimit", "")), _time(fields.get("PreemptTime", ""))
    array, task, restarts = (fields.get(name, "") for name in ("ArrayJobId", "ArrayTaskId", "Restarts"))
    return SlurmJob(
        name=f"{array}_{task}" if array and task else own_id,
        state=fields["JobState"],
        limit=limit,
        seconds_left=limit - min(_seconds(fields.get("RunTime", "00:00:00")), limit, 1e9),
        ends_at=_time(fields.get("EndTime", "")),
        # It may be that of an earlier run.
        preempted_at=preempted_at if preempted_at >= _time(fields.get("StartTime", "")) else math.inf,
        has_timed_out=fields["JobState"] == "TIMEOUT" or fields.get("Reason") == "TimeLimit",
        restarts=int(restarts) if restarts.isdecimal() else 0,
        is_batch=fields.get("BatchFlag") != "0",
        allows_requeue=fields.get("Requeue") != "0",
    )


def _fields(job: str) -> dict[str, str]:
    """The job's name and the later fields hold the user's own text, so the first of each name counts."""
    return dict(reversed(re.findall(r"(?<!\S)(\w+)=(\S*)", re.sub(r"JobName=.*", "", job))))


def _seconds(span: str) -> float:
    """Slurm writes `1-02:03:04`, `02:03:04`, or a word such as UNLIMITED."""
    if not (match := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d+):(\d+)", span)):
        return math.inf
    return sum(int(part or 0) * unit for part, unit in zip(match.groups(), (86400, 3600, 60, 1), strict=True))


def _time(text: str) -> float:
    return int(text) if text.isdecimal() else math.inf


def _scontrol(*words: str) -> str:
    variables = {name: value for name, value in os.environ.items() if not name.startswith(_FOR_THE_USERS_SCONTROL)}
    try:
        done = subprocess.run(
            ["scontrol", *words],
            env={**variables, "SLURM_TIME_FORMAT": "%s"},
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
