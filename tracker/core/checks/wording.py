"""The network's faults as findings: the hosts, the address and the port, what happened, and the likely remedy."""

import shlex
from collections.abc import Iterable, Sequence

from tracker.core.checks.faults import FaultShape, LinkFault, Miss
from tracker.core.checks.finding import Finding, name_hosts
from tracker_proto.addresses import is_loopback
from tracker_proto.kinds import WarningKind
from tracker_proto.v1.preflight_pb2 import Dialled, Endpoint, Listening
from worker._common.text import count, some

_LIBRARIES = {Endpoint.GLOO: "gloo", Endpoint.NCCL: "NCCL"}
_VARIABLES = {Endpoint.GLOO: "GLOO_SOCKET_IFNAME", Endpoint.NCCL: "NCCL_SOCKET_IFNAME"}
_OUTCOMES = {
    Dialled.NO_ANSWER: "there is no answer",
    Dialled.REFUSED: "the connection is refused",
    Dialled.NO_ROUTE: "there is no route",
    Dialled.STRANGER: "something else takes the call",
    Dialled.LARGE_LOST: "small packets pass, and large ones are lost",
    Dialled.UNRESOLVED: "the name does not resolve",
    Dialled.OWN_ADDRESS: "that address leads back to the caller's own machine",
}


def describe(fault: LinkFault, names: Sequence[str]) -> Finding:
    miss, culprits = fault.misses[0], tuple(names[host] for host in fault.culprits)
    endpoint, parties = miss.endpoints[0], culprits
    if miss.outcome == Dialled.NO_ADDRESS:
        named = f"{_VARIABLES[endpoint.use]} names {endpoint.interface!r}"
        text = f"{named}, and there is no address on such an interface on {name_hosts(culprits)}"
    else:
        text = f"{_who(fault, names)} at {_where(fault)}: {_OUTCOMES[miss.outcome]}"
    avoidable_without = culprits
    if fault.pattern is FaultShape.PAIR:
        parties = tuple(names[host] for host in sorted((miss.source, miss.target)))
        avoidable_without = parties[1:] if len(names) > 2 else ()  # Either would do, and the first may be rank 0's.
    subject = f"{fault.pattern.name} {miss.outcome} {some(parties)}"
    return Finding(WarningKind.NETWORK, subject, f"{text}. {_remedy(fault, names)}", culprits, avoidable_without)


def mixed_families(hosts: Iterable[tuple[str, Listening]]) -> list[Finding]:
    """gloo refuses to pair an IPv4 address with an IPv6 one, although every dial between the two may get through."""
    addresses: dict[str, dict[str, str]] = {"IPv4": {}, "IPv6": {}}
    for host, listening in hosts:
        address = next((one.address for one in listening.endpoints if one.use == Endpoint.GLOO), "")
        if address and not is_loopback(address):
            addresses["IPv6" if ":" in address else "IPv4"][host] = address
    if not all(addresses.values()):
        return []

    def side(family: str) -> str:
        own = addresses[family]
        first, *others = own.values()
        example = f"such as {first}" if others else first
        return f"{family} ({example}) on {name_hosts(list(own))}"

    odd, usual = sorted(addresses, key=lambda family: len(addresses[family]))
    culprits = tuple(addresses[odd]) if len(addresses[odd]) < len(addresses[usual]) else ()
    text = (
        f"gloo would use {side(odd)}, but {side(usual)}, and cannot mix the two. "
        "Export GLOO_SOCKET_IFNAME on every host; gloo then takes that interface's IPv4 address, if it has one"
    )
    return [Finding(WarningKind.NETWORK, "families", text, culprits, culprits)]


def _who(fault: LinkFault, names: Sequence[str]) -> str:
    """It ends with the host whose address follows."""

    def listed(hosts: Iterable[int]) -> str:
        return name_hosts([names[host] for host in sorted(set(hosts))])

    first, misses = fault.misses[0], fault.misses
    source, target = names[first.source], names[first.target]
    example = f". For example, {source} cannot reach {target}"
    match fault.pattern:
        case FaultShape.INBOUND | FaultShape.MASTER_PORT if len(fault.culprits) <= 1:
            return f"{target} cannot be reached from {listed(miss.source for miss in misses)}"
        case FaultShape.INBOUND:
            return f"{listed(fault.culprits)} cannot be reached{example}"
        case FaultShape.OUTBOUND:
            return f"{listed(fault.culprits)} can be reached, but can reach no other host{example}"
        case FaultShape.BOTH_WAYS:
            return f"{listed(fault.culprits)} can neither reach other hosts nor be reached{example}"
        case FaultShape.EVERYWHERE:
            return f"none of {listed(miss.target for miss in misses)} can reach another{example}"
        case FaultShape.SCATTERED:
            return f"{count(len(misses), 'link')} fail, and no one host explains them{example}"
        case FaultShape.PAIR if len(misses) > 1:
            return f"{target} and {source} cannot reach each other{example}"
    return f"{source} cannot reach {target}"


def _where(fault: LinkFault) -> str:
    first, *others = fault.misses[0].endpoints
    place = f"{first.address} port {first.port}"
    if first.use == Endpoint.MASTER:
        return f"{place} (MASTER_ADDR and MASTER_PORT)"
    users = " and ".join(_LIBRARIES[one.use] for one in (first, *others) if one.address == first.address)
    why = f"{_VARIABLES[first.use]} names" if first.is_named else f"{users} would use"
    master = f", and MASTER_PORT {fault.master_miss.endpoints[0].port} fails too" if fault.master_miss else ""
    return f"{place} (on {first.interface}, which {why}){master}"


def _remedy(fault: LinkFault, names: Sequence[str]) -> str:
    miss = fault.misses[0]
    is_master = fault.pattern is FaultShape.MASTER_PORT
    if miss.detour:
        return f"{miss.detour} works on {names[miss.target]}; to use it, export {_settings(miss)}"
    match miss.outcome:
        case Dialled.LARGE_LOST:
            return "The MTU probably differs along the way; compare `ip link` on the hosts with the switch's setting"
        case Dialled.UNRESOLVED | Dialled.OWN_ADDRESS | Dialled.STRANGER if is_master:
            return f"Give the launcher on {names[miss.target]} an address that all hosts reach, with --advertise"
        case Dialled.NO_ADDRESS | Dialled.OWN_ADDRESS:
            return f"Set {_VARIABLES[miss.endpoints[0].use]} to an interface that the other hosts reach"
        case Dialled.STRANGER:
            return "A proxy or a translation of addresses is probably in the way; let the hosts connect directly"
    place = f"on {names[fault.culprits[0]]} " if len(fault.culprits) == 1 else ""
    route = ", or a route is missing" if miss.outcome == Dialled.NO_ROUTE else ""
    ports = "that port, or choose another with --master-port" if is_master else "all TCP ports between the job's hosts"
    return f"A firewall {place}is probably in the way{route}; admit {ports}"


def _settings(miss: Miss) -> str:
    variables = dict.fromkeys(_VARIABLES[endpoint.use] for endpoint in miss.endpoints)
    return " ".join(f"{variable}={shlex.quote(miss.detour)}" for variable in variables)
