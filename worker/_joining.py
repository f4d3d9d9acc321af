"""How any member, be it a worker or a launcher, introduces itself and takes its leave."""

import contextlib
import math
import os
import socket
from collections.abc import Mapping

from tracker_proto import limits
from tracker_proto.addresses import as_ip, parse_address
from tracker_proto.v1 import tracker_pb2 as pb
from worker._dial import Dialer, Target
from worker._link import Link
from worker._outbox import Outbox
from worker._patience import Patience
from worker._settings import default_connect_timeout, is_set, limit, settings

_HURRIED_SECONDS = 0.35  # For each of two steps, so that Ctrl-C takes effect within a second.


def prepare(
    join: pb.Join,
    target: Target,
    *,
    advertise: str | None = None,
    labels: Mapping[str, str] | None = None,
    timeout: float | None = None,
    connect_timeout: float | None = None,
) -> Link:
    """Completes `join` from this machine and the settings."""
    host = _host(settings.advertise if advertise is None else advertise)
    join.incarnation, join.pid = os.urandom(16).hex(), os.getpid()
    join.host, join.machine = host, host or socket.gethostname()
    labels = settings.labels if labels is None else labels
    join.labels.update({str(key): str(value) for key, value in (labels or {}).items()})
    limits.check_join(join)
    limits.check_name("job", (settings.job if target.job is None else target.job) or "")
    target.patient = connect_timeout is not None or is_set("connect_timeout")
    timeout = settings.timeout if timeout is None else timeout
    if connect_timeout is None:
        connect_timeout = settings.connect_timeout if target.patient else default_connect_timeout(timeout)
    dialer = Dialer(target)
    return Link(join, dialer, Patience(dialer, limit(timeout), limit(connect_timeout)))


def take_seat(link: Link) -> pb.Assignment:
    """Holds a free port until the group has formed, in case this member is its leader."""
    with _free_port() as held:
        link.join.free_port = held.getsockname()[1]
        return link.open()


def depart(link: Link, outbox: Outbox, hurried: bool) -> None:
    """Sends the last lines, and leaves."""
    seconds = _HURRIED_SECONDS if hurried else math.inf
    try:
        outbox.close(seconds)
        link.leave(seconds)
    finally:
        link.close()


def _free_port() -> socket.socket:
    with contextlib.suppress(OSError, ValueError):  # Free in both families, where there are two.
        return _bound(socket.AF_INET6)
    return _bound(socket.AF_INET)


def _bound(family: socket.AddressFamily) -> socket.socket:
    held = socket.socket(family)
    held.bind(("", 0))
    return held


def _host(advertise: str | None) -> str:
    if not (host := (advertise or "").strip().strip("[]")):
        return ""
    if "/" in host or host in (name for _, name in socket.if_nameindex()):
        from worker._interfaces import pick  # Loads psutil, which few workers need.

        return pick(host)[0].host
    if ":" in host and not as_ip(host):
        raise ValueError(f"advertise takes a host without a port, not {host!r}; give the port as peer_port")
    parse_address(host)
    return host
