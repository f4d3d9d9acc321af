"""How any member, be it a worker or a launcher, introduces itself."""

import contextlib
import os
import socket
import time
from collections.abc import Callable, Iterator, Mapping

from tracker_proto import limits
from tracker_proto.addresses import as_ip, parse_address
from tracker_proto.v1 import tracker_pb2 as pb
from worker._client.link import Link
from worker._client.retry import Retry
from worker._client.session import Session, Timeouts
from worker._client.target import Target
from worker._common.machine import machine_id
from worker._common.settings import default_connect_timeout, is_set, settings
from worker._common.timeouts import limit


def introduce(join: pb.Join, *, advertise: str | None, labels: Mapping[str, str] | None = None) -> pb.Join:
    """Completes `join` from this machine and the settings."""
    host = _host(settings.advertise if advertise is None else advertise)
    join.incarnation, join.pid = os.urandom(16).hex(), os.getpid()
    join.host, join.machine = host, host or socket.gethostname()
    join.machine_id = machine_id()
    labels = settings.labels if labels is None else labels
    join.labels.update({str(key): str(value) for key, value in (labels or {}).items()})
    limits.check_join(join)
    return join


def open_session(
    join: pb.Join,
    target: Target,
    *,
    timeout: float | None,
    connect_timeout: float | None = None,
    kind: type[Session] = Session,
) -> Session:
    """Its timeouts run from now. Those that are None come from the settings."""
    limits.check_name("job", (settings.job if target.job is None else target.job) or "")
    chose_timeout = connect_timeout is not None or is_set("connect_timeout")
    timeout = settings.timeout if timeout is None else timeout
    if connect_timeout is None:
        connect_timeout = settings.connect_timeout if chose_timeout else default_connect_timeout(timeout)
    timeouts = Timeouts(*map(limit, (timeout, connect_timeout, settings.heartbeat_timeout, settings.reconnect_timeout)))
    retry = Retry(was_listening=bool(target.instance), chose_timeout=chose_timeout)
    return kind(join, timeouts, retry, time.monotonic())


@contextlib.contextmanager
def joining(link: Link) -> Iterator[Callable[[], None]]:
    """Starts the link, for a block that waits until it is settled. A free port is held, in case this member leads.

    The block gets a function that lets go of that port.
    """
    try:
        with contextlib.ExitStack() as held:
            if not (join := link.session.join).free_port and join.role != pb.Join.CHILD:
                join.free_port = held.enter_context(_free_port()).getsockname()[1]
            link.start()
            yield held.close
    except BaseException:
        link.close()
        raise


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
        from worker._common.interfaces import pick  # Loads psutil, which few workers need.

        return pick(host)[0].host
    if ":" in host and not as_ip(host):
        raise ValueError(f"advertise takes a host without a port, not {host!r}; give the port as peer_port")
    parse_address(host)
    return host
