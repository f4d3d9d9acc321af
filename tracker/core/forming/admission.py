"""Whether a joiner can have a seat, and why not. Nothing here touches the group, so a refusal can never harm it."""

from collections.abc import Mapping, Sequence

from tracker.core.model.member import Member, Seating, requested_ranks
from tracker.core.model.rules import Rules
from tracker_proto import reasons
from tracker_proto.v1 import tracker_pb2 as pb
from worker._common.text import count


def misfit(member: Member, rules: Rules) -> pb.Refusal | None:
    """What rules a joiner out, whoever else has joined."""
    join = member.join
    least, most = rules.min_workers, rules.world_size
    size = str(most) if least == most else f"{least} to {most}"
    theirs, ours = (f" (from {source})" if source else "" for source in (join.size_source, rules.size_source))
    if join.min_workers and (join.min_workers, join.world_size) != (least, most):
        return pb.Refusal(
            reason=reasons.SIZE_MISMATCH,
            detail=f"the worker expects a world of {join.min_workers} to {join.world_size}, but the tracker's is "
            f"{size}; start the tracker with -n {join.world_size} --min-workers {join.min_workers}",
        )
    if join.world_size and not least <= join.world_size <= most:
        return pb.Refusal(
            reason=reasons.SIZE_MISMATCH,
            detail=f"the worker expects a world of {join.world_size}{theirs}, but the tracker's is {size}{ours}; "
            "change one of them",
        )
    if join.launchers and rules.launcher_weight and join.launchers != most // rules.launcher_weight:
        return pb.Refusal(
            reason=reasons.SIZE_MISMATCH,
            detail=f"the launcher expects {count(join.launchers, 'launcher')}{theirs}, but the tracker "
            f"{most // rules.launcher_weight}{ours}; change one of them",
        )
    if rules.weight_of(join) > most:
        return pb.Refusal(
            reason=reasons.SIZE_MISMATCH, detail=f"the launcher asks for {join.seats} seats, but the world is {size}"
        )
    if requested_ranks(join).stop > most:
        return pb.Refusal(reason=reasons.BAD_RANK, detail=f"rank {join.rank} is outside 0 to {most - join.seats}")
    return None


def excluded(member: Member, hosts: Mapping[str, str]) -> pb.Refusal | None:
    if (host := member.join.machine) not in hosts:
        return None
    return pb.Refusal(reason=reasons.EXCLUDED, detail=f"{host} is left out of this job, because {hosts[host]}")


class Programs:
    """What each role runs. Launchers that only a list of hosts ties together may well belong to two jobs."""

    def __init__(self, rules: Rules) -> None:
        own = rules.own_launcher
        self._by_role = {own.role_name: own} if own and own.command else {}

    def refusal_of(self, member: Member) -> pb.Refusal | None:
        join = member.join
        first = self._by_role.setdefault(join.role_name, join) if join.command else join
        if join.command == first.command or join.command_shape == first.command_shape:
            return None
        return pb.Refusal(
            reason=reasons.WRONG_JOB,
            detail=f"the launcher on {join.machine} runs another command than the one on {first.machine}. If they are "
            "one job, give both the same --job, or each its --role. If not, give each job its own --port",
        )


def is_of_other_scope(member: Member, rival: Member) -> bool:
    """Two scopes may each have the same task id."""
    return bool(member.join.task_scope) and rival.join.task_scope not in ("", member.join.task_scope)


def would_fit(member: Member, seating: Seating, rules: Rules) -> bool:
    rival = seating.by_task.get(member.join.task_id)
    is_taken = (rival and not is_of_other_scope(member, rival)) or rank_taken(member, seating)
    return not is_taken and seating.weight + member.weight <= rules.world_size


def in_the_way_of(member: Member, seating: Seating, spares: Seating, rules: Rules) -> list[Member]:
    """Smaller members that could be spares instead, and without which this one would just fill the group."""
    excess, smaller = seating.weight + member.weight - rules.world_size, []
    if excess >= member.weight or spares.weight + excess > rules.spares:
        return []
    for other in reversed(seating.members.values()):
        if other.weight <= excess and not other.join.HasField("rank"):
            smaller.append(other)
            excess -= other.weight
    return [] if excess else smaller


def task_taken(member: Member, holder: Member) -> pb.Refusal:
    return pb.Refusal(
        reason=reasons.DUPLICATE, detail=f"{member} has the same id as {holder}; give each its own TRACKER_TASK_ID"
    )


def rank_taken(member: Member, seating: Seating) -> pb.Refusal | None:
    for rank in requested_ranks(member.join):
        if holder := seating.by_requested_rank.get(rank):
            return pb.Refusal(
                reason=reasons.DUPLICATE, detail=f"{member} asks for rank {rank}, which {holder} has claimed"
            )
    return None


def misplaced(members: Sequence[Member], size: int) -> tuple[Member, pb.Refusal]:
    """Who must go if the requested ranks cannot all be given."""
    highest = max(members, key=lambda member: requested_ranks(member.join).stop)
    detail = f"rank {highest.join.rank} does not fit a group of {size} in which launchers' seats are adjacent"
    return highest, pb.Refusal(reason=reasons.BAD_RANK, detail=detail)


def full(member: Member, seating: Seating, rules: Rules, formed: bool) -> pb.Refusal:
    if formed:
        detail = f"the group of {seating.seats} is already running"
        if not rules.grow and seating.weight + member.weight <= rules.world_size:
            detail += f", below its full size of {rules.world_size}; with --grow, the tracker would take this one in"
        return pb.Refusal(reason=reasons.FULL, detail=detail)
    free = count(rules.world_size - seating.weight, "seat")
    return pb.Refusal(
        reason=reasons.FULL, detail=f"{free} of {rules.world_size} free, and it asks for {member.join.seats}"
    )


def finished(detail: str = "the job has already ended") -> pb.Refusal:
    return pb.Refusal(reason=reasons.FINISHED, detail=detail)
