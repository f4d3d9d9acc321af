"""Joins each generation of the job, and runs this machine's share of it."""

import asyncio
from contextlib import closing, suppress
from functools import partial

from tracker.agent.checks import command as health_check
from tracker.agent.children.environment import Environment
from tracker.agent.children.group import ChildGroup
from tracker.agent.children.warm import WarmPool
from tracker.agent.machine import numa
from tracker.agent.proxy.server import Proxy, ProxyServer
from tracker.agent.proxy.session import ProxySession
from tracker.agent.setup.plan import Plan
from tracker.agent.setup.spec import WorkerSpec
from tracker.agent.supervisor import Hosted, Supervisor
from tracker.agent.system.loop import Loop
from tracker.agent.system.process import Process, Program
from tracker.agent.system.watchdog import Watchdog
from tracker.agent.watch.probe_socket import ProbeSocket
from tracker.signals import Signalled
from tracker.tasks import Tasks, in_thread
from tracker_proto import features, reasons
from tracker_proto.errors import TrackerError
from tracker_proto.v1 import tracker_pb2 as pb
from worker._client.dial import Dialer, dial_within
from worker._client.joining import joining, prepare
from worker._client.link import Link
from worker._client.session import Session
from worker._client.target import Target
from worker._client.transport import CallError
from worker._common import console
from worker._common.console import say
from worker._common.reports import describe_check, rejected
from worker._common.settings import is_set, settings
from worker._common.timeouts import limit

_START_SECONDS = 0.05
_DECLINE_SECONDS = 60.0
_KEEPALIVE_SLACK = 1.3  # gRPC puts a ping off by up to one pause if anything has arrived during it.


