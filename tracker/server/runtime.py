"""One job in one tracker's charge, from its first event to its last log line. That time is called a term."""

import asyncio
import dataclasses
import functools
import itertools
import math
import secrets
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING

from tracker.config import Config
from tracker.core import queries
from tracker.core.model.events import Advised, Event, HeldBack, Logged, StacksWanted, Stop, Tick
from tracker.core.model.notices import Advanced, Drained, Ended, Formed, Measured, Notice, StacksTaken
from tracker.core.recovery import IDENTITY_KEY
from tracker.logs import sinks
from tracker.logs.batch import Sender
from tracker.logs.pipeline import Flow
from tracker.logs.relay import Relay
from tracker.records import folder
from tracker.records.headline import headline_of
from tracker.records.hosts import recent_stories, repeat_offenders
from tracker.records.story import Story
from tracker.server import listen
from tracker.server.debug_desk import Desk
from tracker.server.engine import TICK_SECONDS, Engine
from tracker.server.intake import Intake, logged_steps
from tracker.server.job_logs import JobLogs
from tracker.state.journal import Journal, JournalLost
from tracker.tasks import Tasks, first_of, in_thread
from tracker.telling.describe import Sink, describe
from tracker.telling.record import Recorder
from tracker_proto import __version__, limits
from tracker_proto.errors import ProtocolError
from tracker_proto.kinds import WarningKind
from tracker_proto.v1 import journal_pb2
from tracker_proto.v1 import tracker_pb2 as pb
from worker._common.console import say
from worker._common.text import encodable
from worker._common.timeouts import on_wire

if TYPE_CHECKING:
    from tracker.server.requeue.requeuer import Requeuer
    from tracker.telling.notify.subscription import Subscription

_STALLED_SINK_SECONDS = 2.0
_POLL_SECONDS = 0.02


