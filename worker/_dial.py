"""From what the caller gave, or the environment holds, to a connection. Every attempt starts from discovery."""

import math
import queue
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from tracker_proto.addresses import Address, parse_address
from tracker_proto.channel import grpc, same_job
from tracker_proto.errors import AddressFileEmpty, AddressFileUnreadable, DiscoveryError
from tracker_proto.reports import rejected
from tracker_proto.tokens import check_token
from tracker_proto.v1 import tracker_pb2 as pb
from worker import discovery
from worker._connection import Connection, Pass, Setback, resolve
from worker._report import if_slow, trace
from worker._settings import limit, settings

STEPS = ("source", "file", "name", "connection", "TLS", "stale", "standby", "token", "job", "version")
_HEAD_START = 0.05
_PROBE_SECONDS = 5.0
_REREAD_SECONDS = 3.0
_CLOSED_PORT_SECONDS = 1.0
_STANDBY_HEARTBEAT = 6.0


@dataclass
class Target:
    """The caller's arguments. What is None comes from the settings."""

    address: str | None = None
    address_file: discovery.Path | None = None
    token: str | None = None
    job: str | None = None
    instance: str = ""
    patient: bool = False
    """The user chose the connect timeout, so it also applies to the file of an ended job."""
    accept_ended: bool = False
    source: str = ""
    """Where `address` came from, if not from the user's own argument."""


class Dialer:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.found: discovery.Discovery | None = None
        self.pass_ = Pass("", "", "")
        self._pinned = False

    def pin(self, instance: str) -> None:
        """From now on only this instance will do, whatever the environment comes to say."""
        self.pass_ = replace(self.pass_, instance=instance)
        self._pinned = True

    def dial(self, probe: bool = False) -> Connection:
        """One attempt. Raises Setback, or DiscoveryError for what waiting cannot mend."""
        started = time.monotonic()
        addresses = [parse_address(text) for text in (self._known() if self._pinned else self._discover())]
        if_slow("discovery", time.monotonic() - started)
        try:
            return _race([partial(self._reach, address, probe or len(addresses) > 1) for address in addresses])
        except Setback as setback:
            trace("discovery", "dial", str(setback.error))
            if self.target.instance and not setback.silent:  # It was listening when it gave out these arguments.
                setback.patience = min(setback.patience, _CLOSED_PORT_SECONDS)
            raise

    def explain(self, connection: Connection, error: grpc.RpcError) -> Setback:
        connection.close()
        setback = connection.explain(error, check_tls=not self._pinned)
        file = self.found._file if self.found else None
        if setback.step == "token" and file and not file.state:  # The token may be in the half not yet written.
            setback.patience = _REREAD_SECONDS
        if setback.step == "stale" and self.target.instance:
            setback.patience = 0
        return setback

    def _discover(self) -> list[str]:
        target = self.target
        try:
            self.found = found = discovery.locate(target.address, target.address_file)
        except (AddressFileUnreadable, AddressFileEmpty) as error:
            raise Setback("file", error) from None
        if found is None:
            raise discovery.nothing_found()
        if target.address and target.source:
            self.found = replace(found, source=target.source)
        file = found._file
        job = (settings.job if target.job is None else target.job) or ""
        if file and not same_job(file.job, job):
            stale = DiscoveryError(f"The address file is stale: it is job {file.job!r}'s, and this is job {job!r}")
            raise Setback("file", stale)
        if file and file.state in ("finished", "failed") and not target.accept_ended:
            ended = rejected("finished", f"the address file says that the job has {file.state}")
            raise Setback("file", ended, math.inf if target.patient else _REREAD_SECONDS)
        token = check_token(target.token or settings.token or (file.token if file else ""), "the token")
        instance = check_token(target.instance or (file.instance if file else ""), "the instance")
        self.pass_ = Pass(token, job, instance)
        return found.addresses

    def _known(self) -> list[str]:
        assert self.found is not None
        try:  # A standby that took over has written its own address into the file.
            moved = discovery.locate(self.target.address, self.target.address_file) if self.found._file else None
        except DiscoveryError:
            moved = None
        if moved and moved._file and moved._file.instance == self.pass_.instance:
            self.found = moved
        return self.found.addresses

    def _reach(self, address: Address, probe: bool) -> Connection:
        started = time.monotonic()
        endpoints = resolve(address)
        if_slow(f"resolving {address.host}", time.monotonic() - started)
        return _race([partial(self._open, address, endpoint, probe or len(endpoints) > 1) for endpoint in endpoints])

    def _open(self, address: Address, endpoint: Address, probe: bool) -> Connection:
        heartbeat = limit(settings.heartbeat_timeout)
        if self.found and len(self.found.addresses) > 1 and not (self.found._file or self.target.instance):
            heartbeat = min(heartbeat, _STANDBY_HEARTBEAT)  # Leave a frozen leader soon: there may be a standby.
        connection = Connection(address, endpoint, self.pass_, heartbeat)
        if probe:
            try:
                connection.call("Probe", pb.Empty(), pb.Welcome, _PROBE_SECONDS)
            except grpc.RpcError as error:
                raise self.explain(connection, error) from None
        return connection


def _race(attempts: Sequence[Callable[[], Connection]]) -> Connection:
    """The first to succeed. Each has a short head start on the next. If all fail, raises what got furthest."""
    if len(attempts) == 1:
        return attempts[0]()
    results: queue.SimpleQueue[Connection | Exception] = queue.SimpleQueue()

    def run(attempt: Callable[[], Connection]) -> None:
        try:
            results.put(attempt())  # A loser's channel closes when it is collected.
        except Exception as error:
            results.put(error)

    waiting, setbacks = list(attempts), list[Setback]()
    while len(setbacks) < len(attempts):
        if waiting:
            threading.Thread(target=run, args=(waiting.pop(0),), name="tracker-dial", daemon=True).start()
        # A standby may lead at any moment, so a silent old leader is not worth a long wait.
        patience = 0.5 if any(setback.step == "standby" for setback in setbacks) else None
        try:
            result = results.get(timeout=_HEAD_START if waiting else patience)
        except queue.Empty:
            if waiting:
                continue
            break
        if isinstance(result, Connection):
            return result
        if not isinstance(result, Setback):
            raise result
        setbacks.append(result)
    raise max(setbacks, key=lambda setback: (STEPS.index(setback.step), setback.silent))
