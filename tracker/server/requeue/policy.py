"""When a job makes way, and whether it is then requeued. It has no I/O and no clock."""

import enum
from collections.abc import Sequence

from tracker.records.events import Event
from tracker.server.requeue.slurm import SlurmJob
from tracker_proto import limits

_MARGIN_SECONDS = 20.0  # For the last lines, the record and scontrol.
_WARNING_SECONDS = 900.0
_EARLY_SIGNAL_SECONDS = 60.0  # Slurm may send the signal of `sbatch --signal` this much too soon.


class Verdict(enum.Enum):
    TIME_LIMIT = "its time limit has come"
    PREEMPTED = "it was preempted"
    ALREADY_REQUEUED = "Slurm has put it back itself"
    CANCELLED = "it was cancelled"
    NOT_SLURMS_DOING = "Slurm has not ended it, and its time limit is not near"

    @property
    def needs_requeue(self) -> bool:
        return self in (Verdict.TIME_LIMIT, Verdict.PREEMPTED)


def seconds_to_work(job: SlurmJob, grace: float) -> float:
    """Until the ranks must be asked to save. However long the grace is, they get half of the limit to work."""
    return job.seconds_left - min(grace + _MARGIN_SECONDS, job.limit / 2)


def judge(job: SlurmJob, own_restarts: int, is_own_timing: bool) -> Verdict:
    """For a run that has ended by our own timing, or else on a SIGTERM, which looks the same whoever has sent it."""
    if job.restarts > own_restarts:
        return Verdict.ALREADY_REQUEUED
    if job.is_preempted:
        return Verdict.PREEMPTED
    if job.has_timed_out:
        return Verdict.TIME_LIMIT
    if not job.is_running:
        return Verdict.CANCELLED
    # Nothing but its time tells the warning of `sbatch --signal` from somebody's `kill`.
    is_warning = job.seconds_left <= min(_WARNING_SECONDS, job.limit / 2 + _EARLY_SIGNAL_SECONDS)
    return Verdict.TIME_LIMIT if is_own_timing or is_warning else Verdict.NOT_SLURMS_DOING


def is_in_vain(events: Sequence[Event], own_restarts: int) -> bool:
    """Whether the job has been requeued as often as it may be with no step gained, and this run has gained none either.

    `events` are those of all its runs. A run that they do not tell of counts as one that has gained nothing.
    """
    furthest, run, last_gain = (-1, -1), 0, -1
    for event in events:
        match event:
            case {"event": "started", "run": int(number)}:
                run = number
            case {"event": "progress", "mark": [int(epoch), int(step)]} if (epoch, step) > furthest:
                furthest, last_gain = (epoch, step), run
    return own_restarts - last_gain > limits.FRUITLESS_REQUEUES
