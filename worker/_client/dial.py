"""From what the caller gave, or the environment holds, to a connection. Every attempt starts from discovery."""

import queue
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from tracker_proto import reasons
from tracker_proto.addresses import Address, parse_address
from tracker_proto.channel import same_job
from tracker_proto.errors import (
    AddressFileEmpty,
    AddressFileUnreadable,
    DiscoveryError,
    TrackerError,
    TrackerUnreachable,
)
from tracker_proto.v1 import tracker_pb2 as pb
from worker._client import discovery
from worker._client.connection import Connection, Credentials, Encryption, resolve
from worker._client.retry import DialError, Retry, Stage
from worker._client.session import Session
from worker._client.target import Target
from worker._client.transport import CallError
from worker._common import console
from worker._common.reports import rejected
from worker._common.schedulers.found import Discovery
from worker._common.settings import settings
from worker._common.threads import Background
from worker._common.timeouts import limit
from worker._common.tokens import check_token, read_user_token

_HEAD_START = 0.05
_PROBE_SECONDS = 5.0
_GUESS_SECONDS = 2.0
_STANDBY_SECONDS = 0.5
_STANDBY_HEARTBEAT = 6.0
_KEEPALIVE_SLACK = 1.3  # gRPC puts a ping off by up to one pause if anything has arrived during it.


class Dialer:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.found: Discovery | None = None
        self.credentials = Credentials("", "", "")
        self._pinned = False
        self._heartbeat = limit(settings.heartbeat_timeout)
        self._guess_from = time.monotonic() + _GUESS_SECONDS

    def reach(self, session: Session) -> Connection:
        """One attempt, for a link. Raises DialError."""
        if session.assignment:  # From now on only this instance will do, whatever the environment comes to say.
            self.credentials = replace(self.credentials, instance=session.welcome.instance)
            self._pinned = True
            return self.dial(self.locate())
        found = self.locate()
        session.located(found.addresses, found.source)
        return self._follow_heartbeat(found, session.join) if session.join.kills_after else self.dial(found)

    def _follow_heartbeat(self, found: Discovery, join: pb.Join) -> Connection:
        """A launcher that stops its children when it is cut off must notice a cut as soon as the tracker does."""
        join.kills_after = min(join.kills_after, limit(settings.heartbeat_timeout))
        self._heartbeat = join.kills_after / _KEEPALIVE_SLACK
        connection = self.dial(found)
        if (trackers := limit(self._probe(connection).heartbeat_timeout)) >= join.kills_after:
            return connection
        connection.close()
        join.kills_after, self._heartbeat = trackers, trackers / _KEEPALIVE_SLACK
        return self.dial(found)

    @property
    def source(self) -> str:
        return self.found.source if self.found else ""

    def locate(self) -> Discovery:
        """Raises DialError, or DiscoveryError for what waiting cannot mend."""
        started = time.monotonic()
        found = self._rediscover() if self._pinned else self._discover()
        console.if_slow("discovery", time.monotonic() - started)
        return found

    def dial(self, found: Discovery, probe: bool = False) -> Connection:
        """One attempt at each address. Raises DialError."""
        addresses = [parse_address(text) for text in found.addresses]
        guesses = self.target.guesses if time.monotonic() > self._guess_from and not self._pinned else ()
        attempts = [partial(self._reach, address, probe or len(addresses) + len(guesses) > 1) for address in addresses]
        try:
            return _race(attempts + [partial(self._guess, address, addresses[0]) for address in guesses])
        except DialError as failure:
            console.trace("discovery", "dial", str(failure.error))
            if failure.stage is Stage.CONNECTION and self.target.why_there and not self._pinned:
                failure.error = TrackerUnreachable(f"{failure.error}. {self.target.why_there}")
            raise

    def explain(self, connection: Connection, error: CallError) -> DialError:
        connection.close()
        failure = connection.explain(error)
        failure.unfinished_file = bool(self.found and self.found._file and not self.found._file.state)
        return failure

    def _discover(self) -> Discovery:
        target = self.target
        try:
            self.found = found = discovery.locate(target.address, target.address_file)
        except (AddressFileUnreadable, AddressFileEmpty) as error:
            raise DialError(Stage.FILE, error) from None
        if found is None:
            raise discovery.nothing_found()
        if target.address and target.source:
            self.found = found = replace(found, source=target.source)
        file = found._file
        job = (settings.job if target.job is None else target.job) or ""
        if file and not same_job(file.job, job):
            stale = DiscoveryError(f"The address file is stale: it is job {file.job!r}'s, and this is job {job!r}")
            raise DialError(Stage.FILE, stale)
        if file and file.has_ended and not target.accept_ended:
            ended = rejected(reasons.FINISHED, f"the address file says that the job has {file.state}")
            raise DialError(Stage.ENDED_FILE, ended)
        jobs_token = target.token or ("" if settings.token or not file else file.token)
        token = check_token(jobs_token or settings.token or read_user_token(), "the token")
        instance = check_token(target.instance or (file.instance if file else ""), "the instance")
        plaintext = settings.plaintext if target.plaintext is None else target.plaintext
        self.credentials = Credentials(token, job, instance, bool(token and not jobs_token), plaintext)
        return found

    def _rediscover(self) -> Discovery:
        assert self.found is not None
        try:  # A standby that took over has written its own address into the file.
            moved = discovery.locate(self.target.address, self.target.address_file) if self.found._file else None
        except DiscoveryError:
            moved = None
        if moved and moved._file and moved._file.instance == self.credentials.instance:
            self.found = moved
        return self.found

    def _guess(self, address: Address, expected: Address) -> Connection:
        try:
            connection = self._reach(address, probe=True)
        except DialError as failure:
            if failure.stage is not Stage.TOKEN or address.port != expected.port:  # That would be our job's port.
                failure.stage = Stage.FILE  # It has got nowhere, so any other error is the one to report.
            raise
        assert self.found is not None
        self.target.address, self.target.guesses = str(address), ()
        self.found = replace(self.found, addresses=[str(address)])
        return connection

    def _reach(self, address: Address, probe: bool) -> Connection:
        started = time.monotonic()
        endpoints = resolve(address)
        console.if_slow(f"resolving {address.host}", time.monotonic() - started)
        return _race([partial(self._open, address, endpoint, probe or len(endpoints) > 1) for endpoint in endpoints])

    def _open(self, address: Address, endpoint: Address, probe: bool) -> Connection:
        heartbeat = self._heartbeat
        if self.found and len(self.found.addresses) > 1 and not (self.found._file or self.target.instance):
            heartbeat = min(heartbeat, _STANDBY_HEARTBEAT)  # Leave a frozen leader soon: there may be a standby.
        connect, credentials = partial(Connection, address, endpoint, heartbeat_timeout=heartbeat), self.credentials
        if guest_token := self.target.guest_token:
            if credentials.token and (connection := self._if_proven(connect(replace(credentials, outlives_job=False)))):
                return connection
            credentials = replace(credentials, token=guest_token, outlives_job=False)
        connection = connect(credentials)
        if probe:
            self._probe(connection)
        return connection

    def _if_proven(self, connection: Connection) -> Connection | None:
        """None unless the tracker shows the certificate of the user's own token. Until it has, that is not sent."""
        try:
            if connection.encryption is Encryption.TOKEN:
                connection.call("Probe", pb.Empty(), pb.Welcome, _PROBE_SECONDS)
                self.target.guest_token = ""  # From now on, whoever only knows the job's name cannot pass for it.
                return connection
        except CallError as error:
            if error.refusal or error.code == "DEADLINE_EXCEEDED":
                raise self.explain(connection, error) from None
        connection.close()
        return None

    def _probe(self, connection: Connection) -> pb.Welcome:
        try:
            return connection.call("Probe", pb.Empty(), pb.Welcome, _PROBE_SECONDS)
        except CallError as error:
            raise self.explain(connection, error) from None


