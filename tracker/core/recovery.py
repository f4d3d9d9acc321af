"""Rebuilds a job from its journal's records.

Nothing was told to anyone before it was journalled, so the records hold all that was promised. The rest, such as who
waits in the lobby or in a barrier, is said again by the members when they reconnect.
"""

from collections.abc import Mapping

from tracker.core import lifecycle
from tracker.core.blame import suspects as suspects_module
from tracker.core.blame.ordering import DROP_HEAD_START
from tracker.core.generation import Generation
from tracker.core.group import collectives, store
from tracker.core.healing import fences
from tracker.core.job import Job
from tracker.core.model import member as members_module
from tracker.core.model.context import Context
from tracker.core.model.member import Member, Seat
from tracker.core.model.rules import Rules
from tracker_proto.v1 import journal_pb2 as journal
from tracker_proto.v1 import tracker_pb2 as pb

IDENTITY_KEY = "identity"


def restore(rules: Rules, records: Mapping[str, bytes] | None, now: float) -> Job:
    """The job where the records leave off. With no records that is its beginning, and None means no journal at all."""
    job, records = Job(rules, now, journalled=records is not None), records or {}
    saved = journal.Job.FromString(records.get(lifecycle.KEY, b""))
    job.life.generation = saved.generation
    job.life.earlier_ranks = dict(saved.ranks)
    job.life.failure = saved.failure if saved.HasField("failure") else None
    job.life.ending = saved.ending if saved.HasField("ending") else None
    job.life.planned_end = saved.planned_end if saved.HasField("planned_end") else None
    job.life.history = saved.history
    job.life.formed_at = saved.formed_at
    job.lobby.excluded = {one.host: one.why for one in saved.history.excluded}
    members = [Member.decode(data) for data in under(members_module.PREFIX, records).values()]
    for member in members:
        member.weight, member.generation = rules.weight_of(member.join), saved.generation
    job.life.is_closed = saved.is_closed
    job.life.reached = saved.reached if saved.HasField("reached") else rules.reached
    job.fences.restore(under(fences.PREFIX, records))
    if members:
        group = job.life.seat([member for member in members if not member.is_child])
        job.lobby.preflight_for(group.seats.owners)  # A later stall or failure has the network checked.
        _restore_group(job, group, members, records)
        if saved.HasField("winding_down"):
            group.begin_wind_down(saved.winding_down)
    if job.ending:
        job.leavers.drain([member for member in members if member.has_stream and not member.left])
    elif not members:
        job.life.reforming = saved.reforming
        job.life.open_lobby()
    return job


def under(prefix: str, records: Mapping[str, bytes]) -> dict[str, bytes]:
    return {key.removeprefix(prefix): data for key, data in records.items() if key.startswith(prefix)}


def _restore_group(job: Job, group: Generation, members: list[Member], records: Mapping[str, bytes]) -> None:
    if job.ending:
        group.end()
    for member in members:
        if member.is_child:
            group.members[member.id] = group.seats.children[member.rank] = member
            member.role = group.seats.role(member.rank)
    for owner in group.seats.owners:
        job.lobby.seating.add(owner)
    for key, value in under(store.PREFIX, records).items():
        group.store.load(key, value)
    if collectives.KEY in records:
        group.rounds.last = pb.RoundResult.FromString(records[collectives.KEY])
    for rank in range(len(group.seats)):
        if (seat := group.seats[rank]) in (Seat.CLOSED, Seat.FINISHED, Seat.STOPPED):
            group.seats.left_at[rank] = 0  # Before anything that happens from now on.
            group.rounds.rank_left(rank, for_good=seat is not Seat.CLOSED)
    _restore_blame(group, members, records, job.context)


def _restore_blame(group: Generation, members: list[Member], records: Mapping[str, bytes], context: Context) -> None:
    suspects = [journal.Suspect.FromString(data) for data in under(suspects_module.PREFIX, records).values()]
    drops = [member.dropped_at for member in members if member.dropped_at is not None]
    latest = max([*drops, *(suspect.at for suspect in suspects)], default=0)
    shift = min(context.now - latest, 0)  # The clock of a standby may be behind the old leader's.
    for suspect in suspects:
        suspect.at += shift
        group.suspects.keep(suspect)
    last_tracker = journal.Identity.FromString(records.get(IDENTITY_KEY, b"")).process
    for member in members:
        if member.has_stream and not member.left:
            # A launcher that hosted the last tracker has gone with it, which our own absence does not excuse.
            has_gone = bool(last_tracker) and member.join.tracker_process == last_tracker
            if member.dropped_at is None:
                # It may have ended at any time since the last tracker did. So it dates from just after all that is
                # journalled, and from before whatever happened while no tracker listened.
                member.dropped_at, member.is_unheard = latest + 2 * DROP_HEAD_START, not has_gone
            member.dropped_at += shift
            context.save(member.key, member.encode)
            if not group.over:
                group.suspects.expect_back(member, after_our_absence=not has_gone)
            group.unchecked.append(member)
