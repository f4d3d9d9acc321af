"""One generation's processes on this machine, from their start until none is left."""

import asyncio
import os
import signal
import time
from collections.abc import Sequence
from functools import partial

from tracker.agent.child import Child
from tracker.agent.environment import child_environment
from tracker.agent.local import LocalSocket
from tracker.agent.loop import Loop
from tracker.agent.sampling import Sampling
from tracker.agent.watchdog import Watchdog
from tracker_proto.v1 import tracker_pb2 as pb
from worker._client import exits
from worker._client.link import Link
from worker._client.outbox import as_last_lines
from worker._common import procfs
from worker._common.console import say
from worker._common.text import count

_LAST_OUTPUT_SECONDS = 0.5
_POLL_SECONDS = 0.05  # Nothing tells us when a process that is not our child ends.
_UNCAUGHT, _CANNOT_START = 1, 126


class Children:
    def __init__(self, loop: Loop, watchdog: Watchdog, link: Link, local: LocalSocket | None) -> None:
        self.sampling = Sampling(loop, local, link)
        self.running: dict[int, Child] = {}
        """By seat."""
        self.statuses: dict[int, int] = {}
        """By seat, in order of exit, for those that ended before we signalled them."""
        self._loop = loop
        self._watchdog = watchdog
        self._link = link
        self._local = local
        self._all: list[Child] = []
        self._leftover_groups: set[int] = set()
        self._signalled = False

    async def start(self, command: Sequence[str]) -> None:
        link = self._link
        for seat in range(link.session.join.seats):
            if link.session.outcome or self._loop.signals:
                return
            try:
                environment = child_environment(link, seat, self._local.path if self._local else None)
                child = Child(
                    self._loop, self._watchdog, command, environment, seat, link.outbox, self.sampling, self._failed
                )
            except OSError as error:
                self.statuses[seat] = _CANNOT_START
                self._report(seat, exits.failure(f"cannot start {command[0]}: {error.strerror}", status=_CANNOT_START))
                return
            self._all.append(child)
            self.running[seat] = child
            self._loop.watch(child.pid, partial(self._exited, child), checkpoints=True)
            await asyncio.sleep(0)

    def interrupt(self, number: signal.Signals) -> None:
        """For a signal to the launcher."""
        for seat in self.running:  # Before any child can report the signal as its own fault.
            self._report(seat, exits.failure(f"its launcher got {number.name}", status=-number))
        self._signal(number)

    async def end(self, grace: float) -> None:
        """SIGTERM, unless they have had a signal. SIGKILL after `grace`, or at one more signal to the launcher."""
        loop, heard = self._loop, len(self._loop.signals)

        def is_quiet() -> bool:
            return len(loop.signals) > heard or not (self.running or any(child.output.is_open for child in self._all))

        def is_over() -> bool:
            # Not the pipes: a process may have redirected its output, and one that has left its group is out of reach.
            return len(loop.signals) > heard or not (self.running or _any_alive(self._leftover_groups))

        if not self.running:
            await loop.until(is_quiet, _LAST_OUTPUT_SECONDS)
        if not self._signalled:
            self._signal(signal.SIGTERM)
        if (
            not await loop.until(is_over, min(grace, _LAST_OUTPUT_SECONDS), _POLL_SECONDS)
            and grace > _LAST_OUTPUT_SECONDS
        ):
            if self.running:
                say(f"giving {count(len(self.running), 'worker')} {grace:g} s to end; Ctrl-C kills at once")
            await loop.until(is_over, grace - _LAST_OUTPUT_SECONDS, _POLL_SECONDS)
        self.forget_ended_groups()
        self._signal(signal.SIGKILL)
        await loop.until(is_over, _LAST_OUTPUT_SECONDS, _POLL_SECONDS)
        for child in self._all:
            child.output.close()
        self.sampling.close()
        self._leftover_groups.clear()
        self._watchdog.keep_only([])

    def forget_ended_groups(self) -> None:
        if gone := {group for group in self._leftover_groups if not _signal_group(group, 0)}:
            self._leftover_groups -= gone
            self._watchdog.keep_only(self._groups())

    def _groups(self) -> list[int]:
        return [*(child.pid for child in self.running.values()), *self._leftover_groups]

    def _signal(self, number: int) -> None:
        self._signalled = True
        for group in self._groups():
            _signal_group(group, number)
            _signal_group(group, signal.SIGCONT)  # A stopped process acts on nothing but SIGKILL.

    def _exited(self, child: Child, status: int) -> None:
        del self.running[child.seat]
        self._leftover_groups.add(child.pid)
        child.exited(status)
        self.sampling.remove(child.seat)
        if not self._signalled:
            self.statuses[child.seat] = status
            self._report_end(child, status)

    def _failed(self, child: Child) -> None:
        """Tearing a large interpreter down takes seconds, and the status is certain already."""
        if not self._signalled and child.seat in self.running:
            child.output.catch_up()
            self._report_end(child, _UNCAUGHT)

    def _report_end(self, child: Child, status: int) -> None:
        report, age = child.view.exit_report(status)
        report.last_lines.extend(as_last_lines(child.output.recent) if status else ())
        self._report(child.seat, report, age)

    def _report(self, seat: int, report: pb.Exit, age: float = 0) -> None:
        report.seat = seat
        self._link.report(report, time.monotonic() - age)


def _any_alive(groups: set[int]) -> bool:
    """Zombies do not count. In a container whose first process reaps nothing, they stay for ever."""
    left = {group for group in groups if _signal_group(group, 0)}
    return bool(left) and not procfs.hold_only_zombies(left)


def _signal_group(group: int, number: int) -> bool:
    try:
        os.killpg(group, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True
