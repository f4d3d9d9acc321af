"""All that the server may know of a job. Nothing here changes it, or hands out a part of it."""

import heapq
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from tracker.core.diagnosis.scene import UNSEEN
from tracker.core.generation import Generation
from tracker.core.job import Job
from tracker.core.lifecycle import Phase
from tracker.core.model.decisions import Decision
from tracker.core.model.events import Intervened
from tracker.core.model.member import Member, Seat
from tracker.core.model.notices import SlowedDown, Straggling
from tracker.vitals import trouble
from tracker_proto import limits
from tracker_proto.seats import seat_task_id
from tracker_proto.v1 import tracker_pb2 as pb
from tracker_proto.v1.vitals_pb2 import Vitals
from worker._common.reports import describe_check
from worker._common.text import natural_key

STATES = ("joined", "running", "waiting", "reconnecting", "finished", "failed", "stopped", "unknown", "spare")


class Seated(NamedTuple):
    """A member that has ranks."""

    id: str
    role: int
    ranks: range
    machine: str
    origin: str
    port: int
    abort_port: int
    left: bool
    generation: int
    role_name: str


class Worker(NamedTuple):
    rank: int | None
    task_id: str
    host: str
    pid: int
    state: str
    role: str


class Block(NamedTuple):
    """The seats of one member."""

    host: str
    first_rank: int | None
    states: Sequence[str]
    workers: Callable[[Sequence[str]], list[Worker]]
    """Takes the states. It costs far more than the rest."""


def phase(job: Job) -> Phase:
    return job.phase


def ending(job: Job) -> pb.Down | None:
    return job.ending


def running_generation(job: Job) -> int | None:
    """None while there is no group."""
    return job.life.generation if job.group else None


def group_size(job: Job) -> int:
    return len(job.group.seats) if job.group else 0


def members(job: Job) -> list[Seated]:
    return [_seated(member) for member in job.group.members.values()] if job.group else []


def member(job: Job, member_id: str) -> Seated | None:
    return _seated(found) if (found := job.seated(member_id)) else None


def log_sender(job: Job, member_id: str) -> Seated | None:
    """A member of the group, or one of an earlier generation that has yet to leave."""
    return _seated(found) if (found := job.sender(member_id)) else None


def log_senders(job: Job) -> set[str]:
    return {*(job.group.members if job.group else ()), *job.leavers.retired}


def speaker(job: Job, rank: int) -> Seated | None:
    """The rank's own process if it has joined, or else its launcher."""
    return _seated(job.group.seats.speaker(rank)) if job.group and 0 <= rank < group_size(job) else None


def roles(job: Job, ranks: Sequence[int]) -> list[str]:
    """Each once. A job of one role names none."""
    if not (group := job.group):
        return []
    return [role for role in dict.fromkeys(group.seats.role(rank) for rank in ranks if rank < len(group.seats)) if role]


def is_failing(job: Job) -> bool:
    """Whether the group's end is near, or has come."""
    return not job.group or job.group.over or job.group.in_doubt


def stalled_rank(job: Job) -> int | None:
    """The one that an alarm or a note names first."""
    stall = job.group and (job.group.watch.stall or job.group.watch.note)
    return stall.ranks[0] if stall and stall.ranks else None


def longest_wait(job: Job) -> float:
    """The seconds for which a rank is known to have waited for others."""
    if not job.group:
        return 0.0
    waits = (state.wait.since for state in job.group.seen.told.values() if state.wait)
    return job.context.awake - min(waits, default=job.context.awake)


def roster_pages(job: Job) -> Sequence[bytes]:
    return tuple(job.group.roster.pages) if job.group else ()


def has_task(job: Job, task_id: str) -> bool:
    return task_id in job.lobby.seating.by_task


def has_member_from(job: Job, origin: str) -> bool:
    return any(member.origin == origin for member in job.lobby.seating.members.values())


def decision(job: Job, event: Intervened) -> Decision:
    """What the job would do about it."""
    return job.life.decide(event)


