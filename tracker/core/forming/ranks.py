"""Who gets which rank: requests first, then the ranks that task ids had before, then the sort order."""

from collections.abc import Iterable, Mapping, Sequence

from tracker.core.model.member import Member
from worker._common.text import natural_key


def in_order(members: Iterable[Member], sort_by: Sequence[str]) -> list[Member]:
    """Members that lack a key go last. The sort is stable, so arrival breaks ties.

    Sidecars follow all others, who so have rank 0 and MASTER_ADDR for a world of their own.
    """

    def sort_key(member: Member) -> list[tuple[bool, list[str | int]]]:
        join = member.join
        built_in = {"task": join.task_id, "host": f"{join.place} {join.machine}" if join.place else join.machine}
        texts = (built_in[key] if key in built_in else join.labels.get(key, "") for key in sort_by)
        return [(join.is_sidecar, []), *((not text, natural_key(text)) for text in texts)]

    return sorted(members, key=sort_key)


def assign(members: Sequence[Member], size: int, earlier: Mapping[str, int]) -> dict[Member, int] | None:
    """Each member's first rank. None if the requested ranks leave no room for some launcher's adjacent seats."""
    return (
        _place(members, size, earlier)
        or _place(members, size, {})
        or _place(sorted(members, key=lambda member: -member.join.seats), size, {})
    )


def _place(members: Sequence[Member], size: int, earlier: Mapping[str, int]) -> dict[Member, int] | None:
    taken = bytearray(size)
    first_ranks: dict[Member, int] = {}

    def take(member: Member, rank: int) -> bool:
        seats = member.join.seats
        if rank < 0 or taken[rank : rank + seats] != bytes(seats):
            return False
        taken[rank : rank + seats] = b"\x01" * seats
        first_ranks[member] = rank
        return True

    for member in members:
        if member.join.HasField("rank") and not take(member, member.join.rank):
            return None
    for member in members:
        if member not in first_ranks:
            take(member, earlier.get(member.join.task_id, -1))
    # A gap that was too small stays so, so each block size searches on from where it stopped.
    searched: dict[int, int] = {}
    for member in members:
        if member not in first_ranks:
            seats = member.join.seats
            searched[seats] = taken.find(bytes(seats), searched.get(seats, 0))
            if not take(member, searched[seats]):
                return None
    return first_ranks
