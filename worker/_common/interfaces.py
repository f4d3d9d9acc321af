"""This machine's addresses, and which of them other machines are likeliest to reach."""

import ipaddress
import re
import socket
from dataclasses import dataclass

import psutil

from tracker_proto.addresses import as_ip
from worker._common.files import read_or_empty

# Bridges have the same address on every machine, or one that only local containers can reach.
_LOCAL_ONLY = re.compile(
    r"docker\d|br-[0-9a-f]{12}|virbr|cni\d|podman|lx[cd]br|flannel|kube-|nodelocaldns|vmnet|vboxnet"
)


@dataclass(frozen=True)
class Choice:
    host: str
    interface: str
    why: str = ""


def own_addresses() -> list[Choice]:
    """Of the interfaces that are up, without link-local ones, whose scope means nothing elsewhere."""
    up = {name for name, state in psutil.net_if_stats().items() if state.isup}
    return [
        Choice(entry.address, name)
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family in (socket.AF_INET, socket.AF_INET6) and name.partition(":")[0] in up
        if (ip := as_ip(entry.address)) and not ip.is_link_local
    ]


def usable() -> list[Choice]:
    """Best first. Loopback only if there is nothing else."""
    routed = _default_route_interfaces()
    own = sorted(own_addresses(), key=lambda one: (one.interface not in routed, ":" in one.host))
    outward = [one for one in own if not ipaddress.ip_address(one.host).is_loopback]
    real = [one for one in outward if one.interface in routed or not is_local_bridge(one.interface)]
    if real:
        skipped = sorted({one.interface for one in outward if one not in real})
        note = f"; skipped the local bridge {', '.join(skipped)}" if skipped else ""
        why = "has the default route" if real[0].interface in routed else "is the first interface that is up"
        return [Choice(one.host, one.interface, f"{real[0].interface} {why}{note}") for one in real]
    why = "this machine has no better address, so other machines may not reach it"
    return [Choice(one.host, one.interface, why) for one in outward or own] or [Choice("127.0.0.1", "lo", why)]


def is_local_bridge(interface: str) -> bool:
    return bool(_LOCAL_ONLY.match(interface))


def pick(wanted: str) -> list[Choice]:
    """The addresses of an interface, or in a subnet."""
    own = sorted(own_addresses(), key=lambda one: ":" in one.host)
    if "/" in wanted:
        subnet = ipaddress.ip_network(wanted, strict=False)
        found = [one for one in own if ipaddress.ip_address(one.host) in subnet]
    else:
        found = [one for one in own if one.interface == wanted]
    if not found:
        listed = ", ".join(f"{one.host} ({one.interface})" for one in own)
        raise ValueError(f"This machine has no address in {wanted!r} to advertise; it has {listed}")
    return [Choice(one.host, one.interface, f"it is in {wanted}") for one in found]


def _default_route_interfaces() -> set[str]:
    """From Linux's routing tables; empty elsewhere."""
    names = set()
    for table, pattern in (("route", r"^(\S+)\t0{8}\t"), ("ipv6_route", r"^0{32} 00 .* (\S+)$")):
        names.update(re.findall(pattern, read_or_empty(f"/proc/net/{table}"), re.MULTILINE))
    return names - {"lo"}
