"""The launcher's one way to run a program. Each leads a session of its own, which cannot outlive the launcher.

The unit is the session and not the process group, because `timeout` and a shell with job control make groups of their
own. Only Linux can list a session's processes, so elsewhere its first group stands for it.
"""

import asyncio
import contextlib
import os
import signal
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from tracker.agent.system import terminal
from tracker.agent.system.loop import Loop
from tracker.agent.system.pipes import PipeReader
from tracker.agent.system.watchdog import Tripwire, Watchdog
from tracker.signals import Signalled
from worker._common import procfs


@dataclass(frozen=True)
class Program:
    command: Sequence[str]
    environment: Mapping[str, str] = field(default_factory=lambda: os.environ)
    cpus: frozenset[int] | None = None
    stdin: int | None = subprocess.DEVNULL
    """None means the launcher's own."""
    has_terminal: bool = False
    merges_output: bool = False
    inherits: Sequence[int] = ()
    """The descriptors that stay open in it."""


class Process:
    def __init__(self, loop: Loop, watchdog: Watchdog, program: Program) -> None:
        """Raises OSError."""
        pipes = [terminal.open_mirrored() if program.has_terminal else os.pipe()]
        try:
            pipes += [] if program.merges_output or program.has_terminal else [os.pipe()]
            watchdog.starting(pipes[0][1])
            with _on_cpus(program.cpus):
                self._popen = subprocess.Popen(
                    program.command,
                    env=program.environment,
                    stdin=program.stdin,
                    stdout=pipes[0][1],
                    stderr=pipes[-1][1],
                    pass_fds=program.inherits,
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
        """The pipe of its stdout, and that of its stderr if the two are apart."""
        self.stdin = self._popen.stdin
        self.pid = self._popen.pid
        self._has_exited = asyncio.Event()
        self._watchdog = watchdog
        self._sessions = {self.pid}
        self._tripwires = {self.pid: Tripwire(self.pid)}  # By process group.
        watchdog.add(self.pid)
        loop.watch(self.pid, self._exited)

    @property
    def status(self) -> int | None:
        return self._popen.returncode

    async def wait(self) -> int:
        await self._has_exited.wait()
        return self._popen.returncode

    def adopt(self, pid: int) -> None:
        """Counts the session of this descendant as the process's own too, until `disown` or `release`."""
        with contextlib.suppress(OSError):
            if self._sessions and (session := os.getsid(pid)) not in (*self._sessions, os.getsid(0), 0):
                self._sessions.add(session)
                self._watchdog.add(session)
            if os.getsid(pid) in self._sessions and (group := os.getpgid(pid)) not in self._tripwires:
                self._tripwires[group] = Tripwire(group)

    def guard_groups(self, by_session: Mapping[int, Sequence[int]]) -> None:
        """Gives each of its present process groups a tripwire. `timeout` and a shell's job control make new ones."""
        groups = {self.pid} if self._sessions else set()
        for pid in (pid for session in self._sessions for pid in by_session.get(session, ())):
            with contextlib.suppress(OSError):
                groups.add(os.getpgid(pid))
        for group in self._tripwires.keys() - groups:
            self._tripwires.pop(group).remove()
        self._tripwires |= {group: Tripwire(group) for group in groups - self._tripwires.keys()}

    def disown(self, session: int) -> None:
        if session != self.pid and session in self._tripwires:
            self._tripwires.pop(session).remove()
        if session != self.pid and session in self._sessions:
            self._sessions.remove(session)
            self._watchdog.forget(session)

    def family(self, by_session: Mapping[int, Sequence[int]] | None) -> list[int]:
        """Its living processes, out of a fresh `procfs.by_session()`. As for `os.kill`, -n stands for group n."""
        if by_session is None:
            return [-session for session in self._sessions if send(-session, 0)]
        pids = (pid for session in self._sessions for pid in by_session.get(session, ()))
        # A zombie is dead, and where nothing reaps it, it stays for ever. Our own child counts until we have reaped it.
        return [pid for pid in pids if pid == self.pid or not procfs.is_zombie(pid)]

    def kill(self) -> None:
        """Kills its whole family, without waiting."""
        for pid in [*(-session for session in self._sessions), *self.family(procfs.by_session())]:
            send(pid, signal.SIGKILL)
        self.release()

    def release(self) -> None:
        """Forgets its sessions, because the id of one that has ended may be given to a stranger."""
        while self._sessions:
            self._watchdog.forget(self._sessions.pop())
        while self._tripwires:
            self._tripwires.popitem()[1].remove()

    def _exited(self, status: int) -> None:
        self._popen.returncode = status
        self._has_exited.set()


class Runner:
    def __init__(self, loop: Loop, folder: str = "") -> None:
        """`folder` is removed once the launcher has gone, however it goes."""
        self._loop = loop
        self._watchdog = Watchdog(loop, folder)

    def __enter__(self) -> "Runner":
        return self

    def __exit__(self, *exception: object) -> None:
        self._watchdog.close()

    def kill_all_if_stopped_for(self, seconds: float) -> None:
        self._watchdog.set_patience(seconds)

    def start(self, program: Program) -> Process:
        """Raises OSError."""
        return Process(self._loop, self._watchdog, program)

    async def run(self, program: Program, on_lines: Callable[[list[str]], None], seconds: float) -> int | None:
        """Returns its status, or None if the time ran out or the launcher was told to end. Raises OSError.

        `on_lines` gets its stdout. Nothing of it is left running afterwards.
        """
        process, loop = self.start(program), self._loop
        readers = [PipeReader(loop, process.outputs[0], on_lines)]
        readers += [PipeReader(loop, stderr, lambda lines: None) for stderr in process.outputs[1:]]
        try:
            await loop.until(lambda: process.status is not None or loop.signals, seconds)
            return process.status
        finally:
            process.kill()
            for reader in readers:
                reader.close()


def run_now(program: Program, on_lines: Callable[[list[str]], None], seconds: float) -> int | None:
    """Like `Runner.run`, for the time before the launcher's loop runs. It also raises Signalled."""
    loop = Loop()

    async def run() -> int | None:
        with Runner(loop) as runner:
            return await runner.run(program, on_lines, seconds)

    status = loop.run(run())
    if loop.signals:
        raise Signalled(loop.signals[0])
    return status


def send(pid: int, number: int) -> bool:
    """Sends a signal. Returns False if the process has gone, or is not ours to signal."""
    try:
        os.kill(pid, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True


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
