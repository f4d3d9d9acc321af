"""Has the kernel kill a process group when the launcher dies. Unlike the watchdog, it needs no process to survive.

The launcher holds both ends of a pipe. Linux signals the owner of one end when the other is closed, and lets us choose
the owner and the signal. It remembers the group itself and not its id, so no stranger can be hit.
"""

import contextlib
import fcntl
import os
import resource
import signal


class Tripwire:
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
