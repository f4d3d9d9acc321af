"""Starting a process so that it cannot outlive the launcher, and signalling it."""

import contextlib
import os
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from tracker.agent.system import terminal
from tracker.agent.system.watchdog import Watchdog
from worker._common import procfs


@dataclass(frozen=True)
class Program:
    command: Sequence[str]
    environment: Mapping[str, str]
    cpus: frozenset[int] | None = None
    stdin: int | None = None
    has_terminal: bool = False


class Process:
    def __init__(
        self, watchdog: Watchdog, start: Program, *, merges_output: bool = False, pass_fds: Sequence[int] = ()
    ) -> None:
        """Raises OSError. The process leads a group of its own, whose id is its pid."""
        pipes = [terminal.open_mirrored() if start.has_terminal else os.pipe()]
        try:
            pipes += [] if merges_output or start.has_terminal else [os.pipe()]
            watchdog.starting(pipes[0][1])
            with _on_cpus(start.cpus):
                self._popen = subprocess.Popen(
                    start.command,
                    env=start.environment,
                    stdin=start.stdin,
                    stdout=pipes[0][1],
                    stderr=pipes[-1][1],
                    pass_fds=pass_fds,
                    start_new_session=True,
                )
        except OSError:
            for reader, _ in pipes:
                os.close(reader)
            raise
        finally:
            for _, writer in pipes:
                os.close(writer)
        self.outputs = [reader for reader, _ in pipes]
        """Its stdout, and its stderr if that is apart."""
        self.has_terminal = start.has_terminal
        self.stdin = self._popen.stdin
        self.pid = self._popen.pid
        self._watchdog = watchdog
        self._is_released = False
        watchdog.add(self.pid)

    @property
    def status(self) -> int | None:
        return self._popen.returncode

    @property
    def has_group(self) -> bool:
        """Zombies do not count. In a container whose first process reaps nothing, they stay for ever."""
        return self.signal_group(0) and (self.status is None or not procfs.hold_only_zombies({self.pid}))

    def exited(self, status: int) -> None:
        self._popen.returncode = status

    def holds(self, pid: int) -> bool:
        try:
            return not self._is_released and os.getpgid(pid) == self.pid and not procfs.is_zombie(pid)
        except OSError:
            return False

    def signal_group(self, number: int) -> bool:
        try:
            if not self._is_released:
                os.killpg(self.pid, number)
        except (ProcessLookupError, PermissionError):
            return False
        return not self._is_released

    def release(self) -> None:
        """The id of a group that has ended may be given to a stranger."""
        if not self._is_released:
            self._is_released = True
            self._watchdog.forget(self.pid)


@contextlib.contextmanager
def _on_cpus(cpus: frozenset[int] | None) -> Iterator[None]:
    """A process inherits them from the thread that starts it, and so has them from its first instruction."""
    if cpus is None:
        yield
        return
    own = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cpus)
    try:
        yield
    finally:
        os.sched_setaffinity(0, own)
