"""One generation's processes on this machine, from their start until none is left."""

import asyncio
import signal
import time
from collections.abc import Callable
from functools import partial

from tracker.agent.children.child import Child
from tracker.agent.children.environment import Environment
from tracker.agent.proxy.server import Proxy
from tracker.agent.system.loop import Loop
from tracker.agent.system.process import Process, Program
from tracker.agent.watch.probe_socket import ProbeSocket
from tracker.agent.watch.watcher import Watcher
from tracker_proto.v1 import tracker_pb2 as pb
from worker._client import exits
from worker._client.link import Link
from worker._client.outbox import as_last_lines
from worker._common.console import say
from worker._common.text import count

_LAST_OUTPUT_SECONDS = 0.5
_POLL_SECONDS = 0.02  # Nothing tells us when a process that is not our child ends.
_UNCAUGHT, _CANNOT_START = 1, 126


class ChildGroup:
    def __init__(
        self, loop: Loop, link: Link, local: ProbeSocket | None, speaker: Proxy | None, starts: Environment
    ) -> None:
        self.sampling = Watcher(loop, local, link, speaker)
        self._speaker = speaker
        self.running: dict[int, Child] = {}
        """By seat."""
        self.statuses: dict[int, int] = {}
        """By seat, in order of exit, for those that ended before we signalled them."""
        self._loop = loop
        self._link = link
        self._starts = starts
        self._all: list[Child] = []
        self._unreleased: set[Child] = set()  # Those that have exited, and may have left helpers behind.
        self._is_ending = False

    @property
    def unfinished(self) -> list[int]:
        """The seats that have not ended by themselves, started or not."""
        return [seat for seat in range(self._link.session.join.seats) if seat not in self.statuses]

    async def start(self, start_process: Callable[[int, Program], Process]) -> None:
        link = self._link
        for seat in range(link.session.join.seats):
            if link.session.outcome or link.session.wind_down or self._loop.signals:
                return
            start = self._starts.fresh(seat)
            try:
                process = start_process(seat, start)
            except OSError as error:
                self.fail(
                    seat, exits.failure(f"cannot start {start.command[0]}: {error.strerror}", status=_CANNOT_START)
                )
                return
            self.running[seat] = child = Child(
                self._loop,
                process,
                seat,
                link.outbox,
                self.sampling,
                partial(self._starts.is_quiet, seat),
                self._failed,
            )
            self._all.append(child)
            self._loop.watch(process.pid, partial(self._exited, child), checkpoints=True)
            await asyncio.sleep(0)

    def fail(self, seat: int, report: pb.Exit) -> None:
        """For a failure that is not its process's own."""
        self.statuses[seat] = report.status
        self.report(seat, report)

    def report(self, seat: int, report: pb.Exit, age: float = 0) -> None:
        report.seat = seat
        self._link.report(report, time.monotonic() - age)

    def stop_reporting(self) -> None:
        """From now on, how a child ends is our own doing, or that of its peers' end."""
        self._is_ending = True

    async def end(
        self, number: int, grace: float, is_hurried: Callable[[], bool], on_ended: Callable[[int, bool], None]
    ) -> None:
        """Sends the signal, and SIGKILL after `grace`. `on_ended` hears whether each unfinished seat was in time."""
        loop, untold, ending = self._loop, set(self.unfinished), list(self._all)
        self.stop_reporting()

        def tell(seat: int, is_in_time: bool) -> None:
            if seat in untold:
                untold.remove(seat)
                on_ended(seat, is_in_time)

        def is_quiet() -> bool:
            return is_hurried() or not any(child.output.is_open for child in self._all)

        def is_over() -> bool:
            # Not the pipes: a process may have redirected its output, and one that has left its group is out of reach.
            for child in [child for child in ending if child.has_ended]:
                child.end_helpers()
                if not child.process.has_group:
                    child.process.release()
                    ending.remove(child)
                    tell(child.seat, True)
            return is_hurried() or not ending

        if not self.running and number != signal.SIGKILL:
            await loop.until(is_quiet, _LAST_OUTPUT_SECONDS)
        self.release_ended_groups()
        for child in ending if number != signal.SIGKILL else ():
            child.ask_to_end(number)
        if (
            not await loop.until(is_over, min(grace, _LAST_OUTPUT_SECONDS), _POLL_SECONDS)
            and grace > _LAST_OUTPUT_SECONDS
        ):
            if self.running:
                say(f"giving {count(len(self.running), 'worker')} {grace:g} s to end; Ctrl-C kills at once")
            await loop.until(is_over, grace - _LAST_OUTPUT_SECONDS, _POLL_SECONDS)
        late = {child.seat for child in ending if not child.has_ended}
        for child in ending:
            child.process.signal_group(signal.SIGKILL)
        await loop.until(
            lambda: not any(child.process.has_group for child in ending), _LAST_OUTPUT_SECONDS, _POLL_SECONDS
        )
        for child in self._all:
            child.output.close()
            child.process.release()
        for seat in sorted(untold):
            tell(seat, seat not in late)
        self.sampling.close()

    def release_ended_groups(self) -> None:
        for child in [child for child in self._unreleased if not child.process.signal_group(0)]:
            self._unreleased.remove(child)
            child.process.release()

    def _exited(self, child: Child, status: int) -> None:
        del self.running[child.seat]
        self._unreleased.add(child)
        child.exited(status)
        self._catch_up(child)
        self.sampling.remove(child.seat)
        if not self._is_ending:
            self.statuses[child.seat] = status
            self._report_end(child, status)

    def _failed(self, child: Child) -> None:
        """Tearing a large interpreter down takes seconds, and the status is certain already."""
        if not self._is_ending and child.seat in self.running:
            child.output.catch_up()
            self._catch_up(child)
            self._report_end(child, _UNCAUGHT)

    def _catch_up(self, child: Child) -> None:
        if self._speaker:
            self._speaker.catch_up(child.seat)

    def _report_end(self, child: Child, status: int) -> None:
        report, age = child.view.exit_report(status)
        if status > 0 and not report.traceback and (recorded := self._starts.recorded_error(child.seat)):
            report = exits.failure(*recorded, status)
        report.last_lines.extend(as_last_lines(child.output.recent) if status else ())
        self.report(child.seat, report, age)