def summary(job: Job) -> pb.JobStatus:
    """Everything but the workers."""
    if job.group:
        size = len(job.group.seats)
        progress = pb.Progress(joined=size, world_size=size)
    elif job.ending and job.ending.HasField("join_timeout"):
        progress = job.ending.join_timeout
    else:
        progress = job.lobby.progress()
    return pb.JobStatus(
        phase=job.phase.value,
        generation=job.life.generation,
        progress=progress,
        failure=job.life.failure,
        stopped=job.ending.stopped if job.ending else "",
        waiting=job.group.rounds.describe() if job.group else None,
        stall=job.group.watch.stall if job.group else None,
        note=job.group.watch.note if job.group else None,
        stragglers=job.group.pacing.stragglers if job.group else (),
        steps=job.group.steps.now() if job.group else None,
        warnings=job.life.warnings.latest,
        hosts=_listed(vitals(job)),
        full_size=job.lobby.full_size,
        is_closed=job.life.is_closed,
        restarts=job.life.history.restarts,
        excluded=job.lobby.excluded,
        unhealthy={host: describe_check(report) for host, report in job.lobby.unhealthy.items()},
        winding_down=job.group.wind_down.why if job.group and job.group.wind_down and not job.ending else "",
    )


def vitals(job: Job) -> Sequence[Vitals]:
    """Of each host of the group whose launcher has told them. They are only to be read."""
    return job.group.readings.of_hosts() if job.group else []


def _listed(hosts: Sequence[Vitals]) -> list[Vitals]:
    worst = heapq.nlargest(limits.LISTED_HOSTS, hosts, key=trouble) if len(hosts) > limits.LISTED_HOSTS else hosts
    return sorted(worst, key=lambda one: natural_key(one.host))


def slowdown(job: Job) -> SlowedDown | None:
    return job.group.pacing.slowdown if job.group else None


def straggling(job: Job) -> list[Straggling]:
    return job.group.pacing.straggling if job.group else []


def blocks(job: Job) -> Iterator[Block]:
    """One for each member that has seats, in rank order, then the spares. The job may go on between any two."""
    group = job.group
    unranked = [] if group else [(member, "joined") for member in job.lobby.seating.members.values()]
    unranked += [(spare, "spare") for spare in job.lobby.spares.members.values()]
    if group:
        for owner in group.seats.owners:
            yield Block(owner.join.machine, owner.rank, _states(group, owner), partial(_rows, group, owner))
    for member, state in unranked:
        yield Block(member.join.machine, None, [state] * member.join.seats, partial(_rows, None, member))


def workers(job: Job) -> Iterator[Worker]:
    for block in blocks(job):
        yield from block.workers(block.states)


def _seated(member: Member) -> Seated:
    join = member.join
    return Seated(
        member.id,
        join.role,
        member.ranks,
        join.machine,
        member.origin,
        join.port,
        join.abort_port,
        member.left,
        member.generation,
        member.role,
    )


def _rows(group: Generation | None, owner: Member, states: Sequence[str]) -> list[Worker]:
    join = owner.join
    task_id, seats, host = join.task_id, join.seats, join.machine
    return [
        Worker(
            owner.rank + index if group else None,
            seat_task_id(task_id, seats, index),
            host,
            _pid(group, owner.rank + index) if group else join.pid,
            state,
            owner.role if group else _unusual_role(join),
        )
        for index, state in enumerate(states)
    ]


def _unusual_role(join: pb.Join) -> str:
    """Until a group has formed, it is not known whether it has several."""
    return "" if join.role_name == "default" else join.role_name


def _states(group: Generation, owner: Member) -> list[str]:
    """Most launchers have nothing to say of any one seat."""
    ranks = owner.ranks
    is_plain = owner.seats.count(Seat.OPEN) == len(ranks) and group.seats.children.keys().isdisjoint(ranks)
    is_as_one = group.rounds.arrivals.of(owner).bit_count() in (0, len(ranks)) and owner not in group.store.waiters
    if is_plain and is_as_one and group.seen.told.keys().isdisjoint(ranks):
        return [_state(group, owner.rank)] * len(ranks)
    return [_state(group, rank) for rank in ranks]


def _state(group: Generation, rank: int) -> str:
    seat, owner, speaker = group.seats[rank], group.seats.owner_of[rank], group.seats.speaker(rank)
    if seat in (Seat.FINISHED, Seat.FAILED, Seat.STOPPED):
        return str(seat.value)
    if group.over:
        return "stopped"
    if not owner.has_stream:
        return "unknown"
    if owner.dropped_at is not None or speaker.dropped_at is not None:
        return "reconnecting"
    is_seen_waiting = group.seen.told.get(rank, UNSEEN).wait is not None
    if is_seen_waiting or rank in group.rounds.arrivals or rank in group.store.waiting_ranks(speaker):
        return "waiting"
    return "running"


def _pid(group: Generation, rank: int) -> int:
    speaker = group.seats.speaker(rank)
    return group.seen.pids.get(rank, speaker.join.pid) if speaker.is_launcher else speaker.join.pid
