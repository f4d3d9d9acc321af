"""Ends the children's process groups if the launcher dies, even of SIGKILL."""

import contextlib
import os
import subprocess
from collections.abc import Iterable

from tracker.agent.system.loop import Loop
from worker._common.output import write_bytes

# The pipe closes when the launcher goes, however it goes. A shell starts a hundred times faster than Python.
# A child that was just being started has no known id yet. On Linux it is found by the pipe that is its output.
_SCRIPT = r"""
trap '' HUP INT QUIT TERM USR1 USR2 ALRM XCPU
while read -r verb more; do
    pipe=
    case $verb in
        starting) pipe=$more ;;
        also) groups="$groups $more" ;;
        only) groups=$more ;;
    esac
done
for link in ${pipe:+$(find /proc/[0-9]*/fd/[12] -lname "pipe:\[$pipe\]")}; do
    link=${link#/proc/}
    groups="$groups -${link%%/*}"
done
for group in $groups; do kill -s KILL -- "$group"; done
[ -z "$1" ] || { rm -f "$1"/*; rmdir "$1"; }
"""


class Watchdog:
    def __init__(self, loop: Loop, folder: str) -> None:
        """It also removes the launcher's private `folder`."""
        self._folder = folder
        self._loop = loop
        self._groups: set[int] = set()
        self._is_stale = False
        self._start()

    def starting(self, output: int) -> None:
        self._tell("starting", [os.fstat(output).st_ino])

    def add(self, group: int) -> None:
        self._groups.add(group)
        self._tell("also", [-group])

    def forget(self, group: int) -> None:
        """Thousands may end at once, so the shell is told once for all of them."""
        self._groups.discard(group)
        if not self._is_stale:
            self._is_stale = True
            self._loop.events.call_soon(self.flush)

    def flush(self) -> None:
        self._is_stale = False
        self._tell("only", [-group for group in self._groups])

    def _start(self) -> None:
        reader, self._pipe = os.pipe()
        quiet, path = subprocess.DEVNULL, {"PATH": os.defpath}
        self._shell = subprocess.Popen(
            ["/bin/sh", "-c", _SCRIPT, "watchdog", self._folder],
            stdin=reader,
            stdout=quiet,
            stderr=quiet,
            start_new_session=True,
            env=path,
        )
        os.close(reader)
        self._loop.watch(self._shell.pid, self._replace)

    def _replace(self, status: int) -> None:
        self._shell.returncode = status
        if status < 0:  # Some signal that it does not ignore.
            os.close(self._pipe)
            self._start()
            self.flush()

    def _tell(self, verb: str, numbers: Iterable[int]) -> None:
        with contextlib.suppress(BrokenPipeError):
            write_bytes(self._pipe, f"{' '.join([verb, *map(str, numbers)])}\n".encode())
