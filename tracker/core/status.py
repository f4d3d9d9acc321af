"""A job as seen from outside."""

from collections.abc import Iterator

from tracker.core.generation import Generation
from tracker.core.job import Job
from tracker.core.members import CLOSED, OPEN, Member
from tracker_proto.seats import seat_task_id
from tracker_proto.v1 import tracker_pb2 as pb

STATES = ("joined", "running", "waiting", "reconnecting", "finished", "failed", "stopped", "unknown", "spare")


def summary(job: Job) -> pb.JobStatus:
    """Everything but the workers."""
    if job.group:
        size = len(job.group.owner_of)
        progress = pb.Progress(joined=size, world_size=size)
    else:
        timed_out = job.ending is not None and job.ending.HasField("join_timeout")
        progress = job.ending.join_timeout if job.ending and timed_out else job.lobby.progress()
    return pb.JobStatus(
        phase=job.phase,
        generation=job.generation,
        progress=progress,
        failure=job.failure,
        stopped=job.ending.stopped if job.ending else "",
        waiting=job.group.rounds.describe() if job.group else None,
    )


def workers(job: Job) -> Iterator[pb.JobStatus.Worker]:
    """One for each seat, in rank order, then the spares."""
    if group := job.group:
        for rank, owner in enumerate(group.owner_of):
            yield _row(owner, rank - owner.rank, _state(group, rank), rank, group.speaker(rank).join.pid)
    unranked = [] if job.group else [(member, "joined") for member in job.lobby.roll.members.values()]
    for member, state in unranked + [(spare, "spare") for spare in job.lobby.spares.members.values()]:
        for index in range(member.join.seats):
            yield _row(member, index, state, None, member.join.pid)


def _row(owner: Member, index: int, state: str, rank: int | None, pid: int) -> pb.JobStatus.Worker:
    task_id = seat_task_id(owner.join.task_id, owner.join.seats, index)
    return pb.JobStatus.Worker(rank=rank, task_id=task_id, host=owner.join.machine, pid=pid, state=state)


def _state(group: Generation, rank: int) -> str:
    outcome, owner, speaker = group.outcome(rank), group.owner_of[rank], group.speaker(rank)
    if outcome not in (OPEN, CLOSED):
        return outcome
    if group.over:
        return "stopped"
    if not owner.has_stream:
        return "unknown"
    if owner.dropped_at is not None or speaker.dropped_at is not None:
        return "reconnecting"
    return "waiting" if rank in group.rounds.arrivals or speaker in group.store.waiters else "running"