def dial_within(seconds: float, target: Target) -> Connection:
    """For a caller that takes no seat."""
    dialer, retry, deadline = Dialer(target), Retry(), time.monotonic() + seconds
    while True:
        try:
            return dialer.dial(dialer.locate(), probe=True)
        except DialError as failure:
            now = time.monotonic()
            if now >= deadline or not retry.failed(failure, now):
                raise _with_source(failure.error, dialer.found) from None
        time.sleep(retry.pause())


def _with_source(error: TrackerError, found: Discovery | None) -> TrackerError:
    if not (found and isinstance(error, TrackerUnreachable)):
        return error
    note = f", which says that the job has {found._file.state}" if found._file and found._file.has_ended else ""
    return TrackerUnreachable(f"{error}. The address came from {found.source}{note}.")


def _race(attempts: Sequence[Callable[[], Connection]]) -> Connection:
    """The first to succeed. Each has a short head start on the next. If all fail, raises what got furthest."""
    if len(attempts) == 1:
        return attempts[0]()
    results: queue.SimpleQueue[Connection | BaseException] = queue.SimpleQueue()

    def run(attempt: Callable[[], Connection]) -> None:
        results.put(attempt())  # A loser's channel closes when it is collected.

    waiting, failures = list(attempts), list[DialError]()
    while len(failures) < len(attempts):
        if waiting and not (thread := Background("dial", partial(run, waiting.pop(0)), results.put)).try_start():
            thread.run()
        # A standby may lead at any moment, so a silent old leader is not worth a long wait.
        timeout = _STANDBY_SECONDS if any(failure.stage is Stage.STANDBY for failure in failures) else None
        try:
            result = results.get(timeout=_HEAD_START if waiting else timeout)
        except queue.Empty:
            if waiting:
                continue
            break
        if isinstance(result, Connection):
            return result
        if not isinstance(result, DialError):
            raise result
        failures.append(result)
    raise max(failures, key=lambda failure: (failure.stage, failure.silent))
