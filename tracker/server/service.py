"""A tracker's process from start to exit: open, listen, lead or stand by, linger, close."""

import asyncio
import contextlib
import dataclasses
import os
import shlex
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from tracker.config import Config
from tracker.core import queries
from tracker.core.model.events import Began, Stop
from tracker.core.model.notices import Ended, Formed, Notice
from tracker.core.recovery import IDENTITY_KEY
from tracker.extras import extra
from tracker.logs import sinks
from tracker.server import election, files, garbage, grpc_server, listen, tls
from tracker.server.auth import Auth
from tracker.server.job_logs import JobLogs
from tracker.server.members_api import MembersApi
from tracker.server.operators_api import OperatorsApi
from tracker.server.runtime import JobRuntime
from tracker.server.xgboost.server import XgboostServer
from tracker.state import open_journal
from tracker.state.journal import JournalLost
from tracker.tasks import Tasks, first_of, in_thread
from tracker.telling.console import ConsoleSink, prints_all_beside_stderr
from tracker_proto.address_file import AddressFile
from tracker_proto.v1 import tracker_pb2 as pb
from worker._common import console
from worker._common.console import say
from worker._common.reports import describe_failure
from worker._common.settings import settings
from worker._common.text import count
from worker._common.timeouts import finite
from worker._common.tokens import NO_AUTH

if TYPE_CHECKING:  # Only a job that asks for them loads them.
    from tracker.server.requeue.requeuer import Requeuer
    from tracker.telling.notify.subscription import Subscription

_T = TypeVar("_T")
_HURRIED_SECONDS = 0.3
_RECORD_SECONDS, _KEPT_LOG_SECONDS = 2.0, 10.0
_HOME_SECONDS = 2.0
_READER_POLL_SECONDS = 0.1


@dataclasses.dataclass(frozen=True)
class ConnectionInfo:
    """What workers need. `content` is the address file's, with whichever token admits them."""

    content: AddressFile
    port: int
    xgboost_port: int
    read_token: str


class _Abandoned(Exception):
    """The tracker was told to go while it waited for a file."""


