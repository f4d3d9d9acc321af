"""Runs a shell command that cannot outlive this process, even if that dies of SIGKILL."""

import contextlib
import os
import signal
import subprocess
import threading

# The lifeline is a pipe that only we write to. A line on it means that the command has ended by itself. If it closes
# without one, the guard kills the session: first its other groups, such as `timeout` makes, and then its own.
# It comes as stdout because a shell can name only the first ten descriptors. The guard is no child of the command's,
# which might wait for it.
_GUARDED = r"""
exec 3<&1 >/dev/null
(
    trap '' HUP INT QUIT TERM USR1 USR2
    {
        read -r _ <&3 && exit
        for process in /proc/[0-9]*; do
            read -r stat < "$process/stat" && set -- ${stat##*) } || continue
            [ "$4" = $$ ] && [ "$3" != $$ ] && kill -s KILL -- "-$3"
        done
        kill -s KILL 0
    } 2>/dev/null &
)
exec /bin/sh -c "$1" 3<&-
"""


class Shell:
    def __init__(self, command: str) -> None:
        """Its stdout is discarded. In a session of its own, it is out of reach of Ctrl-C. Raises OSError."""
        self._lock = threading.Lock()
        reader, writer = os.pipe()
        self._lifeline = open(writer, "wb", buffering=0)  # noqa: SIM115
        try:
            self._process = subprocess.Popen(
                ["/bin/sh", "-c", _GUARDED, "sh", command], stdin=subprocess.PIPE, stdout=reader, start_new_session=True
            )
        except OSError:
            self._lifeline.close()
            raise
        finally:
            os.close(reader)

    def run(self, stdin: bytes, seconds: float) -> int | None:
        """Its status, or None if it has been killed for taking longer."""
        with self._process:
            try:
                self._process.communicate(stdin, seconds)
            except subprocess.TimeoutExpired:
                self.kill()
                return None
        self._let_go(b"\n")
        return self._process.returncode

    def kill(self) -> None:
        """From any thread."""
        self._let_go(b"")
        if self._process.returncode is None:  # The guard may be gone.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(self._process.pid, signal.SIGKILL)

    def _let_go(self, last_words: bytes) -> None:
        with self._lock, contextlib.suppress(BrokenPipeError):
            if not self._lifeline.closed:
                with self._lifeline:
                    self._lifeline.write(last_words)
