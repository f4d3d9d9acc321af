"""Who has not joined yet, where that can be known.

This is asked at every report and status, and a million may be absent. So only the first are named, and the rest are
counted without being visited.
"""

import heapq
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from itertools import compress, islice
from typing import NamedTuple

from tracker.core.model.member import Seating
from tracker.core.model.rules import Rules
from tracker_proto import limits
from tracker_proto.addresses import short_name
from tracker_proto.v1 import tracker_pb2 as pb
from worker._common.text import natural_key


class _Absent(NamedTuple):
    kind: str = ""
    names: Iterable[str] = ()
    total: int = 0


def progress(seating: Seating, rules: Rules, earlier: Mapping[str, int], waited: float) -> pb.Progress:
    absent, short = _absent_hosts(seating, rules)
    if not absent.total:
        absent = _absent_members(seating, rules, earlier)
    return pb.Progress(
        joined=seating.seats,
        world_size=rules.world_size + seating.seats - seating.weight,
        missing_kind=absent.kind if absent.total else "",
        missing=islice(absent.names, limits.LISTED_ABSENT),
        missing_count=absent.total,
        waited=waited,
        short=dict(islice(short.items(), limits.LISTED_ABSENT)),
    )


def brief(progress: pb.Progress) -> pb.Down:
    """What each waiting member is sent."""
    message = pb.Down(progress=progress)
    del message.progress.missing[8:]
    message.progress.ClearField("short")
    return message


def _absent_members(seating: Seating, rules: Rules, earlier: Mapping[str, int]) -> _Absent:
    if earlier and seating.by_task.keys() <= earlier.keys():
        tasks = earlier.keys() - seating.by_task.keys()
        return _Absent("task", heapq.nsmallest(limits.LISTED_ABSENT, tasks, key=natural_key), len(tasks))
    sizes = {member.weight for member in seating.members.values()}
    if len(sizes) == 1 and len(seating.by_task) == len(seating.members):
        numbers = {int(task) if task.isascii() and task.isdigit() else -1 for task in seating.by_task}
        expected = range(rules.world_size // sizes.pop())
        if all(number in expected for number in numbers):
            return _absent_numbers("task", expected, numbers)
    if 0 < seating.seats == len(seating.by_requested_rank):
        return _absent_numbers("rank", range(rules.world_size), seating.by_requested_rank)
    return _Absent()


def _absent_numbers(kind: str, expected: range, present: Collection[int]) -> _Absent:
    names = (str(number) for number in expected if number not in present)
    return _Absent(kind, names, len(expected) - sum(number in expected for number in present))


def _absent_hosts(seating: Seating, rules: Rules) -> tuple[_Absent, dict[str, int]]:
    """Returns the listed hosts from which nobody has come, and how far each of the others is below its share.

    If somebody has come from every host, those below their share count as the absent ones. Each entry of the
    list has an even share. A host that has brought more than that shows that the shares are not known.
    """
    if not rules.hosts:
        return _Absent(), {}
    (hosts, entries), seats = rules.listed_hosts, _seats_by_short_name(seating, rules)
    present = {host: seats[hosts[host]] for host in compress(hosts, map(seats.__contains__, hosts.values()))}
    lacks = {host: max(entries[host] * rules.world_size // len(rules.hosts), 1) - present[host] for host in present}
    are_known = min(lacks.values(), default=0) >= (-1 if rules.world_size % len(rules.hosts) else 0)
    short = {host: lack for host, lack in lacks.items() if lack > 0 and are_known}
    if len(present) == len(hosts):
        return _Absent("host", short, len(short)), short
    return _Absent("host", (host for host in hosts if host not in present), len(hosts) - len(present)), short


def _seats_by_short_name(seating: Seating, rules: Rules) -> Counter[str]:
    seats: Counter[str] = Counter()
    for member in seating.members.values():
        listed = rules.hosts[member.join.place - 1 : member.join.place] if member.join.place else ()
        for name in {short_name(name) for name in (member.join.machine, member.join.host, member.origin, *listed)}:
            seats[name] += member.weight
    return seats
