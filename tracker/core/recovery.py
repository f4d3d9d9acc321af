"""Rebuilds a job from its journal's records."""

from collections.abc import Mapping

from tracker.core import job as job_module
from tracker.core import rounds, store
from tracker.core.generation import SUSPECT_PREFIX, Generation
from tracker.core.job import Job
from tracker.core.members import CLOSED, FINISHED, Member
from tracker_proto.v1 import journal_pb2 as journal
from tracker_proto.v1 import tracker_pb2 as pb


def restore(job: Job, records: Mapping[str, bytes]) -> None:
    """Starts a new `Job` where the records leave off. With none, that is at the beginning."""
    saved = journal.Job.FromString(records.get(job_module.KEY, b""))
    job.generation = saved.generation
    job.earlier_ranks = dict(saved.ranks)
    job.failure = saved.failure if saved.HasField("failure") else None
    job.ending = saved.ending if saved.HasField("ending") else None
    members = [Member.decode(data) for data in under("member/", records).values()]
    if members:
        group = job.seat([member for member in members if not member.is_child])
        _restore_group(job, group, members, records)
    if job.ending:
        job.drain([member for member in members if member.has_stream and not member.left])
    elif not members:
        job.begin()


def under(prefix: str, records: Mapping[str, bytes]) -> dict[str, bytes]:
    return {key.removeprefix(prefix): data for key, data in records.items() if key.startswith(prefix)}


def _restore_group(job: Job, group: Generation, members: list[Member], records: Mapping[str, bytes]) -> None:
    group.over = job.ending is not None
    for member in members:
        if member.is_child:
            group.members[member.id] = group.children[member.rank] = member
    for owner in group.owners:
        job.lobby.roll.add(owner)
    for key, value in under(store.PREFIX, records).items():
        group.store.load(key, value)
    if rounds.KEY in records:
        group.rounds.last = pb.RoundResult.FromString(records[rounds.KEY])
    for rank in range(len(group.owner_of)):
        if group.outcome(rank) in (CLOSED, FINISHED):
            group.rounds.rank_left(rank)

    # The old clock means nothing now, but the order of what it timed does. All of it is moved into the past.
    now = job.context.now
    suspects = [journal.Suspect.FromString(data) for data in under(SUSPECT_PREFIX, records).values()]
    times = [suspect.at for suspect in suspects] + [m.dropped_at for m in members if m.dropped_at is not None]
    shift = now - 1 - max(times, default=0)
    for suspect in suspects:
        suspect.at += shift
        group.suspect(suspect)
    for member in members:
        if member.has_stream and not member.left:
            member.dropped_at = now if member.dropped_at is None else member.dropped_at + shift
            job.context.save(member.key, member.encode)
            # A member of a tracker that froze needs a whole heartbeat timeout to notice.
            group.expect_back(member, job.rules.heartbeat_timeout + job.rules.resume_timeout)
