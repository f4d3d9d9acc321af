"""Sees one generation through on this machine. It tells the pure `Ending` what happens, and does what that says."""

import asyncio
import signal
import time
from typing import TYPE_CHECKING

from tracker.agent import ending_events as events
from tracker.agent.children.group import ChildGroup
from tracker.agent.ending import Ending, Phase
from tracker.agent.setup.spec import WorkerSpec
from tracker.agent.system.loop import Loop
from tracker.dates import dated
from tracker.tasks import in_thread
from tracker.telling.console import show
from tracker_proto.errors import PeerFailed
from tracker_proto.v1 import tracker_pb2 as pb
from worker._client.link import Link
from worker._common import console
from worker._common.reports import error_of

if TYPE_CHECKING:  # A launcher that only joins loads no server.
    from tracker.agent.hosting import HostedTracker

_COUNT_SECONDS = 0.02  # Nothing tells us when a process that is not our own child ends.


class Supervisor:
    def __init__(
        self, loop: Loop, link: Link, children: ChildGroup, hosted: "HostedTracker | None", spec: WorkerSpec
    ) -> None:
        owns_tracker = hosted is not None and hosted.is_alone
        on_lost_tracker = "continue" if owns_tracker else spec.flags.on_lost_tracker
        self.ending = Ending(events.Terms.of(link.session, owns_tracker, on_lost_tracker))
        self._loop = loop
        self._link = link
        self._children = children
        self._hosted = hosted
        self._spec = spec
        self._signals_told = 0
        self._suspended_seconds = loop.clock.suspended_seconds

    async def start_children(self) -> None:
        for seat in range(self._link.session.join.seats):
            self._catch_up()
            while self.ending.phase is Phase.FROZEN:
                await self._loop.next_change()
                self._catch_up()
            if self.ending.phase is not Phase.RUNNING:
                return
            if failure := self._children.start(seat):
                self.exited(seat, failure)
                return
            await self._loop.next_change(0)

    async def run(self) -> None:
        """Returns once no child is left, and the outcome is known or out of reach."""
        while True:
            self._catch_up()
            self._handle(events.Counted(*self._children.count()))
            if self.ending.phase is Phase.OVER:
                return
            is_ending = self.ending.phase in (Phase.FINISHING, Phase.SAVING, Phase.KILLING)
            await (self._loop.next_change(_COUNT_SECONDS) if is_ending else self._loop.next_change())

    def exited(self, seat: int, report: pb.Exit, age: float = 0) -> None:
        self._pass_on_signals()  # A scheduler's signal may have reached the child too, which is then not at fault.
        self._handle(events.Exited(seat, report, age))

    @property
    def _hosts_tracker(self) -> bool:
        return self._hosted is not None and self._hosted.leads

    def _catch_up(self) -> None:
        for seat, report, age in self._children.take_exits():
            self.exited(seat, report, age)
        while self._loop.checkpoint_signals:
            self._children.signal_ranks(self._loop.checkpoint_signals.pop(0))
        self._pass_on_signals()
        self._handle(self._link.read(lambda session, now: events.Heard.of(session, self._hosts_tracker, now)))

    def _pass_on_signals(self) -> None:
        for number in self._loop.signals[self._signals_told :]:
            self._signals_told += 1
            self._handle(events.GotSignal(number))

    def _hear_scheduler(self, is_ending_job: "asyncio.Future[bool]") -> None:
        if is_ending_job.result():
            self._handle(events.SchedulerKills())

    def _handle(self, event: events.Event) -> None:
        clock = self._loop.clock
        now = clock.now()
        if seconds := clock.suspended_seconds - self._suspended_seconds:
            self._suspended_seconds = clock.suspended_seconds
            self.ending.handle(events.Suspended(seconds), now)
        for action in self.ending.handle(event, now):
            self._perform(action)

    def _perform(self, action: events.Action) -> None:
        # Otherwise the tracker does, on the same stderr.
        tells_story = not (self._spec.is_remote or self._hosts_tracker)
        match action:
            case events.Terminate(number):
                self._children.terminate(number)
            case events.Kill():
                self._children.kill()
            case events.KillSeats(seats):
                self._children.kill_seats(seats)
            case events.Freeze():
                self._children.signal_all(signal.SIGSTOP)
            case events.Thaw():
                self._children.signal_all(signal.SIGCONT)
            case events.LetGo():
                self._children.let_go()
            case events.AskGrace():
                self._link.ask_grace()
            case events.AskScheduler() if self._spec.takes_slurms_grace:
                from tracker import scontrol

                in_thread(scontrol.is_ending_job).add_done_callback(self._hear_scheduler)
            case events.Depart(report):
                self._link.depart(report)
            case events.StopTracker(how) if self._hosted:
                self._hosted.begin_stop(how)
            case events.Report(seat, report, age):
                report.seat = seat
                self._link.report(report, time.monotonic() - age)
            case events.Say(text):
                console.say(text)
            case events.Tell(notice) if tells_story:
                show(notice)
            case events.TellOutcome(outcome) if tells_story and (error := error_of(outcome)):
                console.quote(dated(str(error) if isinstance(error, PeerFailed) else f"tracker: {error}"))