class Agent:
    def __init__(
        self,
        loop: Loop,
        watchdog: Watchdog,
        work: WorkerSpec,
        plan: Plan,
        folder: str,
        target: Target,
        hosted: Hosted | None,
    ) -> None:
        """`folder` is private to this launcher. It is empty if none could be made."""
        self._loop = loop
        self._watchdog = watchdog
        self._work = work
        self._plan = plan
        self._folder = folder
        self._target = target
        self._hosted = hosted
        self._local, self._members = _open_sockets(loop, folder, work)
        self._parking = WarmPool(loop, watchdog, work) if work.is_warm and self._local else None
        self._topology = numa.of_this_machine() if work.numa_binding else None
        self._link: Link | None = None
        self._children: ChildGroup | None = None
        self._leaving: list[Link] = []  # Oldest first. Those of earlier generations may still be sending lines.

    def redial(self) -> None:
        """From any thread."""
        if self._link:
            self._link.redial()

    async def run(self) -> int:
        """Returns the exit status."""
        try:
            while (status := await self._run_generation()) is None:
                await self._leave(self._leaving[-1], wait_for_lines=False)
                self._leaving = [link for link in self._leaving if not link.closed.is_set]
            return status
        finally:
            if self._parking:
                self._parking.close()
            self._watchdog.flush()
            for link in self._leaving:
                await self._leave(link, wait_for_lines=True)

    async def _run_generation(self) -> int | None:
        """The exit status, or None if the group forms again."""
        loop, work, self._children = self._loop, self._work, None
        speaker: Proxy | None = None
        if report := await self._check_health():
            return await self._decline(report)
        self._link = link = Link(
            self._session(),
            dialer := Dialer(self._target),
            on_change=loop.wake,
            on_look=self._look,
            on_tell=lambda tell: speaker.tell(tell) if speaker else None,
            say=self._say_unless_hosting,
        )
        try:
            with joining(link):
                await loop.until(lambda: link.settled.is_set or loop.signals)
                if not link.settled.is_set:
                    raise Signalled(loop.signals[0])
                seat = link.seat()
        except TrackerError as error:
            return self._unseated(link.session.outcome, error)
        self._leaving.append(link)
        if self._members and features.SPEAKS in link.session.welcome.features:
            assert isinstance(link.session, ProxySession)
            speaker = Proxy(loop, link, link.session)
        if self._members:
            self._members.speaker = speaker
        self._children = children = ChildGroup(
            loop, link, self._local, speaker, starts := self._starts(link, dialer, speaker)
        )
        self._warn(seat)
        if link.session.was_spare and (report := await self._check_health()):  # It may have waited for days.
            children.fail(0, report)
        else:
            await children.start(self._start_process)
        background = Tasks(console.report_crash)
        if speaker:
            background.spawn(speaker.keep_watch(children.running.__contains__))
        if self._parking:
            background.spawn(self._parking.keep_up_with(children.running, starts.of))
        await Supervisor(loop, link, children, work, self._hosted).run()
        background.cancel()
        if link.is_restarting and not loop.signals:
            return None
        return _exit_status(link.session.outcome, range(seat.rank, seat.rank + work.seats), children.statuses)

    def _session(self) -> Session:
        flags, work, hosted = self._plan.flags, self._work, self._hosted
        join = pb.Join(role=pb.Join.LAUNCHER, seats=work.seats, grace=work.grace, free_port=work.master_port or 0)
        join.MergeFrom(self._plan.join)
        join.tracker_process = hosted.process if hosted else ""
        join.previous = self._link.session.join.incarnation if self._link else ""
        join.kills_after = _KEEPALIVE_SLACK * settings.heartbeat_timeout if work.kills_when_lost else 0
        # A hosted tracker's --advertise may carry a port, and is what peers dial for this machine in any case.
        advertise = "" if hosted and "advertise" in flags else flags.get("advertise")
        timeout = flags.get("timeout", settings.timeout)
        connect_timeout = timeout if self._plan.is_patient and not is_set("connect_timeout") else None
        return prepare(
            join, self._target, advertise=advertise, timeout=timeout, connect_timeout=connect_timeout, kind=ProxySession
        )

    def _warn(self, seat: pb.Assignment) -> None:
        if seat.warning:
            say(f"warning: {seat.warning}")
        if (rank := self._work.tty_rank) is not None and rank >= seat.world_size:
            say(f"warning: --tty {rank} names no rank of a world of {seat.world_size}")

    def _starts(self, link: Link, dialer: Dialer, speaker: Proxy | None) -> Environment:
        ours = {
            "agent": self._local.listener.path if self._local else "",
            "local": self._members.listener.path if self._members and speaker else "",
            "preload": ",".join(self._parking.packages if self._parking else ()),
        }
        return Environment(self._work, link, dialer, self._folder, ours, self._topology, self._hosts_tracker)

    def _start_process(self, seat: int, start: Program) -> Process:
        return (self._parking and self._parking.take(seat, start)) or Process(self._watchdog, start)

    async def _check_health(self) -> pb.Exit | None:
        if not (command := self._work.health_check):
            return None
        return await health_check.check(self._loop, self._watchdog, command, limit(self._work.health_check_timeout))

    async def _decline(self, report: pb.Exit) -> int:
        session, hosted = self._session(), self._hosted

        def tell_tracker() -> None:
            seconds = min(session.timeouts.connect, _DECLINE_SECONDS)
            with suppress(TrackerError, CallError), closing(dial_within(seconds, self._target)) as connection:
                connection.call("Decline", pb.Declining(join=session.join, report=report), pb.Empty, seconds)

        if not (self._hosts_tracker or self._work.is_remote):
            console.quote(f"tracker: {session.join.machine} stays out: {describe_check(report)}")
        await self._unless_signalled(in_thread(tell_tracker))
        if hosted and self._plan.is_private:
            hosted.begin_stop("because its only machine has failed its health check")
        say(str(rejected(reasons.UNHEALTHY, f"{report.cause}, so this machine does not join")))
        return 1

    @property
    def _hosts_tracker(self) -> bool:
        return self._hosted is not None and self._hosted.leads

    def _say_unless_hosting(self, text: str) -> None:
        if not self._hosts_tracker and not (
            self._work.is_remote and self._link and self._link.session.welcome.instance
        ):
            say(text)

    def _look(self, look: pb.Look) -> None:
        """On the link's thread. It may come before the loop has seen the assignment."""
        self._loop.events.call_soon_threadsafe(self._look_when_started, look)

    def _look_when_started(self, look: pb.Look) -> None:
        if self._children:
            self._children.sampling.look(look)
        else:
            self._loop.events.call_later(_START_SECONDS, self._look_when_started, look)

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

    async def _leave(self, link: Link, wait_for_lines: bool) -> None:
        if not self._loop.signals:
            await self._unless_signalled(in_thread(partial(link.leave, wait_for_lines=wait_for_lines)))
        if self._loop.signals:
            await in_thread(partial(link.leave, hurried=True))

    async def _unless_signalled(self, work: "asyncio.Future[None]") -> None:
        work.add_done_callback(lambda work: self._loop.wake())
        await self._loop.until(lambda: work.done() or self._loop.signals)


def _open_sockets(loop: Loop, folder: str, work: WorkerSpec) -> tuple[ProbeSocket | None, ProxyServer | None]:
    try:
        if folder:
            return ProbeSocket(loop, folder, work.seats) if work.probes else None, ProxyServer(loop, folder, work.seats)
    except OSError as error:
        say(f"warning: no probes, because no local socket can be made ({error}); set TMPDIR to a writable folder")
    return None, None


def _exit_status(outcome: pb.Down | None, ranks: range, statuses: dict[int, int]) -> int:
    if outcome is None:  # The tracker is lost, so only the children can tell.
        status = next(filter(None, statuses.values()), 0)
    elif outcome.HasField("failure") and not outcome.failure.no_culprit and outcome.failure.rank in ranks:
        status = statuses.get(outcome.failure.rank - ranks.start) or outcome.failure.status or 1
    else:
        status = 0 if outcome.HasField("finished") else 1
    return 128 - status if status < 0 else status
