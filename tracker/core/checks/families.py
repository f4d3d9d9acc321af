"""gloo refuses to pair an IPv4 address with an IPv6 one, although every dial between the two may get through."""

from collections.abc import Iterable

from tracker.core.checks.finding import Finding
from tracker_proto.addresses import is_loopback
from tracker_proto.kinds import WarningKind
from tracker_proto.v1.preflight_pb2 import Endpoint, Listening
from worker._common.text import some

_HOSTS_SHOWN = 4


def find(hosts: Iterable[tuple[str, Listening]]) -> list[Finding]:
    """Takes each host's name, and where it listens."""
    addresses: dict[str, dict[str, str]] = {"IPv4": {}, "IPv6": {}}
    for host, listening in hosts:
        address = next((one.address for one in listening.endpoints if one.use == Endpoint.GLOO), "")
        if address and not is_loopback(address):
            addresses["IPv6" if ":" in address else "IPv4"][host] = address
    if not all(addresses.values()):
        return []

    def side(family: str) -> str:
        own = addresses[family]
        example = "such as " * (len(own) > 1) + next(iter(own.values()))
        return f"{family} ({example}) on {some(list(own), shown=_HOSTS_SHOWN)}"

    odd, usual = sorted(addresses, key=lambda family: len(addresses[family]))
    culprits = tuple(addresses[odd]) if len(addresses[odd]) < len(addresses[usual]) else ()
    text = (
        f"gloo would use {side(odd)}, but {side(usual)}, and cannot mix the two. "
        "Export GLOO_SOCKET_IFNAME on every host; gloo then takes that interface's IPv4 address, if it has one"
    )
    return [Finding(WarningKind.NETWORK, "families", text, culprits, culprits)]
