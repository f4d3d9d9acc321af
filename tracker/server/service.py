"""A tracker from start to exit: open, listen, lead or stand by, linger, close."""

import asyncio
import contextlib
import os
import shlex
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from tracker.core.events import Drained, Formed, Notice, Stop
from tracker.extras import extra
from tracker.logs import sinks
from tracker.logs.pipeline import Flow
from tracker.logs.relay import Relay
from tracker.options import Config
from tracker.server import files, grpc_door, listen
from tracker.server.gate import Gate
from tracker.server.members_api import MembersApi
from tracker.server.narrator import Narrator
from tracker.server.operators_api import OperatorsApi
from tracker.server.stacks import Stacks
from tracker.server.term import IDENTITY_KEY, Term, identity_of
from tracker.server.waiting import first_of, in_thread
from tracker.server.xgboost.door import XgboostDoor
from tracker.state.journal import JournalLost, open_journal
from tracker_proto.address_file import AddressFile
from tracker_proto.reports import describe_failure
from tracker_proto.v1 import tracker_pb2 as pb
from worker._settings import finite, settings

_CAMPAIGN_SECONDS = 0.25
_STALLED_SINK_SECONDS = 2.0
_HURRIED_SECONDS = 0.3


@dataclass(frozen=True)
class Listening:
    """What workers need. `content` is the address file's, with whichever token admits them."""

    content: AddressFile
    port: int
    xgboost_port: int


