"""Who dials whom. Hosts are numbered in rank order, every pair is dialled both ways, and the work is linear."""

from collections.abc import Iterable

ALL_PAIRS_UP_TO = 12

Link = tuple[int, int]
"""The host that dials, and the one that listens."""


def first_round(size: int, hosts: Iterable[int]) -> set[Link]:
    """Neighbours carry a ring's traffic, and a host far down the list is probably behind another switch."""
    return _links(size, hosts, range(1, size) if size <= ALL_PAIRS_UP_TO else (1, size // 3))


def second_round(size: int, failed: set[Link]) -> set[Link]:
    """The failed links again, and other partners for both their ends, which tell a bad host from its partner."""
    suspects = {host for link in failed for host in link}
    return failed | _links(size, suspects, () if size <= ALL_PAIRS_UP_TO else (2, size // 2))


def _links(size: int, hosts: Iterable[int], distances: Iterable[int]) -> set[Link]:
    steps = {step % size for distance in distances for step in (distance, -distance)}
    outward = {(host, (host + step) % size) for host in hosts for step in steps}
    return outward | {(target, source) for source, target in outward}
