"""The socket at which probes call in, and their connections."""

import contextlib
import json
import os
import socket
from collections.abc import Callable
from typing import Any, Protocol

from tracker.agent.system.listener import Listener, pid_of
from tracker.agent.system.loop import Loop
from tracker_proto import limits
from worker._common.console import say
from worker._watch.samples import WRONG_DATA

_HELLO_SECONDS = 20.0
_READS_AT_ONCE = 8
_MOST_NOTICES = 32


class Peer(Protocol):
    def hear(self, message: dict[str, Any]) -> None:
        """May raise any error of the data's making, and the message is then dropped."""

    def hear_text(self, line: str) -> None: ...

    def hung_up(self) -> None: ...


Greeter = Callable[["ProbeConnection", dict[str, Any]], Peer | None]


class ProbeSocket:
    def __init__(self, loop: Loop, folder: str, seats: int, name: str = "agent") -> None:
        """Raises OSError."""
        self.greeters: dict[str, Greeter] = {}
        """By ticket. A connection's first message must show one, so only this launcher's children get in."""
        self.on_loaded: dict[object, Callable[[Any], None]] = {}
        """By its owner, each takes the modules that a process has loaded."""
        self.loop = loop
        self.connections: set[ProbeConnection] = set()
        self._said: set[str] = set()
        self.listener = Listener(loop, os.path.join(folder, name), seats, self._accepted)

    def catch_up(self) -> None:
        """Reads what has been sent so far, such as the last words of a process that has just ended."""
        self.listener.accept()
        for connection in [connection for connection in self.connections if connection.peer is None]:
            connection.read()

    def say_once(self, notice: str) -> None:
        """What goes wrong in one probe usually goes wrong in all, and in each generation."""
        if notice not in self._said and len(self._said) < _MOST_NOTICES:
            self._said.add(notice)
            say(notice)

    def _accepted(self, listener: Listener, accepted: socket.socket) -> None:
        self.connections.add(ProbeConnection(self, accepted))


class ProbeConnection:
    """Reads lines of JSON and of text. One that is wrong or too long is dropped, and the next is read as usual."""

    def __init__(self, local: ProbeSocket, accepted: socket.socket) -> None:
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

    def say_once(self, notice: str) -> None:
        self._local.say_once(notice)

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
                    with contextlib.suppress(*WRONG_DATA):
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
            if loaded := (message := json.loads(line)).get("loaded"):
                for hear in self._local.on_loaded.values():
                    hear(loaded)
            self.peer.hear(message)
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