class JobRuntime:
    def __init__(
        self,
        config: Config,
        identity: journal_pb2.Identity,
        host: str,
        journal: Journal | None,
        records: Mapping[str, bytes],
        logs: JobLogs,
        told: Sequence[Sink],
        observers: Sequence[Callable[[Notice], None]],
        subscription: "Subscription | None",
        requeuer: "Requeuer | None",
    ) -> None:
        """`told` get each notice with its words, as the record does. `observers` get every notice, to act on it."""
        self.config = config
        self.identity = identity
        self.host = host
        self.term = secrets.token_hex(8)
        self.serving = True
        self.over = False
        """Set once the last log line is written, or the term ends: those who follow the job may now leave."""
        self.drained = asyncio.Event()
        self.welcome = pb.Welcome(
            instance=identity.instance,
            job=identity.job,
            version=__version__,
            durable=bool(journal),
            resume_timeout=on_wire(config.rules.resume_timeout),
            heartbeat_timeout=on_wire(config.rules.heartbeat_timeout),
            report_after=config.rules.report_after,
            slow_window=on_wire(config.rules.slow_window),
            progress=config.options.progress or "",
        )
        self._journal = journal
        self._observers = observers
        self._askers = itertools.count()
        self._stacks: dict[int, asyncio.Future[Sequence[pb.StackGroup]]] = {}
        self._epoch = time.time() - time.monotonic()
        self._closed = asyncio.Event()
        self._commit_wanted = asyncio.Event()
        self._crash: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._duties = Tasks(self._crashed)
        rules = dataclasses.replace(config.rules, reached=requeuer.reached) if requeuer else config.rules
        self.engine = Engine(rules, records if journal else None, int(self.term, 16), self)
        self.job = self.engine.job
        self.relay = Relay(Flow(config.pipeline, say), logs.outlets, journal, records)
        self.intake = Intake(self.relay.flow)
        self.desk = Desk(identity.instance, self.notify)
        self.recorder = Recorder(config, self.relay.flow.hide, subscription)
        self.recorder.facts |= logs.facts
        self._sinks = [requeuer.stand_before(self.recorder) if requeuer else self.recorder, *told]
        self._recent_jobs: list[Story] | None = None
        self._relay_ended = asyncio.wrap_future(self.relay.finished)
        self._relay_ended.add_done_callback(self._stop_if_relay_failed)
        self._duties.spawn(self._tick_forever())
        self._duties.spawn(self._commit_forever())

    # ---- For the engine ----

    def now(self) -> float:
        return self._epoch + time.monotonic()

    def leads(self) -> bool:
        try:
            if self._journal:
                self._journal.check()
        except JournalLost:
            return False
        return True

    def request_commit(self) -> None:
        self._commit_wanted.set()

    def notify(self, notice: Notice) -> None:
        if isinstance(notice, Drained):
            self.drained.set()
        elif isinstance(notice, StacksTaken):
            if answer := self._stacks.get(notice.asker):
                answer.set_result(notice.groups)
        elif isinstance(notice, Advanced):
            self.recorder.advanced(notice.steps)
        elif isinstance(notice, Measured):
            self.recorder.measured(notice.vitals)
        elif isinstance(notice, Ended):  # First, since nothing may follow the end in the record.
            self.desk.remove_all(self.now())
        elif isinstance(notice, Formed):
            if notice.generation:
                self.relay.keep_cursors_of(queries.log_senders(self.job))
            if self.config.options._command:  # An embedded tracker keeps no records, and reads none.
                self._duties.spawn(self._warn_of_repeat_offenders({host for host, _ in notice.hosts}))
        headline = headline_of(self.summary()).text if isinstance(notice, Ended) else ""
        if words := describe(notice, self.config.slow_seconds, headline):
            for sink in self._sinks:
                sink.tell(notice, words)
        for observer in self._observers:
            observer(notice)

    # ---- For the servers ----

    def handle(self, event: Event) -> None:
        """A call may outlive the term. What it brings then is dropped."""
        if self.serving:
            self.engine.handle(event)

    @functools.cached_property
    def why_exposed(self) -> str:
        """Empty unless a stranger on the network could read a token, or needs none. Then no rank may be debugged."""
        flag = "--plaintext" if self.config.plaintext else "--no-auth" if self.config.options.no_auth else ""
        if not flag or listen.is_on_loopback(self.config.options):
            return ""
        return f"the tracker listens on a network with {flag}. Leave that out, or give it --host 127.0.0.1"

    def summary(self) -> pb.JobStatus:
        summary = queries.summary(self.job)
        summary.job = self.identity.job
        summary.held[:], summary.debugged[:] = self.desk.held, self.desk.debugged
        if (slowdown := queries.slowdown(self.job)) and (words := describe(slowdown, self.config.slow_seconds)):
            summary.slowdown = words.text
        summary.straggling[:] = [words.text for one in queries.straggling(self.job) if (words := describe(one, 0))]
        return summary

    async def stacks(
        self, ranks: Sequence[int], timeout: float, profile_seconds: float = 0, with_locals: bool = False
    ) -> Sequence[pb.StackGroup]:
        """Raises ProtocolError if there are no such ranks, or if the term ends first."""
        asker = next(self._askers)
        self._stacks[asker] = asyncio.get_running_loop().create_future()
        try:
            self.handle(StacksWanted(asker, ranks, timeout, profile_seconds, with_locals))
            if not await first_of(self._stacks[asker], self._closed.wait()):
                raise ProtocolError("the tracker has left the job before the ranks answered")
            return self._stacks[asker].result()
        finally:
            del self._stacks[asker]

    async def relay_lines(self, member_id: str, sender: Sender, batch: pb.LogBatch) -> None:
        """Returns once they are written. Raises ProtocolError or JournalLost."""
        if self.relay.has_many_cursors:
            self.relay.keep_cursors_of(queries.log_senders(self.job))
        last_lines = await asyncio.wrap_future(self.relay.submit(sender, batch))
        self.handle(Logged(member_id, last_lines, sender.id))
        if last_lines and (steps := logged_steps(member_id, sender, batch)):
            self.handle(steps)

    def record_provenance(self, join: pb.Join, provenance: pb.Provenance) -> None:
        """No rule depends on it, so it does not go through the core."""
        if self.serving and join.role == pb.Join.LAUNCHER and queries.member(self.job, join.incarnation):
            self.recorder.launched(join, provenance)

    def holds_senders(self) -> bool:
        """Whether programs must wait for the console. Such a wait is no stall."""
        is_behind = self.relay.screen.backlog >= limits.LOG_UNSHOWN_CHARS
        if is_behind:
            self.handle(HeldBack())
        return is_behind

    def remember_xgboost_port(self, port: int) -> None:
        self.identity.xgboost_port = port
        self.engine.save(IDENTITY_KEY, self.identity.SerializeToString)

    # ---- For the service ----

    async def wait_until_drained(self, hurry: asyncio.Event) -> None:
        """Raises JournalLost, or whatever else has ended one of its duties."""
        await first_of(self.drained.wait(), hurry.wait(), self._crash)

    async def finish_logs(self, impatient: asyncio.Event, hurry: asyncio.Event) -> None:
        """Lines are worth any wait, as any program's are. Once `impatient`, only a file that makes progress is."""
        relay, complain = self.relay, sinks.once(say)
        relay.close()
        began, impatient_since = time.monotonic(), math.inf
        while (not self._relay_ended.done() or relay.screen.backlog) and not hurry.is_set():
            pause = asyncio.sleep(_POLL_SECONDS)
            await (pause if self._relay_ended.done() else first_of(self._relay_ended, pause))
            now, is_written = time.monotonic(), self._relay_ended.done()
            impatient_since = min(impatient_since, now) if impatient.is_set() else math.inf
            if now - (began if is_written else relay.busy_since) < _STALLED_SINK_SECONDS:
                continue
            if now - impatient_since >= _STALLED_SINK_SECONDS:
                break
            if not impatient.is_set():
                complain(f"waiting for {'the console' if is_written else 'the log file'} to take the last lines")
        if self._relay_ended.done():
            self._relay_ended.result()
        if relay.screen.backlog and not self.config.options.on_log:
            kept = f"; `tracker logs {self.identity.instance}` has them" if self.config.kept_bytes else ""
            say(f"the last lines are not printed, because the console's reader is behind{kept}")
        self.over = True

    def close(self) -> None:
        self.serving, self.over = False, True
        self._closed.set()
        for recipient in list(self.engine.recipients.values()):
            recipient.hang_up()
        self.relay.abandon()
        self._duties.cancel()

    async def _tick_forever(self) -> None:
        while True:
            self.engine.handle(Tick())
            await asyncio.sleep(TICK_SECONDS)

    async def _commit_forever(self) -> None:
        while self._journal:
            await self._commit_wanted.wait()
            self._commit_wanted.clear()
            if writes := self.engine.begin_commit():
                await in_thread(self._journal.commit, writes)
            self._journal.check()
            self.engine.end_commit()

    async def _warn_of_repeat_offenders(self, hosts: Collection[str]) -> None:
        """Of those that were blamed in several of this user's recent jobs. None is excluded."""
        for host, text in await in_thread(self._repeat_offenders, hosts):  # A home folder may hang.
            self.handle(Advised(pb.Warning(kind=WarningKind.HOST, text=encodable(text)), host))

    def _repeat_offenders(self, hosts: Collection[str]) -> list[tuple[str, str]]:
        try:
            if self._recent_jobs is None:
                self._recent_jobs = recent_stories(folder.of_user(), apart_from=self.identity.instance)
            return list(repeat_offenders(self._recent_jobs, hosts))
        except Exception:  # No earlier job's record, however damaged, may harm this one. `tracker hosts` shows why.
            self._recent_jobs = []
            return []

    def _crashed(self, error: BaseException) -> None:
        if not (self._crash.done() or self.drained.is_set()):
            self._crash.set_exception(error)

    def _stop_if_relay_failed(self, ended: "asyncio.Future[None]") -> None:
        if error := ended.exception():
            self.handle(Stop(f"because its logs cannot be relayed: {error}"))
