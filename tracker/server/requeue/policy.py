"""When a job makes way, and whether it is then requeued. It has no I/O and no clock."""

import enum
from collections.abc import Sequence

from tracker.records.events import Event
from tracker.scontrol import SlurmJob
from tracker_proto import limits
from tracker_proto.v1 import tracker_pb2 as pb

_MARGIN_SECONDS = 20.0  # For the last lines, the record and scontrol.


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


def judge(job: SlurmJob, own_restarts: int, is_own_timing: bool, grace_began_at: float | None = None) -> Verdict:
    """For a run that has ended by our own timing, or else on a SIGTERM, which looks the same whoever has sent it.

    `grace_began_at` is the job's `preempted_at`, if an earlier look has found it in a preemption's grace.
    """
    if job.restarts > own_restarts:
        return Verdict.ALREADY_REQUEUED
    if job.is_in_grace or _has_ended_by_preemption(job, grace_began_at):
        return Verdict.PREEMPTED
    if job.has_timed_out:
        return Verdict.TIME_LIMIT
    if not job.is_running:
        return Verdict.CANCELLED
    return Verdict.TIME_LIMIT if is_own_timing or job.is_near_limit else Verdict.NOT_SLURMS_DOING


def _has_ended_by_preemption(job: SlurmJob, grace_began_at: float | None) -> bool:
    """While we live, the state is COMPLETING whoever has ended the job, so only the times can tell.

    When a preemption ends a job, Slurm sets its PreemptTime anew, and then its EndTime. `scancel` sets only the latter.
    """
    if job.state != "COMPLETING":
        return job.state == "PREEMPTED"
    return job.preempted_at != grace_began_at and 0 <= job.ends_at - job.preempted_at <= 1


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


def reached(events: Sequence[Event]) -> pb.Steps:
    """The latest count of steps that the earlier runs have recorded, as of its last step."""
    counts = [event for event in events if event["event"] == "progress" and event.get("step") is not None]
    if not counts:
        return pb.Steps()
    last = counts[-1]
    is_epoch_counted = any(one.get("is_epoch_counted") for one in counts if one["series"] == last["series"])
    steps = pb.Steps(
        series=last["series"], stride=last["stride"], total=last.get("total") or 0, is_epoch_counted=is_epoch_counted
    )
    steps.source = pb.Steps.LINES  # Any that is a step. The series tells which.
    for point, stored in ((steps.first, last["first"]), (steps.latest, last["latest"])):
        point.step, point.position, point.age = (
            stored["step"],
            stored["position"],
            last["latest"]["time"] - stored["time"],
        )
        if last.get("epoch") is not None:
            point.epoch = stored["epoch"]
    return steps
