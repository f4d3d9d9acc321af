"""The socket at which probes call in, and their connections."""

import contextlib
import json
import math
import socket
import time
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

from tracker.agent.system.clock import PROMPT_SECONDS
from tracker.agent.system.listener import UnixConnection, UnixListener
from tracker.agent.system.loop import Loop
from tracker_proto import limits
from worker._common.console import say
from worker._watch.samples import WRONG_DATA

_READS_AT_ONCE = 8
_MOST_NOTICES = 32


class MessageHandler(Protocol):
    def hear(self, message: dict[str, Any]) -> None:
        """May raise any error of the data's making, and the message is then dropped."""

    def hear_text(self, line: str) -> None: ...

    def hung_up(self) -> None: ...


Greeter = Callable[["ProbeConnection", dict[str, Any]], MessageHandler | None]


class ProbeSocket(UnixListener):
    def __init__(self, loop: Loop, path: str, seats: int, on_loaded: Callable[[Any], None]) -> None:
        """`on_loaded` gets the modules that a process has loaded. Raises OSError."""
        super().__init__(loop, path, seats, partial(ProbeConnection, self))
        self.greeters: dict[str, Greeter] = {}
        """By ticket. A connection's first message must show one, so only this launcher's children get in."""
        self.on_loaded = on_loaded
        self._said: set[str] = set()

    def catch_up(self) -> None:
        """Greets all that have called so far, such as a process that has just ended."""
        self.accept()
        for connection in [one for one in self.connections if not one.has_said_hello]:
            connection.read()

    def say_once(self, notice: str) -> None:
        """What goes wrong in one probe usually goes wrong in all, and in each generation."""
        if notice not in self._said and len(self._said) < _MOST_NOTICES:
            self._said.add(notice)
            say(notice)


class ProbeConnection(UnixConnection):
    """Reads lines of JSON and of text. One that is wrong or too long is dropped, and the next is read as usual."""

    def __init__(self, probes: ProbeSocket, accepted: socket.socket) -> None:
        super().__init__(probes, accepted)
        self.is_scarce = len(probes.connections) > probes.most / 2
        """Few connections were left when it came, so it should be kept only if it matters."""
        self._probes = probes
        self._handler: MessageHandler | None = None
        self._unread = b""
        self._is_skipping = False

    def send(self, data: bytes) -> None:
        with contextlib.suppress(OSError):
            self._socket.send(data)

    def say_once(self, notice: str) -> None:
        self._probes.say_once(notice)

    def read(self, most_reads: int = _READS_AT_ONCE) -> None:
        super().read(most_reads)

    def _take(self, data: bytes) -> None:
        *lines, self._unread = (self._unread + data).split(b"\n")
        for line in lines:
            if not self._is_skipping and self.is_open and 0 < len(line) <= limits.PROBE_MESSAGE_BYTES:
                with contextlib.suppress(*WRONG_DATA):
                    self._hear(line)
            self._is_skipping = False
        if len(self._unread) > limits.PROBE_MESSAGE_BYTES:
            self._unread, self._is_skipping = b"", True

    def _hang_up(self) -> None:
        self._socket.close()
        if self._handler:
            self._handler.hung_up()

    def _hear(self, line: bytes) -> None:
        if not self._handler:
            self._greet(line)
        elif line.startswith(b"{"):
            message = json.loads(line)
            message["unread_for"] = self._unread_for(message.pop("sent_at", math.inf))
            if loaded := message.get("loaded"):
                self._probes.on_loaded(loaded)
            self._handler.hear(message)
        else:
            self._handler.hear_text(line.decode(errors="replace"))

    def _unread_for(self, sent_at: float) -> float:
        """A script may fake its clock, so that is believed only as far as we may have been late."""
        return min(max(time.time() - sent_at, 0), self._probes.loop.clock.held_for() + PROMPT_SECONDS)

    def _greet(self, line: bytes) -> None:
        self._note_hello()
        try:
            hello = json.loads(line)
            self._handler = self._probes.greeters[hello["seat"]](self, hello)
        finally:
            if not self._handler:
                self.close()
