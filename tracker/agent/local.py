"""The agent's local sockets, and the probes' connections to one of them."""

import contextlib
import json
import math
import os
import resource
import socket
import struct
from collections.abc import Callable
from typing import Any, Protocol

from tracker.agent.loop import Loop
from tracker_proto import limits

_HELLO_SECONDS = 20.0
_READS_AT_ONCE = 8
_SPARE_DESCRIPTORS = 40
_WRONG = (LookupError, TypeError, ValueError, AttributeError, OverflowError, RecursionError)


class Peer(Protocol):
    def hear(self, message: dict[str, Any]) -> None:
        """May raise any error of the data's making, and the message is then dropped."""

    def hear_text(self, line: str) -> None: ...

    def hung_up(self) -> None: ...


Greeter = Callable[["LocalConnection", dict[str, Any]], Peer | None]


class Listener:
    """A socket in the launcher's private folder."""

    def __init__(
        self, loop: Loop, path: str, seats: int, on_accept: Callable[["Listener", socket.socket], object]
    ) -> None:
        """Raises OSError."""
        self.loop = loop
        self.path = path
        self.open = 0
        """A connection counts itself out."""
        # There are two such sockets, and the job needs descriptors too: two pipes for each seat, and perhaps as many
        # connections to a tracker that is hosted here.
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self.most = (limit - 3 * seats - _SPARE_DESCRIPTORS) / 2 if limit >= 0 else math.inf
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


class LocalSocket:
    """The one at which probes call in."""

    def __init__(self, loop: Loop, folder: str, seats: int) -> None:
        """Raises OSError."""
        self.greeters: dict[str, Greeter] = {}
        """By ticket. A connection's first message must show one, so only this launcher's children get in."""
        self.loop = loop
        self.connections: set[LocalConnection] = set()
        self.listener = Listener(loop, os.path.join(folder, "agent"), seats, self._accepted)

    def catch_up(self) -> None:
        """Reads what has been sent so far, such as the last words of a process that has just ended."""
        self.listener.accept()
        for connection in [connection for connection in self.connections if connection.peer is None]:
            connection.read()

    def _accepted(self, listener: Listener, accepted: socket.socket) -> None:
        self.connections.add(LocalConnection(self, accepted))


class LocalConnection:
    """Lines of JSON, and lines of text. One that is wrong or too long is dropped, and the next is read as usual."""

    def __init__(self, local: LocalSocket, accepted: socket.socket) -> None:
        self.peer: Peer | None = None
        self.pid = pid_of(accepted)
        self.is_scarce = local.listener.open > local.listener.most / 2
        """Few connections were left when it came, so it should be kept only if it matters."""
        self._local = local
        self._socket = accepted
        self._unread = b""
        self._is_skipping = False
        accepted.setblocking(False)
        local.loop.events.add_reader(accepted, self.read)
        self._deadline = local.loop.events.call_later(_HELLO_SECONDS, self.close)

    @property
    def is_open(self) -> bool:
        return self._socket.fileno() >= 0

    def send(self, data: bytes) -> None:
        with contextlib.suppress(OSError):
            self._socket.send(data)

    def read(self) -> None:
        for _ in range(_READS_AT_ONCE):
            try:
                data = self._socket.recv(64 * limits.KIB) if self.is_open else b""
            except BlockingIOError:
                return
            except OSError:
                data = b""
            if not data:
                self.close()
                return
            *lines, self._unread = (self._unread + data).split(b"\n")
            for line in lines:
                if not self._is_skipping and self.is_open and 0 < len(line) <= limits.PROBE_MESSAGE_BYTES:
                    with contextlib.suppress(*_WRONG):
                        self._hear(line)
                self._is_skipping = False
            if len(self._unread) > limits.PROBE_MESSAGE_BYTES:
                self._unread, self._is_skipping = b"", True

    def close(self) -> None:
        if self.is_open:
            self._deadline.cancel()
            self._local.connections.discard(self)
            self._local.listener.open -= 1
            self._local.loop.events.remove_reader(self._socket)
            self._socket.close()
            if self.peer:
                self.peer.hung_up()

    def _hear(self, line: bytes) -> None:
        if self.peer and line.startswith(b"{"):
            self.peer.hear(json.loads(line))
        elif self.peer:
            self.peer.hear_text(line.decode(errors="replace"))
        else:
            try:
                hello = json.loads(line)
                self.peer = self._local.greeters[hello["seat"]](self, hello)
            finally:
                self._deadline.cancel()
                if self.peer is None:
                    self.close()


def pid_of(accepted: socket.socket) -> int:
    """0 where the system does not say."""
    if not hasattr(socket, "SO_PEERCRED"):
        return 0
    return int(struct.unpack("3i", accepted.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0])
