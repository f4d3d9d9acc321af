"""A Unix socket in the launcher's private folder, at which its children call in."""

import abc
import math
import resource
import socket
import struct
from collections.abc import Callable

from tracker.agent.system.loop import Loop
from tracker_proto import limits

_SPARE_DESCRIPTORS = 40
_HELLO_SECONDS = 20.0
_READ_BYTES = 64 * limits.KIB


class UnixListener:
    def __init__(self, loop: Loop, path: str, seats: int, on_accept: Callable[[socket.socket], object]) -> None:
        """`on_accept` makes a `UnixConnection`. Raises OSError."""
        self.loop = loop
        self.path = path
        self.connections: set[UnixConnection] = set()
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
                if len(self.connections) < self.most:
                    self._on_accept(accepted)
                else:
                    accepted.close()
        except BlockingIOError:
            pass
        except OSError:  # Out of descriptors.
            self.loop.events.remove_reader(self._socket)
            self.loop.events.call_later(1, self._listen)

    def _listen(self) -> None:
        self.loop.events.add_reader(self._socket, self.accept)


class UnixConnection(abc.ABC):
    """One that a listener has accepted. It is closed unless a subclass calls `_note_hello` in time."""

    def __init__(self, listener: UnixListener, accepted: socket.socket) -> None:
        self.pid = _pid_of(accepted)
        self.has_said_hello = False
        self._listener = listener
        self._events = listener.loop.events
        self._socket = accepted
        self._hello_deadline = self._events.call_later(_HELLO_SECONDS, self.close)
        accepted.setblocking(False)
        self._events.add_reader(accepted, self.read)
        listener.connections.add(self)

    @property
    def is_open(self) -> bool:
        return self._socket.fileno() >= 0

    def read(self, most_reads: int = 1) -> None:
        for _ in range(most_reads):
            try:
                data = self._socket.recv(_READ_BYTES)
            except BlockingIOError:
                return
            except OSError:  # Also if we have closed it.
                data = b""
            if not data:
                self.close()
                return
            self._take(data)

    def close(self) -> None:
        if self.is_open:
            self._hello_deadline.cancel()
            self._listener.connections.discard(self)
            self._events.remove_reader(self._socket)
            self._hang_up()

    def _note_hello(self) -> None:
        self.has_said_hello = True
        self._hello_deadline.cancel()

    @abc.abstractmethod
    def _take(self, data: bytes) -> None: ...

    @abc.abstractmethod
    def _hang_up(self) -> None:
        """Closes the socket, and tells whoever has used it."""


def _pid_of(accepted: socket.socket) -> int:
    """0 where the system does not say."""
    if not hasattr(socket, "SO_PEERCRED"):
        return 0
    return int(struct.unpack("3i", accepted.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0])
