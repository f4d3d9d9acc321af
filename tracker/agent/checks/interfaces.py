"""Which interface gloo and NCCL would choose on this machine. Neither goes by MASTER_ADDR, or tests its choice."""

import contextlib
import glob
import os
import socket
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import psutil

from tracker_proto.addresses import is_loopback

GLOO_VARIABLE, NCCL_VARIABLE = "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"
_MOST_FOR_GLOO = 4
_NCCLS_ORDER = ("ib", "^docker,lo,virbr", "docker", "lo", "virbr")
_GPU_DEVICES = ("/dev/nvidia[0-9]*", "/dev/kfd")


@dataclass(frozen=True)
class Interface:
    """One with several addresses is listed once for each."""

    name: str
    address: str = ""
    """Empty if a variable names an interface that is not there, or has none."""
    is_running: bool = True

    @property
    def is_link_local(self) -> bool:
        """NCCL takes an interface that has only such an address, but no other host can dial it by that alone."""
        return self.address.lower().startswith("fe80:")


@dataclass(frozen=True)
class Survey:
    own: Sequence[Interface]
    gloo: Sequence[Interface]
    nccl: Interface | None
    route: Interface | None
    """The one that leads to the job's other machines."""
    variables: Mapping[str, str]
    resolved: Sequence[str]
    """The addresses of the host's name, unless a variable has chosen for gloo."""

    @property
    def is_gloo_named(self) -> bool:
        return bool(_gloo_names(self.variables))

    @property
    def is_nccl_named(self) -> bool:
        return bool(self.variables.get(NCCL_VARIABLE))

    @property
    def is_gloo_stranded(self) -> bool:
        """Left to itself, gloo would listen where no other machine can call."""
        return not self.is_gloo_named and is_loopback(self.gloo[0].address)


def survey(environment: Mapping[str, str], advertised: str = "", landmarks: Iterable[str] = ()) -> Survey:
    """`landmarks` are IP addresses of the job's machines. This looks up the host's name, which may block."""
    listed, variables = _own_interfaces(), with_nccl_files(environment)
    own = [one for one in listed if not one.is_link_local]
    resolved = [] if _gloo_names(variables) else _resolve(socket.gethostname())
    by_address = {one.address: one for one in own if not is_loopback(one.address)}
    sources = (_source_towards(address) for address in landmarks if address not in by_address)
    route = by_address.get(advertised) or next((by_address[one] for one in sources if one in by_address), None)
    gloo, nccl = choose_as_gloo(own, variables, resolved), choose_as_nccl(listed, variables)
    return Survey(own, gloo, nccl, route, variables, resolved)


def choose_as_gloo(own: Sequence[Interface], variables: Mapping[str, str], resolved: Sequence[str]) -> list[Interface]:
    """`resolved` has the addresses of the host's name. gloo takes the first that it can bind."""
    if names := _gloo_names(variables):
        return [next((one for one in own if one.name == name), Interface(name)) for name in names[:_MOST_FOR_GLOO]]
    by_address = {one.address: one for one in own}
    address = next((one for one in resolved if one in by_address or is_loopback(one)), "127.0.0.1")
    return [by_address.get(address, Interface("lo", address))]


def choose_as_nccl(own: Sequence[Interface], variables: Mapping[str, str]) -> Interface | None:
    is_ipv6 = {"AF_INET": False, "AF_INET6": True}.get(variables.get("NCCL_SOCKET_FAMILY", ""))
    usable = [one for one in own if one.is_running and is_ipv6 in (None, ":" in one.address)]
    if named := variables.get(NCCL_VARIABLE):
        return next((one for one in usable if _matches(one.name, named)), Interface(named))
    return next((one for pattern in _NCCLS_ORDER for one in usable if _matches(one.name, pattern)), None)


def with_nccl_files(environment: Mapping[str, str]) -> dict[str, str]:
    """NCCL takes what the environment lacks from the user's file, and then from the machine's."""
    variables = dict(environment)
    for path in (environment.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf"), "/etc/nccl.conf"):
        with contextlib.suppress(OSError), open(path, encoding="utf-8", errors="replace", newline="\n") as file:
            for name, _, value in (line.rstrip("\r\n").partition("=") for line in file):
                if name.startswith("NCCL_"):
                    variables.setdefault(name, value)
    return variables


def has_gpus() -> bool:
    return any(map(glob.glob, _GPU_DEVICES))


def _gloo_names(variables: Mapping[str, str]) -> list[str]:
    """As torch reads them: it ignores a single character, and strips no spaces."""
    named = variables.get(GLOO_VARIABLE, "")
    return named.removesuffix(",").split(",") if len(named) > 1 else []


def _matches(name: str, pattern: str) -> bool:
    """A list of prefixes. A leading `^` excludes them, and `=` makes them whole names."""
    listed = pattern.removeprefix("^")
    entries = tuple(filter(None, listed.removeprefix("=").split(",")))
    return (name in entries if listed.startswith("=") else name.startswith(entries)) != pattern.startswith("^")


def _own_interfaces() -> list[Interface]:
    """In the order in which the system lists them to both libraries, which has IPv4 first."""
    running = {name for name, state in psutil.net_if_stats().items() if state.isup}
    return [
        Interface(name, entry.address, name.partition(":")[0] in running)
        for family in (socket.AF_INET, socket.AF_INET6)
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == family
    ]


def _resolve(name: str) -> list[str]:
    try:
        return [str(entry[4][0]) for entry in socket.getaddrinfo(os.fsencode(name), None, type=socket.SOCK_STREAM)]
    except OSError:
        return []


def _source_towards(address: str) -> str:
    """This only asks the routing table. Connecting a datagram socket sends nothing."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((address, 9))
        return str(probe.getsockname()[0])
    return ""