class Service:
    """Lives on one event loop."""

    def __init__(self, config: Config, *, makes_user_token: bool) -> None:
        self.on_listening: Callable[[Listening], None] = lambda listening: None
        self.on_lingering: Callable[[pb.Down], None] = lambda ending: None
        self._config = config
        self._options = options = config.options
        self._makes_user_token = makes_user_token
        self._journal = open_journal(os.fspath(options.state or ""))
        self._address_file = options.address_file and os.path.abspath(os.path.expanduser(options.address_file))
        self._observers: list[Callable[[Notice], None]] = []
        self._log_file: sinks.LogFile | None = None
        self._term: Term | None = None
        self._stop_reason = ""
        self._stopping = asyncio.Event()
        self._hurrying = asyncio.Event()

    def stop(self, how: str) -> None:
        """Ends the job, and any lingering."""
        self._stop_reason = self._stop_reason or how
        self._stopping.set()
        if self._term and self._term.serving:
            self._term.engine.handle(Stop(how))

    def interrupt(self, how: str) -> None:
        """For a signal: exits within a second. A job with a journal is left for the next tracker to resume."""
        if not self._journal:
            self.stop(how)
        self._stopping.set()
        asyncio.get_running_loop().call_later(0 if self._journal else _HURRIED_SECONDS, self._hurrying.set)

    async def run(self) -> pb.Down | None:
        """The job's ending, or None if this tracker left before it. Raises ValueError for what cannot be opened."""
        async with contextlib.AsyncExitStack() as opened:
            self._narrator = Narrator(self._config.slow_seconds)
            opened.push_async_callback(in_thread, self._narrator.close)
            records = await self._open_files(opened)
            await self._open_doors(opened, records)
            while (records := await self._campaign() if records is None else records) is not None:
                try:
                    return await self._lead(records)
                except JournalLost as error:
                    if not (self._journal and self._journal.shared):
                        raise
                    self._narrator.say(f"stepping down: {error}")
                    records = None
            return None

    async def _open_files(self, opened: contextlib.AsyncExitStack) -> Mapping[str, bytes] | None:
        options, say = self._options, self._narrator.say
        if warning := listen.raise_descriptor_limit(self._config.rules.world_size + self._config.rules.spares):
            say(warning)
        if options.log_file:
            self._log_file = sinks.LogFile(os.path.expanduser(options.log_file), bool(self._journal), say)
            opened.callback(self._log_file.close)
        if not self._journal:
            return {}
        opened.push_async_callback(in_thread, self._journal.close)
        with contextlib.suppress(JournalLost):  # The campaign will say so, and try again.
            return await in_thread(self._journal.lead)
        return None

    async def _open_doors(self, opened: contextlib.AsyncExitStack, records: Mapping[str, bytes] | None) -> None:
        config, options = self._config, self._options
        needs_own = not (config.token or options.no_auth)
        self._gate = Gate(config, files.user_token(create=self._makes_user_token) if needs_own else "")
        self._xgboost = XgboostDoor(config, self._gate, self._narrator.say)
        stacks = Stacks()
        server = grpc_door.build(
            config, self._gate, MembersApi(stacks, self._xgboost.admit), OperatorsApi(stacks, self.stop)
        )
        # Workers look for a restarted tracker where they last saw it. A standby has an address of its own.
        saved = identity_of(records if records and self._journal and not self._journal.shared else {}, config)
        same_port = saved.port and (saved.port in config.ports or 0 in config.ports)
        self._port = listen.bind_grpc(server, options, [saved.port] if same_port else config.ports)
        await server.start()
        opened.push_async_callback(grpc_door.close, server)
        self._advertised = listen.advertised(config, self._port)
        opened.push_async_callback(self._xgboost.close)
        if options.xgboost_port is not None or saved.xgboost_port:
            await self._xgboost.open(options.xgboost_port or saved.xgboost_port)
        self._observers += [self._narrator.notice, self._xgboost.notice]
        if options.http_port is not None:
            with extra("web", "--http-port"):
                from tracker.server.web.door import WebDoor
            web = WebDoor(config, self._gate)
            self._narrator.say(f"status page at {await web.open(self._advertised.addresses[0].host)}")
            opened.push_async_callback(web.close)
            self._observers.append(web.notice)

    async def _campaign(self) -> Mapping[str, bytes] | None:
        """Stands by until this tracker leads, or is told to stop."""
        assert self._journal is not None
        said, last_contact = "", time.monotonic()
        while not self._stopping.is_set():
            try:
                attempt = in_thread(self._journal.lead)
                if not await first_of(attempt, self._stopping.wait()):
                    break
                if (records := attempt.result()) is not None:
                    return records
                why, last_contact = "another tracker leads", time.monotonic()
            except JournalLost as error:
                if time.monotonic() - last_contact > self._config.rules.timeout:
                    raise
                why = str(error)
            if why[:20] != said:
                said = why[:20]
                self._narrator.say(f"standing by at {self._advertised.addresses[0]}: {why}")
            await asyncio.sleep(_CAMPAIGN_SECONDS)
        return None

    async def _lead(self, records: Mapping[str, bytes]) -> pb.Down | None:
        self._term = term = await self._begin_term(records)
        drained = asyncio.Event()
        term.observers += [*self._observers, lambda notice: _follow(notice, term, drained)]
        duties: list[asyncio.Future[Any]] = [
            asyncio.create_task(term.engine.tick_forever()),
            asyncio.create_task(term.engine.commit_forever()),
        ]
        published = None
        try:
            self._gate.term = term
            self._xgboost.track_group()
            published = await self._publish(term, resumed=IDENTITY_KEY in records)
            if self._stop_reason:
                self.stop(self._stop_reason)
            await first_of(drained.wait(), self._hurrying.wait(), *duties)
            await self._xgboost.settle()
            await self._finish_logs(term)
            if term.job.ending:
                await self._linger(term, term.job.ending)
            elif self._journal:
                self._narrator.say("leaving the job to be resumed: start the tracker again with the same command")
            return term.job.ending
        finally:
            self._gate.term = None
            term.close()
            term.relay.abandon()
            for duty in duties:
                duty.cancel()
            if published and self._address_file and term.job.ending and (drained.is_set() or not self._journal):
                await self._mark_ended(self._address_file, published, term.job.phase)

    async def _begin_term(self, records: Mapping[str, bytes]) -> Term:
        options, say = self._options, self._narrator.say
        identity = identity_of(records, self._config)
        identity.port, identity.xgboost_port = self._port, self._xgboost.port
        if self._journal:
            await in_thread(self._journal.commit, {IDENTITY_KEY: identity.SerializeToString()})
        show = sinks.Callback(options.on_log, say) if options.on_log else sinks.Stdout(options.log_format, say)
        relay = Relay(Flow(self._config.pipeline, say), show, self._log_file, self._journal, records)
        return Term(self._config, identity, self._advertised.addresses[0].host, relay, self._journal, records)

    async def _publish(self, term: Term, resumed: bool) -> AddressFile:
        config, addresses, say = self._config, self._advertised.addresses, self._narrator.say
        own_token = "" if config.token or self._options.no_auth else term.identity.token
        state = term.job.phase if term.job.ending else "listening"
        content = AddressFile(addresses, term.identity.instance, config.job, own_token, state)
        if settings.address_file and not self._address_file and self._makes_user_token:
            say("warning: TRACKER_ADDRESS_FILE is set, but only --address-file writes that file")
        if self._address_file:
            if rival := await in_thread(files.rival, self._address_file, content.instance):
                say(
                    f"warning: replacing the address file of the tracker at {rival.addresses[0]}, which was killed or "
                    "still runs. Jobs that run at once each need their own --address-file"
                )
            await in_thread(files.publish, self._address_file, content, self._options.address_file_mode)
        if term.job.ending and self._journal:
            if term.job.failure:
                self._narrator.quote(describe_failure(term.job.failure))
            say(f"the job in this journal has already {state}; to start afresh, {self._journal.how_to_reset}")
        else:
            action = (
                f"resuming the {term.job.phase} job"
                if resumed
                else f"waiting for a group of {config.rules.world_size:,}"
            )
            say(f"listening on {', '.join(map(str, addresses))} ({self._advertised.why}); {action}")
            name, value = ("ADDRESS_FILE", self._address_file) if self._address_file else ("ADDRESS", str(addresses[0]))
            self._narrator.quote(f"export TRACKER_{name}={shlex.quote(value)}")
        with_token = AddressFile(addresses, content.instance, config.job, config.token or own_token)
        self.on_listening(Listening(with_token, self._port, self._xgboost.port))
        return content

    async def _finish_logs(self, term: Term) -> None:
        """A finished job's lines are worth any wait, as any program's are. Otherwise a blocked sink is given up."""
        term.relay.close()
        finished = asyncio.wrap_future(term.relay.finished)
        complain = sinks.once(self._narrator.say)
        while not await first_of(finished, asyncio.sleep(0.1)) and not self._hurrying.is_set():
            if time.monotonic() - term.relay.busy_since > _STALLED_SINK_SECONDS:
                complain("the last log lines are not written yet: stdout or the log file is blocked")
                if term.job.phase != "finished" or self._stopping.is_set():
                    break
        term.over = True

    async def _linger(self, term: Term, ending: pb.Down) -> None:
        if self._journal:  # The record is complete, and the standbys may now read how the job ended.
            term.engine.journal = None
            await in_thread(self._journal.close)
        if self._config.linger:
            self.on_lingering(ending)
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), finite(self._config.linger))

    async def _mark_ended(self, path: str, content: AddressFile, state: str) -> None:
        try:
            await in_thread(files.mark_ended, path, content, state, self._options.address_file_mode)
        except ValueError as error:
            self._narrator.say(str(error))


def _follow(notice: Notice, term: Term, drained: asyncio.Event) -> None:
    if isinstance(notice, Drained):
        drained.set()
    elif isinstance(notice, Formed):
        term.relay.history.new_generation()
