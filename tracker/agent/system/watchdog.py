"""Kills the sessions of the launcher's processes if the launcher dies, even of SIGKILL, or is stopped for too long."""

import contextlib
import fcntl
import math
import os
import resource
import signal
import subprocess
from collections.abc import Iterable

from tracker.agent.system.loop import Loop
from worker._common import procfs
from worker._common.output import write_bytes

# The pipe closes when the launcher goes, however it goes. A shell starts a hundred times faster than Python.
# A child that was just being started has no known id yet. On Linux it is found by the pipe that is its output.
# A session's other groups are found in /proc, in several passes, because a process may fork while it is looked for.
_SCRIPT = r"""
trap '' HUP INT QUIT TERM USR1 USR2 ALRM XCPU
sessions= guard=
kill_all() {
    for session in $sessions; do kill -s KILL -- "-$session"; done
    for pass in ${sessions:+1 2 3}; do
        for process in /proc/[0-9]*; do
            read -r stat < "$process/stat" && set -- ${stat##*) } || continue
            case " $sessions " in *" ${4:-none} "*) kill -s KILL "${process#/proc/}" ;; esac
        done
    done
}
count_stopped_seconds() {
    seconds=0
    while [ "$seconds" -lt "$1" ] && sleep 1 && read -r stat < "/proc/$PPID/stat"; do
        case ${stat##*) } in [Tt]*) seconds=$((seconds + 1)) ;; *) seconds=0 ;; esac
    done
    [ "$seconds" -lt "$1" ] || echo overdue > "/proc/$$/fd/0"
}
while read -r verb more; do
    pipe=
    case $verb in
        starting) pipe=$more ;;
        also) sessions="$sessions $more" ;;
        only) sessions=$more ;;
        patience) kill -s KILL $guard; guard=; [ -z "$more" ] || { count_stopped_seconds "$more" & guard=$!; } ;;
        overdue) guard=; kill_all ;;
    esac
done
for link in ${pipe:+$(find /proc/[0-9]*/fd/[12] -lname "pipe:\[$pipe\]")}; do
    link=${link#/proc/}
    sessions="$sessions ${link%%/*}"
done
kill_all
kill -s KILL $guard
[ -z "$folder" ] || { rm -f "$folder"/*; rmdir "$folder"; }
"""


class Watchdog:
    def __init__(self, loop: Loop, folder: str) -> None:
        """It also removes the launcher's private `folder`."""
        self._folder = folder
        self._loop = loop
        self._sessions: set[int] = set()
        self._patience: list[int] = []
        self._is_stale = self._is_closed = False
        self._start()

    def starting(self, output: int) -> None:
        self._tell("starting", [os.fstat(output).st_ino])

    def add(self, session: int) -> None:
        self._sessions.add(session)
        self._tell("also", [session])

    def forget(self, session: int) -> None:
        """Thousands may end at once, so the shell is told once for all of them."""
        self._sessions.discard(session)
        if not self._is_stale:
            self._is_stale = True
            self._loop.events.call_soon(self._flush)

    def set_patience(self, seconds: float) -> None:
        """The sessions are also killed once the launcher has been stopped this long, as by Ctrl-Z. Only on Linux."""
        patience = [max(int(seconds), 1)] if seconds < math.inf and procfs.name_of(os.getpid()) else []
        if patience != self._patience:
            self._patience = patience
            self._tell("patience", patience)

    def close(self) -> None:
        """Sets the shell to its work, as the launcher's death would."""
        self._flush()
        self._is_closed = True
        os.close(self._pipe)

    def _flush(self) -> None:
        self._is_stale = False
        self._tell("only", self._sessions)

    def _start(self) -> None:
        reader, self._pipe = os.pipe()
        # The folder's name stays off the command line, so that `pkill -f tracker` spares this process.
        quiet, variables = subprocess.DEVNULL, {"PATH": os.defpath, "folder": self._folder}
        self._shell = subprocess.Popen(
            ["/bin/sh", "-c", _SCRIPT, "watchdog"],
            stdin=reader,
            stdout=quiet,
            stderr=quiet,
            start_new_session=True,
            env=variables,
        )
        os.close(reader)
        self._loop.watch(self._shell.pid, self._replace)

    def _replace(self, status: int) -> None:
        self._shell.returncode = status
        if status < 0 and not self._is_closed:  # It has got some signal that it does not ignore.
            os.close(self._pipe)
            self._start()
            self._flush()
            self._tell("patience", self._patience)

    def _tell(self, verb: str, numbers: Iterable[int]) -> None:
        if not self._is_closed:
            with contextlib.suppress(BrokenPipeError):
                write_bytes(self._pipe, f"{' '.join([verb, *map(str, numbers)])}\n".encode())


class Tripwire:
    """Has the kernel kill a process group when the launcher dies. Unlike the watchdog, it needs no process.

    The launcher holds both ends of a pipe. Linux signals the owner of one end when the other is closed, and lets us
    choose the owner and the signal. It remembers the group itself and not its id, so no stranger can be hit.
    """

    def __init__(self, group: int) -> None:
        """Where it cannot be set, the watchdog is left."""
        self._ends: tuple[int, ...] = ()
        with contextlib.suppress(OSError, AttributeError):
            self._ends = os.pipe()
            if 0 < resource.getrlimit(resource.RLIMIT_NOFILE)[0] < 2 * max(self._ends):  # The ranks need the rest.
                self.remove()
            for end in self._ends:  # Either may be closed first.
                fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
                fcntl.fcntl(end, fcntl.F_SETOWN, -group)
                fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)

    def remove(self) -> None:
        ends, self._ends = self._ends, ()
        for end in ends:
            fcntl.fcntl(end, fcntl.F_SETFL, 0)
        for end in ends:
            os.close(end)
