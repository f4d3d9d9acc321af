"""Who has not joined yet, where that can be known."""

from collections import Counter
from collections.abc import Mapping

from tracker.core.members import Seating
from tracker.core.rules import Rules
from tracker_proto import limits
from tracker_proto.addresses import short_name
from tracker_proto.v1 import tracker_pb2 as pb
from worker._common.text import natural_key


def progress(seating: Seating, rules: Rules, earlier: Mapping[str, int], waited: float) -> pb.Progress:
    kind, missing = _absent(seating, rules, earlier)
    return pb.Progress(
        joined=seating.seats,
        world_size=rules.world_size + seating.seats - seating.weight,
        missing_kind=kind if missing else "",
        missing=missing[: limits.LISTED_ABSENT],
        missing_count=len(missing),
        waited=waited,
    )


def _absent(seating: Seating, rules: Rules, earlier: Mapping[str, int]) -> tuple[str, list[str]]:
    if hosts := _absent_hosts(seating, rules):
        return "host", hosts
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


def _absent_hosts(seating: Seating, rules: Rules) -> list[str]:
    """Those with nobody; failing that, those with less than an even share."""
    if not rules.hosts:
        return []
    seats: Counter[str] = Counter()
    for member in seating.members.values():
        listed = rules.hosts[member.join.place - 1 : member.join.place] if member.join.place else ()
        for name in {short_name(name) for name in (member.join.machine, member.join.host, member.origin, *listed)}:
            seats[name] += member.weight
    hosts = list(dict.fromkeys(rules.hosts))
    share = rules.world_size // len(hosts)
    return [host for host in hosts if not seats[short_name(host)]] or [h for h in hosts if seats[short_name(h)] < share]
