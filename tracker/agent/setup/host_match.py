"""Which entry of a list of hosts this machine is. It decides from facts that it is given, and looks nothing up."""

import enum
from collections.abc import Callable, Mapping, Sequence
from collections.abc import Set as AbstractSet
from dataclasses import dataclass

from tracker_proto.addresses import as_ip, is_loopback, short_name


class Match(enum.IntEnum):
    NONE = 0
    BY_NAME = 1
    """It is our name, but leads elsewhere: to a namesake, or to ourselves through NAT."""
    LOCALLY = 2
    """It means this machine here, which says nothing of what it means to the others."""
    BY_ADDRESS = 3


@dataclass(frozen=True)
class Machine:
    name: str
    addresses: Callable[[], AbstractSet[str]]
    resolve: Callable[[Sequence[str]], Mapping[str, AbstractSet[str]]]
    """A name that does not resolve in time has no addresses."""

    def match(self, host: str) -> Match:
        return self._match(host, self.resolve([host])[host])

    def leads_elsewhere(self, host: str) -> bool:
        return self.match(host) is Match.NONE and bool(self.resolve([host])[host])

    def distinct(self, hosts: Sequence[str]) -> list[str]:
        """Without those that only name an earlier one again."""
        found, kept = self.resolve(hosts), []
        seen: set[str] = set()
        for host in hosts:
            keys = {host.lower().rstrip("."), *(address for address in found[host] if not is_loopback(address))}
            if seen.isdisjoint(keys):
                kept.append(host)
            seen |= keys
        return kept

    def places(self, hosts: Sequence[str]) -> list[int]:
        """More than one means that the list is ambiguous here."""
        found = self.resolve(hosts)
        matches = [self._match(host, found[host]) for host in hosts]
        least = Match.LOCALLY if max(matches) >= Match.LOCALLY else Match.BY_NAME
        return [place for place, match in enumerate(matches) if match >= least]

    def _match(self, host: str, addresses: AbstractSet[str]) -> Match:
        outward = {address for address in addresses if not is_loopback(address)}
        if outward & self.addresses():
            return Match.BY_ADDRESS
        if addresses and not outward:
            return Match.LOCALLY
        name, own = host.lower().rstrip("."), self.name.lower()
        if outward or as_ip(host):
            return Match.BY_NAME if name == own else Match.NONE
        # gpu1 may be gpu1.lab, but gpu1.lab is not gpu1.office.
        is_alike = name == own or (short_name(name) == short_name(own) and not ("." in name and "." in own))
        return Match.BY_NAME if is_alike else Match.NONE
