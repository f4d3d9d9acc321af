"""From the links that failed to the fewest faults that explain them. One pure function, linear in the links.

A bad host fails all its partners, so each of those has a failed link too. A host is singled out only if it fails with
two partners or more, works with none in that direction, and one of them has shown that it can work with somebody else.
"""

import enum
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from tracker_proto.v1.preflight_pb2 import Dialled, Endpoint

_Key = TypeVar("_Key")
_SOURCE, _TARGET = 0, 1
_PAIRS_NAMED = 3
_TARGETS_OWN = (Dialled.NO_ADDRESS, Dialled.OWN_ADDRESS)  # The network has no part in these.

Link = tuple[int, int]
"""The host that dials, and the one that listens. Hosts are numbered in rank order."""


class Miss(NamedTuple):
    source: int
    target: int
    endpoints: tuple[Endpoint, ...]
    """Those that failed. The first has the outcome."""
    outcome: "Dialled.Outcome.ValueType"
    detour: str = ""
    """Another interface of the target, which the source did reach."""


Results = Mapping[Link, Miss | None]
"""None for a link that works. One of which nothing is known is left out."""


class FaultShape(enum.Enum):
    INBOUND = enum.auto()
    OUTBOUND = enum.auto()
    BOTH_WAYS = enum.auto()
    EVERYWHERE = enum.auto()
    PAIR = enum.auto()
    SCATTERED = enum.auto()
    MASTER_PORT = enum.auto()
    """Only one host listens there, so nothing shows that another would do better."""


@dataclass
class LinkFault:
    pattern: FaultShape
    misses: list[Miss]
    culprits: tuple[int, ...] = ()
    master_miss: Miss | None = None
    """It also keeps a host from MASTER_PORT."""


def find(results: Results, master_misses: Iterable[Miss] = ()) -> list[LinkFault]:
    misses = sorted((miss for miss in results.values() if miss), key=lambda miss: (miss.target, miss.source))
    if not misses:  # As in nearly every job.
        return _with_master_port([], master_misses)
    works = [{link[end] for link, miss in results.items() if not miss} for end in (_SOURCE, _TARGET)]
    misnamed = _group((miss for miss in misses if miss.outcome in _TARGETS_OWN), lambda miss: miss.target)
    misses = [miss for miss in misses if miss.target not in misnamed]
    deaf = _single_out(misses, _TARGET, works)
    misses = [miss for miss in misses if miss.target not in deaf]
    mute = _single_out(misses, _SOURCE, works)
    misses = [miss for miss in misses if miss.source not in mute]
    cut_off = {host: deaf.pop(host) + mute.pop(host) for host in sorted(deaf.keys() & mute.keys())}
    faults = [
        *_alike(FaultShape.INBOUND, misnamed | deaf),
        *_alike(FaultShape.OUTBOUND, mute),
        *_alike(FaultShape.BOTH_WAYS, cut_off),
        *_without_culprit(misses, is_everywhere=not works[_SOURCE] and len(results) > 1),
    ]
    return _with_master_port(faults, master_misses)


def _single_out(misses: list[Miss], end: int, works: list[set[int]]) -> dict[int, list[Miss]]:
    """The hosts that are at fault as the source, or as the target, with the misses that each explains."""

    def ends(miss: Miss) -> Link:
        return miss.source, miss.target

    return {
        host: own
        for host, own in _group(misses, lambda miss: ends(miss)[end]).items()
        if host not in works[end] and len(own) > 1 and any(ends(miss)[1 - end] in works[1 - end] for miss in own)
    }


def _alike(pattern: FaultShape, by_host: Mapping[int, list[Miss]]) -> Iterator[LinkFault]:
    """Hosts that fail in the same way make one fault."""
    alike: defaultdict[Hashable, list[int]] = defaultdict(list)
    for host, (first, *_) in sorted(by_host.items()):
        alike[first.outcome, first.endpoints[0].use, first.detour].append(host)
    for hosts in alike.values():
        yield LinkFault(pattern, [miss for host in hosts for miss in by_host[host]], tuple(hosts))


def _without_culprit(misses: list[Miss], is_everywhere: bool) -> list[LinkFault]:
    pairs = _group(misses, lambda miss: frozenset((miss.source, miss.target)))
    if len(pairs) > 1 and is_everywhere:
        return [LinkFault(FaultShape.EVERYWHERE, misses)]
    if len(pairs) > _PAIRS_NAMED:
        return [LinkFault(FaultShape.SCATTERED, misses)]
    return [LinkFault(FaultShape.PAIR, own) for own in pairs.values()]


def _with_master_port(faults: list[LinkFault], master_misses: Iterable[Miss]) -> list[LinkFault]:
    by_link = {(miss.source, miss.target): (fault, miss) for fault in faults for miss in fault.misses}
    unexplained = []
    for master_miss in master_misses:
        fault, miss = by_link.get((master_miss.source, master_miss.target), (None, None))
        if fault and miss and miss.outcome == master_miss.outcome:
            fault.master_miss = master_miss
        else:
            unexplained.append(master_miss)
    by_outcome = _group(unexplained, lambda miss: miss.outcome)
    return faults + [LinkFault(FaultShape.MASTER_PORT, own) for own in by_outcome.values()]


def _group(misses: Iterable[Miss], key: Callable[[Miss], _Key]) -> dict[_Key, list[Miss]]:
    groups: dict[_Key, list[Miss]] = {}
    for miss in misses:
        groups.setdefault(key(miss), []).append(miss)
    return groups
