"""Joins each generation of the job, and runs this machine's share of it."""

import asyncio
import contextlib
import math
import os
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from tracker.agent.checks import health
from tracker.agent.children.environment import Environment, Sockets
from tracker.agent.children.examiner import Examiner
from tracker.agent.children.group import ChildGroup
from tracker.agent.children.warm import WarmPool
from tracker.agent.ending import Ending, Phase
from tracker.agent.machine.numa import Topology
from tracker.agent.provenance import ProvenanceReporter
from tracker.agent.proxy.server import Proxy, ProxyServer, Recipients
from tracker.agent.proxy.session import ProxySession
from tracker.agent.setup.plan import Plan
from tracker.agent.supervisor import Supervisor
from tracker.agent.system.loop import Loop
from tracker.agent.system.process import Process, Program, Runner
from tracker.agent.watch.lost_tracker import LostTrackerAlarm
from tracker.agent.watch.probe_socket import ProbeSocket
from tracker.agent.watch.progress import ProgressReader
from tracker.agent.watch.watcher import SeatWatcher
from tracker.core.model.notices import Unhealthy
from tracker.logs.patterns import StepPattern
from tracker.signals import Signalled
from tracker.tasks import Tasks, in_thread
from tracker.telling.console import show
from tracker_proto import reasons
from tracker_proto.errors import TrackerError
from tracker_proto.v1 import tracker_pb2 as pb
from worker._client.dial import Dialer
from worker._client.joining import introduce, joining, open_session
from worker._client.link import Link
from worker._client.session import Session
from worker._client.target import Target
from worker._common import console
from worker._common.console import say
from worker._common.ranks import name_ranks
from worker._common.reports import rejected
from worker._common.schedulers import slurm
from worker._common.settings import is_set, settings
from worker._common.timeouts import limit

if TYPE_CHECKING:
    from tracker.agent.checks.preflight import LocalPreflight
    from tracker.agent.courier import LaunchCourier
    from tracker.agent.hosting import HostedTracker

_DECLINE_SECONDS = 60.0
_SOONEST_DROP = 0.6  # Of the heartbeat timeout. The rest may have passed in the pause before a ping.
_STALLED_SECONDS, _POLL_SECONDS = 2.0, 0.01


