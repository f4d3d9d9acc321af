"""Who has not joined yet, where that can be known."""

from collections import Counter
from collections.abc import Mapping

from tracker.core.model.member import Seating
from tracker.core.model.rules import Rules
from tracker_proto import limits
from tracker_proto.addresses import short_name
from tracker_proto.v1 import tracker_pb2 as pb
from worker._common.text import natural_key


def progress(seating: Seating, rules: Rules, earlier: Mapping[str, int], waited: float) -> pb.Progress:
    lacking, share = _lacking(seating, rules)
    empty = [host for host, number in lacking.items() if number == share]
    short = [(host, number) for host, number in lacking.items() if number < share]
    kind, missing = ("host", empty or list(lacking)) if lacking else _absent(seating, rules, earlier)
    return pb.Progress(
        joined=seating.seats,
        world_size=rules.world_size + seating.seats - seating.weight,
        missing_kind=kind if missing else "",
        missing=missing[: limits.LISTED_ABSENT],
        missing_count=len(missing),
        waited=waited,
        short=dict(short[: limits.LISTED_ABSENT]),
    )


def _absent(seating: Seating, rules: Rules, earlier: Mapping[str, int]) -> tuple[str, list[str]]:
    if earlier and seating.by_task.keys() <= earlier.keys():
        return "task", sorted(earlier.keys() - seating.by_task.keys(), key=natural_key)
    sizes = {member.weight for member in seating.members.values()}
    if len(sizes) == 1 and len(seating.by_task) == len(seating.members):
        numbers = {int(task) if task.isascii() and task.isdigit() else -1 for task in seating.by_task}
        expected = range(rules.world_size // sizes.pop())
        if all(number in expected for number in numbers):
            return "task", [str(number) for number in expected if number not in numbers]
    if 0 < seating.seats == len(seating.by_requested_rank):
        return "rank", [str(rank) for rank in range(rules.world_size) if rank not in seating.by_requested_rank]
    return "", []


def _lacking(seating: Seating, rules: Rules) -> tuple[dict[str, int], int]:
    """By listed host, how far it is below an even share; and that share."""
    if not rules.hosts:
        return {}, 0
    seats: Counter[str] = Counter()
    for member in seating.members.values():
        listed = rules.hosts[member.join.place - 1 : member.join.place] if member.join.place else ()
        for name in {short_name(name) for name in (member.join.machine, member.join.host, member.origin, *listed)}:
            seats[name] += member.weight
    hosts = list(dict.fromkeys(rules.hosts))
    share = max(rules.world_size // len(hosts), 1)
    return {host: share - seats[short_name(host)] for host in hosts if seats[short_name(host)] < share}, share
