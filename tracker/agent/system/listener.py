"""A Unix socket in the launcher's private folder, at which its children call in."""

import math
import resource
import socket
import struct
from collections.abc import Callable

from tracker.agent.system.loop import Loop
from tracker_proto import limits

_SPARE_DESCRIPTORS = 40


class Listener:
    def __init__(
        self, loop: Loop, path: str, seats: int, on_accept: Callable[["Listener", socket.socket], object]
    ) -> None:
        """Raises OSError."""
        self.loop = loop
        self.path = path
        self.open = 0
        """A connection counts itself out."""
        # There are two such sockets, and the job needs descriptors too: for each seat two pipes and a tripwire's two
        # ends, and perhaps a connection to a tracker that is hosted here.
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self.most = (limit - 5 * seats - _SPARE_DESCRIPTORS) / 2 if limit >= 0 else math.inf
        self._on_accept = on_accept
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.bind(path)
        self._socket.listen(limits.LAUNCHER_SEATS)
        self._socket.setblocking(False)
        self._listen()

    def accept(self) -> None:
        try:
            while True:
                accepted = self._socket.accept()[0]
                if self.open < self.most:
                    self.open += 1
                    self._on_accept(self, accepted)
                else:
                    accepted.close()
        except BlockingIOError:
            pass
        except OSError:  # Out of descriptors.
            self.loop.events.remove_reader(self._socket)
            self.loop.events.call_later(1, self._listen)

    def _listen(self) -> None:
        self.loop.events.add_reader(self._socket, self.accept)


def pid_of(accepted: socket.socket) -> int:
    """0 where the system does not say."""
    if not hasattr(socket, "SO_PEERCRED"):
        return 0
    return int(struct.unpack("3i", accepted.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0])
