"""One generation's processes on this machine, from their start until none is left."""

import contextlib
import math
import os
import queue
import signal
import time
from collections.abc import Callable, Sequence

from tracker.launch.child import Child
from tracker.launch.watchdog import Watchdog
from tracker_proto.reports import describe_status
from tracker_proto.text import count, encodable
from tracker_proto.v1 import tracker_pb2 as pb
from worker._link import Link
from worker._outbox import Outbox
from worker._report import say

_POLL_SECONDS = 0.1
_LAST_OUTPUT_SECONDS = 0.5
_CANNOT_START = 126


class Crew:
    """Runs on the main thread. Signal handlers and other threads only wake it."""

    def __init__(self, link: Link, outbox: Outbox) -> None:
        self.signals: list[int] = []
        self.statuses: dict[int, int] = {}
        """By seat, in order of exit, for those that ended before we signalled them."""
        self._link = link
        self._outbox = outbox
        self._children: list[Child] = []
        self._running: dict[int, Child] = {}
        self._leftover_groups: set[int] = set()
        self._signalled = False
        self._wakes: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._watchdog = Watchdog()

    @property
    def running_seats(self) -> list[int]:
        return [child.seat for child in self._running.values()]

    def wake(self, *ignored: object) -> None:
        self._wakes.put(None)

    def note_signal(self, number: int, frame: object) -> None:
        self.signals.append(number)
        self.wake()

    def start(self, command: Sequence[str]) -> None:
        for seat in range(self._link.join.seats):
            try:
                child = Child(command, seat, self._link, self._outbox, self.wake)
            except OSError as error:
                self._report(seat, _CANNOT_START, encodable(f"cannot start {command[0]}: {error.strerror}"))
                return
            self._watchdog.add(child.pid)
            self._children.append(child)
            self._running[child.pid] = child

    def wait(self, done: Callable[[], object], seconds: float = math.inf) -> bool:
        deadline = time.monotonic() + seconds
        while True:
            self._reap()
            if done() or time.monotonic() >= deadline:
                return bool(done())
            with contextlib.suppress(queue.Empty):
                self._wakes.get(timeout=_POLL_SECONDS)

    def pass_on(self, number: int, frame: object = None) -> None:
        """Only to the processes themselves: their helpers expect no SIGUSR1."""
        for pid in list(self._running):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def end(self, grace: float) -> None:
        """SIGTERM, unless they have had a signal. SIGKILL after `grace`, or at one more signal to the launcher."""
        heard = len(self.signals)

        def settled() -> bool:
            return len(self.signals) > heard or (not self._running and all(child.silent for child in self._children))

        if not self._running:
            self.wait(settled, _LAST_OUTPUT_SECONDS)
        if not self._signalled:
            self.signal(signal.SIGTERM)
        if not self.wait(settled, min(grace, _LAST_OUTPUT_SECONDS)) and grace > _LAST_OUTPUT_SECONDS:
            if self._running:
                say(f"giving {count(len(self._running), 'worker')} {grace:g} s to end; Ctrl-C kills at once")
            self.wait(settled, grace - _LAST_OUTPUT_SECONDS)
        self.signal(signal.SIGKILL)
        # One that left its process group can hold the pipe for ever. A full log queue, though, is worth waiting for.
        while not self.wait(settled, _LAST_OUTPUT_SECONDS) and self._outbox.is_full:
            pass
        self._watchdog.keep_only([])
        self._watchdog.close()

    def signal(self, number: int) -> None:
        self._signalled = True
        for group in [*self._running, *self._leftover_groups]:
            _signal_group(group, number)
            _signal_group(group, signal.SIGCONT)  # A stopped process acts on nothing but SIGKILL.

    def _report(self, seat: int, status: int, cause: str) -> None:
        self.statuses[seat] = status
        self._link.tell(pb.Up(exit=pb.Exit(seat=seat, cause=cause, status=status)))

    def _reap(self) -> None:
        """Any child at all: as a container's first process, the launcher inherits orphans."""
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if child := self._running.pop(ended[0], None):
                    status = os.waitstatus_to_exitcode(ended[1])
                    child.exited(status)
                    self._leftover_groups.add(child.pid)
                    if not self._signalled:
                        self._report(child.seat, status, describe_status(status) if status else "")
        if gone := {group for group in self._leftover_groups if not _signal_group(group, 0)}:
            self._leftover_groups -= gone
            self._watchdog.keep_only([*self._running, *self._leftover_groups])


def _signal_group(group: int, number: int) -> bool:
    try:
        os.killpg(group, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True