class Agent:
    def __init__(
        self,
        loop: Loop,
        runner: Runner,
        plan: Plan,
        folder: str,
        target: Target,
        hosted: "HostedTracker | None",
        topology: Topology | None,
        courier: "LaunchCourier | None",
    ) -> None:
        """`folder` is private to this launcher. It is empty if none could be made."""
        if plan.tracker.progress:
            StepPattern(plan.tracker.progress)  # A launcher that only joins refuses a bad one too.
        self._loop = loop
        self._runner = runner
        self._spec = plan.spec
        self._plan = plan
        self._folder = folder
        self._target = target
        self._hosted = hosted
        self._topology = topology
        self._courier = courier
        self._probes: ProbeSocket | None = None
        self._debug_socket: ProbeSocket | None = None
        self._proxy_server: ProxyServer | None = None
        self._open_sockets()
        self._alarm = LostTrackerAlarm(loop, plan.tracker, plan.spec)
        self._pool: WarmPool | None = None
        self._step_shapes: set[str] = set()
        self._link: Link | None = None
        self._preflight: LocalPreflight | None = None
        self._checks = Tasks(console.report_crash)  # The job goes on without a check.
        self._provenance = ProvenanceReporter(plan.line, runner, self._checks)
        self._introduced = range(0)
        self._leaving: list[Link] = []  # Oldest first. Those of earlier generations may still be sending lines.

    def redial(self) -> None:
        """From any thread."""
        if self._link:
            self._link.redial()

    async def run(self) -> int:
        """Returns the exit status."""
        try:
            async with self._checks, contextlib.AsyncExitStack() as stack:
                if self._hosted:  # Now, so that even a job of a few milliseconds has its commit.
                    self._provenance.ask_git()
                if self._spec.is_warm and self._probes:
                    tasks = await stack.enter_async_context(Tasks(console.report_crash))  # The job goes on, cold.
                    self._pool = WarmPool(self._loop, self._runner, tasks, self._spec)
                    stack.callback(self._pool.close)
                while (status := await self._run_generation()) is None:
                    await self._leave(self._leaving[-1], wait_for_lines=False)
                    self._leaving = [link for link in self._leaving if not link.closed.is_set]
                return status
        finally:
            await self._alarm.finish(self._link)
            for link in self._leaving:
                await self._leave(link, wait_for_lines=True)

    async def _run_generation(self) -> int | None:
        """Returns the exit status, or None if the group forms again."""
        loop, join = self._loop, self._next_join()
        if self._spec.flags.health_check:
            with health.preparing(self._target, join):
                report = await self._check_health()
            if report:
                return await self._decline(join, report)
        looks: asyncio.Queue[pb.Look] = asyncio.Queue()  # One may come before the loop has seen the assignment.
        recipients, post = Recipients(), loop.events.call_soon_threadsafe
        self._link = link = Link(
            self._session(join),
            dialer := self._dialer(),
            on_change=loop.wake,
            on_look=lambda look: post(looks.put_nowait, look),
            on_check=lambda data: post(lambda: self._hear_check(link, data, free_port)),
            on_tell=recipients.tell,
            say=self._say_unless_hosting,
        )
        link.privacy.add_tokens(self._courier.secrets if self._courier else ())
        try:
            with joining(link) as free_port:
                await loop.until(lambda: link.settled.is_set or loop.signals)
                if not link.settled.is_set:
                    raise Signalled(loop.signals[0])
                seat = link.seat()
        except TrackerError as error:
            return self._unseated(link.session.outcome, error)
        if (rank := self._spec.flags.tty) is not None and rank >= seat.world_size:
            say(f"warning: --tty {rank} names no rank of a world of {seat.world_size}")
        self._leaving.append(link)
        self._introduce(link)
        self._provenance.tell(link if self._hosts_tracker or not seat.role_rank else None)
        if self._preflight:
            await self._preflight.await_survey()
        ending = await self._supervise(link, dialer, looks, recipients)
        if self._preflight:
            await self._preflight.finish_generation()
        if self._courier:  # Before it leaves, since the tracker waits for its launchers, and --ssh for the tracker.
            await self._unless_signalled(in_thread(self._courier.collect, self._introduced, link.session.outcome))
        return None if ending.rejoins else ending.exit_status

    async def _supervise(
        self, link: Link, dialer: Dialer, looks: "asyncio.Queue[pb.Look]", recipients: Recipients
    ) -> Ending:
        loop = self._loop
        self._runner.kill_all_if_stopped_for(self._time_until_replaced(link.session))
        async with Tasks(console.report_crash) as tasks:  # They only watch, so the job goes on without one.
            examiner, proxy = Examiner(link, loop.clock.now, self._spec), None
            if self._proxy_server:
                proxy = self._proxy_server.proxy = Proxy(loop, tasks, link, recipients, examiner.explain_exception)
            watcher = SeatWatcher(
                loop,
                self._runner,
                tasks,
                self._probes,
                link,
                proxy,
                self._progress(link),
                on_inquiry=examiner.tell_now,
                explain=examiner.explain_exception,
                gpus=examiner.gpus,
            )
            tasks.spawn(watcher.answer(looks))
            tasks.spawn(self._alarm.keep_watch(link))
            environment = self._environment(link, dialer)
            children = ChildGroup(loop, link.outbox, watcher, proxy, environment, examiner, self._start_process)
            supervisor = Supervisor(loop, link, children, self._hosted, self._spec)
            if self._debug_socket:
                from tracker.agent.debugging import DebuggersDialer, DebugRelay

                assert isinstance(dialer, DebuggersDialer)
                debugging = DebugRelay(loop, self._debug_socket, link, dialer, watcher, self._spec.debug_wait or 0)
                tasks.spawn(debugging.serve(lambda: supervisor.ending.phase in (Phase.RUNNING, Phase.FROZEN)))
            with contextlib.closing(watcher), contextlib.closing(children):
                if link.session.was_spare and (report := await self._check_health()):  # It may have waited for days.
                    supervisor.exited(0, report)
                else:
                    await supervisor.start_children()
                tasks.spawn(examiner.keep_watch())
                if proxy:
                    tasks.spawn(proxy.keep_watch(children.running.__contains__))
                if self._pool:
                    tasks.spawn(self._pool.keep_up_with(children.running, environment.program))
                await supervisor.run()
        return supervisor.ending

    def _time_until_replaced(self, session: Session) -> float:
        """A launcher that is itself stopped cannot keep its promise to stop its children, so its watchdog must."""
        is_replaceable = session.assignment and session.assignment.may_form_again
        if not (session.join.kills_after and (is_replaceable or self._spec.flags.on_lost_tracker == "kill")):
            return math.inf
        return _SOONEST_DROP * session.join.kills_after + limit(session.welcome.resume_timeout) - 1

    # ---- Joining ----

    def _next_join(self) -> pb.Join:
        spec, hosted = self._spec, self._hosted
        join = pb.Join(
            role=pb.Join.LAUNCHER, seats=spec.seats, grace=spec.flags.grace, free_port=spec.flags.master_port or 0
        )
        join.MergeFrom(self._plan.join)
        join.tracker_process = hosted.process if hosted else ""
        join.can_notify = self._alarm.is_armed and not self._hosts_tracker
        join.previous = self._link.session.join.incarnation if self._link else ""
        if spec.flags.on_lost_tracker != "continue" and not (hosted and hosted.is_alone):
            join.kills_after = math.inf  # The dialer will say how soon.
        join.role_name, join.is_sidecar = spec.role, spec.flags.sidecar
        # A hosted tracker's --advertise may carry a port, and is what peers dial for this machine in any case.
        advertise = self._plan.tracker.advertise
        return introduce(join, advertise="" if hosted and advertise else advertise)

    def _dialer(self) -> Dialer:
        if not self._debug_socket:
            return Dialer(self._target)
        from tracker.agent.debugging import DebuggersDialer

        return DebuggersDialer(self._target)

    def _session(self, join: pb.Join) -> Session:
        timeout = settings.timeout if self._plan.tracker.timeout is None else self._plan.tracker.timeout
        connect_timeout = None
        if not is_set("connect_timeout") and (self._plan.is_patient or self._link):
            # After a generation, the link may have been cut just now. That gets as long to heal as any other cut.
            connect_timeout = settings.reconnect_timeout if self._link else timeout
        return open_session(join, self._target, timeout=timeout, connect_timeout=connect_timeout, kind=ProxySession)

    async def _check_health(self) -> pb.Exit | None:
        if not (command := self._spec.flags.health_check):
            return None
        return await health.check(self._loop, self._runner, command, limit(self._spec.flags.health_check_timeout))

    def _hear_check(self, link: Link, data: bytes, free_port: Callable[[], None]) -> None:
        from tracker.agent.checks.preflight import LocalPreflight  # A job on one machine never loads it.

        self._preflight = self._preflight or LocalPreflight(self._checks, self._spec)
        self._preflight.hear(link, data, free_port)

    def _introduce(self, link: Link) -> None:
        """One that only joins would otherwise print nothing. Under ssh and srun, the job's output is beside ours."""
        seat, earlier = link.seat(), self._introduced
        self._introduced = ranks = range(seat.rank, seat.rank + self._spec.seats)
        if ranks != earlier and link.connection and not (self._hosts_tracker or self._spec.is_remote or slurm.step()):
            where = f"the output goes to the tracker at {link.connection.address}"
            say(f"this launcher runs {name_ranks(ranks)} of {seat.world_size:,}; {where}")

    async def _decline(self, join: pb.Join, report: pb.Exit) -> int:
        if not (self._hosts_tracker or self._spec.is_remote):
            show(Unhealthy(join.machine, report))
        seconds = min(self._session(join).timeouts.connect, _DECLINE_SECONDS)
        await self._unless_signalled(in_thread(health.decline, self._target, join, report, seconds))
        if self._hosted and self._plan.is_private:
            self._hosted.begin_stop("because its only machine has failed its health check")
        say(str(rejected(reasons.UNHEALTHY, f"{report.cause}, so this machine does not join")))
        return 1

    def _unseated(self, outcome: pb.Down | None, error: TrackerError) -> int:
        if outcome and outcome.refusal.unneeded:
            say("the job has finished, and did not need this spare")
            return 0
        if not (self._hosted and self._hosted.leads and outcome):
            raise error
        if outcome.HasField("refusal"):
            say(f"{error}. This launcher stays, because the job goes on with the tracker that it hosts.")
        else:
            self._hosted.begin_stop("because its launcher has given up")
        return 1

    @property
    def _hosts_tracker(self) -> bool:
        return self._hosted is not None and self._hosted.leads

    def _say_unless_hosting(self, text: str) -> None:
        is_heard_there = self._spec.is_remote and self._link and self._link.session.welcome.instance
        if not (self._hosts_tracker or is_heard_there):
            say(text)

    # ---- The children ----

    def _open_sockets(self) -> None:
        loop, spec, path = self._loop, self._spec, partial(os.path.join, self._folder)
        try:
            if self._folder:
                self._proxy_server = ProxyServer(loop, path("members"), spec.seats)
                if not spec.flags.no_probe:
                    self._probes = ProbeSocket(loop, path("agent"), spec.seats, self._hear_loaded)
        except OSError as error:
            say(f"warning: no probes, because no local socket can be made ({error}); set TMPDIR to a writable folder")
        if spec.debug_wait is not None:
            if not self._probes:
                raise ValueError("--debug needs a local socket; set TMPDIR to a writable folder")
            self._debug_socket = ProbeSocket(loop, path("debug"), spec.seats, self._hear_loaded)

    def _hear_loaded(self, loaded: Any) -> None:
        self._provenance.hear_loaded(loaded)
        if self._preflight:
            self._preflight.hear_loaded(loaded)

    def _progress(self, link: Link) -> ProgressReader:
        seat, join = link.seat(), link.session.join
        ranks = range(seat.rank, seat.rank + join.seats)
        pattern = self._plan.tracker.progress or link.session.welcome.progress
        return ProgressReader(ranks, seat.world_size, join.machine, pattern, self._step_shapes, self._loop.clock.now())

    def _environment(self, link: Link, dialer: Dialer) -> Environment:
        sockets = Sockets(
            probes=self._probes.path if self._probes else "",
            proxy=self._proxy_server.path if self._proxy_server else "",
            debugger=self._debug_socket.path if self._debug_socket else "",
        )
        preload = self._pool.packages if self._pool else ()
        preflight = self._preflight.prepare_start(link) if self._preflight else {}
        return Environment(
            self._spec, link, dialer, self._folder, sockets, preload, self._topology, self._hosts_tracker, preflight
        )

    def _start_process(self, seat: int, program: Program) -> Process:
        return (self._pool and self._pool.take(seat, program)) or self._runner.start(program)

    # ---- Leaving ----

    async def _leave(self, link: Link, wait_for_lines: bool) -> None:
        if not self._loop.signals:
            await self._unless_signalled(in_thread(partial(link.leave, wait_for_lines=wait_for_lines)))
        if signals := len(self._loop.signals):  # What the ranks printed as they saved is worth a wait that gets on.
            loop, sent = self._loop, link.outbox.mark()
            while not (sent.is_set or link.outbox.seconds_stalled > _STALLED_SECONDS or len(loop.signals) > signals):
                await loop.next_change(_POLL_SECONDS)
            await in_thread(partial(link.leave, hurried=True))

    async def _unless_signalled(self, work: "asyncio.Future[None]") -> None:
        work.add_done_callback(lambda work: self._loop.changed())
        await self._loop.until(lambda: work.done() or self._loop.signals)
