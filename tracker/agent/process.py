"""Starting a process so that it cannot outlive the launcher, and signalling it."""

import os
import subprocess
from collections.abc import Mapping, Sequence

from tracker.agent.watchdog import Watchdog
from worker._common import procfs


class Process:
    def __init__(
        self,
        watchdog: Watchdog,
        command: Sequence[str],
        environment: Mapping[str, str],
        *,
        stdin: int | None = None,
        pass_fds: Sequence[int] = (),
    ) -> None:
        """Raises OSError. The process leads a group of its own, whose id is its pid."""
        self.output, writer = os.pipe()
        try:
            watchdog.starting(writer)
            self._popen = subprocess.Popen(
                command,
                env=environment,
                stdin=stdin,
                stdout=writer,
                stderr=writer,
                pass_fds=pass_fds,
                start_new_session=True,
            )
        except OSError:
            os.close(self.output)
            raise
        finally:
            os.close(writer)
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