class Service:
    """Lives on one event loop."""

    def __init__(
        self,
        config: Config,
        *,
        on_listening: Callable[[ConnectionInfo], None] = lambda listening: None,
        on_lingering: Callable[[pb.Down], None] = lambda ending: None,
    ) -> None:
        self._config = config
        self._options = options = config.options
        # A command, unlike a tracker inside a user's program, makes the user's token and tunes the process.
        self._is_command = bool(options._command)
        self._on_listening = on_listening
        self._on_lingering = on_lingering
        self._journal = open_journal(os.fspath(options.state or ""))
        self._address_file = options.address_file and os.path.abspath(os.path.expanduser(options.address_file))
        self._subscription: Subscription | None = None
        self._requeuer: Requeuer | None = None
        if options.notifies:
            from tracker.telling.notify import subscription

            self._subscription = subscription.Subscription.of(options)
        if options._requeue:
            from tracker.server.requeue import requeuer

            self._requeuer = requeuer.Requeuer(options, options._requeue)
        self._console = ConsoleSink(shares_place_with_lines=self._is_command and prints_all_beside_stderr(options))
        # RabitTracker's errors are raised, and it has no flags that a message could name.
        self._told = [] if options._like_rabit else [self._console]
        self._observers: list[Callable[[Notice], None]] = [self._note]
        self._log_file: sinks.LogFile | None = None
        self._runtime: JobRuntime | None = None
        self.has_formed = False
        self.group: Sequence[tuple[str, range]] = ()
        """The host and the ranks of each member of the latest."""
        self.has_lost_output = False
        """Lines did not reach stdout or stderr, as on a full disk. A command that has lost its output has failed."""
        self.ending: pb.Down | None = None
        self._stop_reason = ""
        self._stopping = asyncio.Event()
        self._impatient = asyncio.Event()  # The last lines wait no longer for a reader that has stalled.
        self._hurrying = asyncio.Event()  # After a signal, nothing is waited for.

    def stop(self, how: str, is_planned: bool = False, waits_for_console: bool = False) -> None:
        """Ends the job, and any lingering."""
        if not waits_for_console:
            self._impatient.set()
        self._stop_reason = self._stop_reason or how
        self._stopping.set()
        if self._runtime:
            self._runtime.handle(Stop(how, is_planned))

    def wind_down(self, how: str) -> None:
        """The same, once launchers' children have had their grace."""
        self.stop(how, is_planned=True)

    def begin(self) -> None:
        """For RabitTracker, whose timeout runs from its `start()`."""
        if self._runtime:
            self._runtime.handle(Began())

    def interrupt(self, how: str) -> None:
        """For a signal: exits within a second. A job with a journal is left for the next tracker to resume."""
        if not self._journal:
            self.stop(how)
        self._stopping.set()
        asyncio.get_running_loop().call_later(0 if self._journal else _HURRIED_SECONDS, self._hurrying.set)

    async def run(self) -> pb.Down | None:
        """The job's ending, or None if this tracker left before it. Raises ValueError for what cannot be opened."""
        with contextlib.suppress(_Abandoned):
            async with contextlib.AsyncExitStack() as opened:
                opened.push_async_callback(in_thread, console.drain)
                opened.callback(self._console.sum_up_refusals)
                if self._is_command:
                    opened.callback(Tasks(console.report_crash).spawn(garbage.collect(self._count_streams)).cancel)
                records = await self._open_files(opened)
                await self._open_ports(opened, records)
                return await self._lead_or_stand_by(records)
        return None

    def _count_streams(self) -> int:
        return len(self._runtime.engine.recipients) if self._runtime else 0

    def _note(self, notice: Notice) -> None:
        if isinstance(notice, Formed):
            self.has_formed, self.group = True, notice.hosts
            if lines := self._options._prefixed_lines:
                lines.regroup(ranks for _, ranks in notice.hosts)
        elif isinstance(notice, Ended):
            self.ending = notice.ending

    async def _open_files(self, opened: contextlib.AsyncExitStack) -> Mapping[str, bytes] | None:
        if warning := listen.raise_descriptor_limit(self._config.rules.world_size + self._config.rules.spares):
            say(warning)
        if self._options.log_file:
            self._log_file = await self._open_log_file(os.path.expanduser(self._options.log_file))
            opened.callback(self._log_file.close)
        if self._requeuer:
            await self._on_disk(self._requeuer.read_earlier_runs)
        if not self._journal:
            return {}
        opened.push_async_callback(self._on_disk, self._journal.close)
        if self._options._succession and self._options._succession.defers:
            await election.defer(self._journal, self._stopping)
        with contextlib.suppress(JournalLost):  # The campaign will say so, and try again.
            return await self._on_disk(self._journal.lead)
        return None

    async def _open_log_file(self, path: str) -> sinks.LogFile:
        deadline, say_once = time.monotonic() + self._config.rules.timeout, sinks.once(say)
        while not self._stopping.is_set():
            try:
                return await self._on_disk(sinks.LogFile, path, bool(self._journal), say)
            except sinks.NoReader as error:
                if time.monotonic() > deadline:
                    raise
                say_once(f"waiting: {error}")
            await asyncio.sleep(_READER_POLL_SECONDS)
        raise _Abandoned

    async def _open_ports(self, opened: contextlib.AsyncExitStack, records: Mapping[str, bytes] | None) -> None:
        config, options = self._config, self._options
        is_shared = bool(self._journal and self._journal.shared)
        # Workers look for a restarted tracker where they last saw it. A standby has an address of its own.
        self._identity = saved = election.identity_of(records or {}, config, None if is_shared else self._journal)
        if self._requeuer and self._requeuer.earlier_id:
            saved.instance = self._requeuer.earlier_id
        self._auth = Auth(config, "" if config.token else await self._user_token(), saved)
        self._xgboost = XgboostServer(config, self._auth)
        operators = OperatorsApi(partial(self.stop, is_planned=True, waits_for_console=True))
        server = grpc_server.build(config, self._auth, MembersApi(self._xgboost.admit), operators)
        same_port = saved.port and (saved.port in config.ports or 0 in config.ports)
        credentials = tls.by_own_files(options)
        if not (credentials or config.plaintext or listen.is_on_loopback(options)):
            credentials = tls.by_tokens(self._auth.callers_tokens, may_change=is_shared)
        self._port = listen.bind_grpc(server, options, [saved.port] if same_port else config.ports, credentials)
        await server.start()
        opened.push_async_callback(grpc_server.close, server)
        self._advertised = listen.advertised(config, self._port)
        opened.callback(self._xgboost.close)
        if options.xgboost_port is not None or saved.xgboost_port:
            await self._xgboost.open(options.xgboost_port or saved.xgboost_port)
        self._observers.append(self._xgboost.notice)
        if options.http_port is not None:
            with extra("web", "--http-port"):
                from tracker.server.web.server import WebServer
            web = WebServer(config, self._auth)
            login = "" if options.no_auth else " (`tracker token` prints its read-only token)"
            say(f"status page at {await web.open(self._advertised.addresses[0].host)}{login}")
            opened.push_async_callback(web.close)
            self._observers.append(web.notice)

    async def _user_token(self) -> str:
        """A job that no other launcher can join does not need it, and so does not wait for a home that hangs."""
        reading = self._on_disk(files.user_token, self._is_command and not self._options.no_auth)
        with contextlib.suppress(asyncio.TimeoutError):
            return await asyncio.wait_for(reading, _HOME_SECONDS if self._options._is_private else None)
        return ""

    async def _lead_or_stand_by(self, records: Mapping[str, bytes] | None) -> pb.Down | None:
        journal, own = self._journal, self._advertised.addresses[0]
        while True:
            if records is None and journal:
                records = await election.campaign(
                    journal, own, self._config.rules.timeout, self._stopping, self._options._succession
                )
            if records is None:
                return None
            try:
                return await self._lead(records)
            except JournalLost as error:
                if not (journal and journal.shared):
                    raise
                say(f"stepping down: {error}")
                if self._options._succession:
                    self._options._succession.leads = False
                records = None

    async def _lead(self, records: Mapping[str, bytes]) -> pb.Down | None:
        config, journal, host = self._config, self._journal, self._advertised.addresses[0].host
        identity = election.identity_of(records, config, journal) if IDENTITY_KEY in records else self._identity
        identity.port, identity.xgboost_port = self._port, self._xgboost.port
        succession, requeuer = self._options._succession, self._requeuer
        identity.process = succession.process if succession else ""
        if journal:
            await self._on_disk(journal.commit, {IDENTITY_KEY: identity.SerializeToString()})
        logs = await self._on_disk(JobLogs, config, identity.instance, self._log_file)
        self._runtime = runtime = JobRuntime(
            config, identity, host, journal, records, logs, self._told, self._observers, self._subscription, requeuer
        )
        self._auth.lead(runtime)
        published, tasks = None, Tasks(console.report_crash)
        try:
            self._xgboost.track_group()
            if lines := self._options._prefixed_lines:  # A group that is resumed does not form again.
                lines.regroup(member.ranks for member in queries.members(runtime.job))
            published = await self._publish(runtime, resumed=IDENTITY_KEY in records)
            if succession and journal:
                succession.leads = True
                await self._on_disk(journal.announce, str(published))
                await self._on_disk(succession.on_leader, published)
            if self._stop_reason:
                self.stop(self._stop_reason)
            if requeuer:
                tasks.spawn(requeuer.keep_watch(self.wind_down, self._stopping))
            await runtime.wait_until_drained(self._hurrying)
            await self._xgboost.settle()
            await runtime.finish_logs(self._impatient, self._hurrying)
            self.has_lost_output = logs.outlets.screen.has_lost_lines
            await self._close_logs(logs)
            if requeuer:
                await requeuer.settle()
            if ending := queries.ending(runtime.job):
                await self._linger(runtime, ending)
            elif journal:
                again = "another launcher takes over" if succession else "start the tracker again with the same command"
                say(f"leaving the job to be resumed: {again}")
            return ending
        finally:
            self._auth.runtime = None
            runtime.close()
            await self._close_logs(logs)
            await in_thread(runtime.recorder.close, _HURRIED_SECONDS if self._hurrying.is_set() else _RECORD_SECONDS)
            if published and queries.ending(runtime.job) and (runtime.drained.is_set() or not journal):
                await self._mark_ended(published, queries.phase(runtime.job).value)
            tasks.cancel()
            if runtime.recorder.notifier:
                await in_thread(runtime.recorder.notifier.close)

    async def _close_logs(self, logs: JobLogs) -> None:
        seconds = _HURRIED_SECONDS if self._hurrying.is_set() else _KEPT_LOG_SECONDS
        await first_of(in_thread(logs.close, seconds), asyncio.sleep(seconds))

    async def _publish(self, runtime: JobRuntime, resumed: bool) -> AddressFile:
        config, addresses, path = self._config, self._advertised.addresses, self._address_file
        status, has_ended = queries.summary(runtime.job), queries.ending(runtime.job) is not None
        own_token = NO_AUTH if self._options.no_auth else "" if config.token else runtime.identity.token
        state = status.phase if has_ended else "listening"
        content = AddressFile(addresses, runtime.identity.instance, config.job, own_token, state)
        if not has_ended:
            runtime.recorder.open(content, self._port, status, self._auth.tokens(), resumed)
        if settings.address_file and not path and self._is_command:
            say("warning: TRACKER_ADDRESS_FILE is set, but only --address-file writes that file")
        if path:
            if rival := await self._on_disk(files.rival, path, content.instance):
                say(
                    f"warning: replacing the address file of the tracker at {rival.addresses[0]}, which was killed or "
                    "still runs. Jobs that run at once each need their own --address-file"
                )
            await self._on_disk(files.publish, path, content, self._options.address_file_mode)
        if has_ended and self._journal:
            if status.HasField("failure"):
                console.quote(describe_failure(status.failure))
            say(f"the job in this journal has already {state}; to start afresh, {self._journal.how_to_reset}")
        else:
            self._say_address(status.phase, resumed)
        with_token = dataclasses.replace(content, token=config.token or own_token)
        self._on_listening(ConnectionInfo(with_token, self._port, self._xgboost.port, self._auth.read_token))
        return content

    def _say_address(self, phase: str, resumed: bool) -> None:
        rules, addresses, path = self._config.rules, self._advertised.addresses, self._address_file
        is_alone = self._options._is_private and self._options.host == "127.0.0.1"  # Nobody needs its address.
        if self._options._like_rabit or (is_alone and not resumed):
            return
        size, weight = rules.world_size, rules.launcher_weight
        expected = count(size // weight, "launcher") if weight else f"a group of {size:,}"
        action = f"resuming the {phase} job" if resumed else f"waiting for {expected}"
        say(f"listening on {', '.join(map(str, addresses))} ({self._advertised.why}); {action}")
        name, value = ("ADDRESS_FILE", path) if path else ("ADDRESS", str(addresses[0]))
        console.quote(f"export TRACKER_{name}={shlex.quote(value)}")

    async def _linger(self, runtime: JobRuntime, ending: pb.Down) -> None:
        if self._journal:  # The record is complete, and the standbys may now read how the job ended.
            runtime.engine.stop_journalling()
            await self._on_disk(self._journal.close)
        if self._config.linger:
            self._on_lingering(ending)
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), finite(self._config.linger))

    async def _mark_ended(self, content: AddressFile, state: str) -> None:
        try:
            if path := self._address_file:
                await self._on_disk(files.mark_ended, path, content, state, self._options.address_file_mode)
        except ValueError as error:
            say(str(error))

    async def _on_disk(self, work: Callable[..., _T], *arguments: Any) -> _T:
        """A hung disk or etcd must not make the tracker deaf to signals."""
        done = in_thread(work, *arguments)
        if not (await first_of(done, self._hurrying.wait()) or await first_of(done, asyncio.sleep(_HURRIED_SECONDS))):
            raise _Abandoned
        return done.result()
