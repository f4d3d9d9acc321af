"""Binding ports, and choosing the addresses to advertise."""

import contextlib
import errno
import os
import resource
import socket
from collections.abc import Sequence
from dataclasses import dataclass

from tracker.config import Config
from tracker.options import Options
from tracker_proto import limits
from tracker_proto.addresses import DEFAULT_PORT, Address, as_ip, is_loopback, parse_address
from worker._common.rpc import grpc

_WILDCARDS = ("", "::", "0.0.0.0")
_SPARE_DESCRIPTORS = 100


class CannotListen(ValueError):
    pass


class PortTaken(CannotListen):
    pass


@dataclass(frozen=True)
class Advertised:
    addresses: tuple[Address, ...]
    why: str


def is_on_loopback(options: Options) -> bool:
    return all(map(is_loopback, literal_hosts(options.host)))


def bind_grpc(
    server: grpc.aio.Server, options: Options, ports: Sequence[int], credentials: grpc.ServerCredentials | None
) -> int:
    """Binds the first port that is free, and never lets go of it to bind again."""
    first, *others = literal_hosts(options.host)

    def bind(host: str, port: int) -> int:
        target = str(Address(host or "::", port))
        return server.add_secure_port(target, credentials) if credentials else server.add_insecure_port(target)

    for port in ports:
        with contextlib.suppress(RuntimeError):  # Which does not say why.
            port = bind(first, port)
            break
    else:
        raise _bind_error(first, ports)
    for host in others:
        with contextlib.suppress(RuntimeError):  # A name may also have an address of a family that is turned off.
            bind(host, port)
    with contextlib.suppress(RuntimeError):
        if options._also_at_default_port and port != DEFAULT_PORT:
            bind(first, DEFAULT_PORT)
    return port


def bind_plain(host: str | None, port: int, flag: str) -> socket.socket:
    """For the servers that are not gRPC."""
    literal = literal_hosts(host)[0]
    try:
        return _listening_socket(literal, port)
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise CannotListen(f"Cannot listen on port {port}: {reason}; choose another with {flag}") from None


def literal_hosts(host: str | None) -> list[str]:
    """The empty string means all interfaces."""
    host = (host or "").strip().strip("[]")
    if not host or as_ip(host):
        return [host]
    try:
        found = {str(entry[4][0]) for entry in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)}
    except (OSError, UnicodeError) as error:
        raise ValueError(
            f"--host {host!r} does not resolve; give an address of this machine, without a port"
        ) from error
    return sorted(found, key=lambda ip: (":" in ip, ip))


def advertised(config: Config, port: int) -> Advertised:
    wanted, host = (config.advertise or "").strip(), (config.options.host or "").strip().strip("[]")
    if wanted and "/" not in wanted and wanted not in (name for _, name in socket.if_nameindex()):
        address = parse_address(wanted, port)
        return Advertised((address,), "given by --advertise" + ("" if address.port == port else f", for port {port}"))
    if not wanted and host not in _WILDCARDS:
        return Advertised((Address(host, port),), "the only address that it binds")
    if not wanted and (known_as := config.options._known_as):
        return Advertised((Address(known_as, port),), "its name in the job")
    from worker._common import interfaces  # Loads psutil.

    choices = interfaces.pick(wanted) if wanted else interfaces.usable()
    choices = [choice for choice in choices if host != "0.0.0.0" or ":" not in choice.host] or choices
    return Advertised(tuple(Address(choice.host, port) for choice in choices[: limits.CANDIDATES]), choices[0].why)


def raise_descriptor_limit(connections: int) -> str | None:
    """Returns a warning if the limit stays too low for one connection a worker."""
    # A worker under a launcher may have a connection of its own too, and so may one that is reconnecting.
    needed, wanted = connections + _SPARE_DESCRIPTORS, 3 * connections + _SPARE_DESCRIPTORS
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        if 0 <= soft < wanted:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard))
    soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if not 0 <= soft < needed:
        return None
    return (
        f"warning: this process may open {soft:,} files, but {connections:,} workers need {needed:,}. "
        f"Raise the hard limit (`ulimit -n {needed}` as root, or LimitNOFILE), or start them with `tracker run`."
    )


def _listening_socket(host: str, port: int) -> socket.socket:
    both = not host and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both or ":" in host else socket.AF_INET
    return socket.create_server((host, port), family=family, dualstack_ipv6=both, backlog=4096)


def _bind_error(host: str, ports: Sequence[int]) -> ValueError:
    code = errno.EADDRINUSE
    try:
        _listening_socket(host, ports[-1]).close()
    except OSError as error:
        code = error.errno or code
    where = f"port {ports[0]}" if len(ports) == 1 else f"any port in {ports[0]}-{ports[-1]}"
    fix = "choose another with --port (0 takes any)"
    if code in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
        fix = "--host must be an address of this machine; to publish another one, use --advertise"
    kind = PortTaken if code == errno.EADDRINUSE else CannotListen
    return kind(f"Cannot listen on {where} of {host or 'this machine'}: {os.strerror(code)}; {fix}")
