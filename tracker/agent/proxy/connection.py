"""One child's connection to its launcher's `members` socket. The loop reads it, and any thread may write to it."""

import socket
import threading
from collections.abc import Callable
from typing import NamedTuple

from google.protobuf.message import DecodeError

from tracker.agent.system.listener import UnixConnection, UnixListener
from tracker_proto import limits
from worker._client.local import LENGTH

_READS_AT_ONCE = 1024


class Handlers(NamedTuple):
    on_frame: Callable[[bytes], object]
    """It may raise ValueError or DecodeError, which closes the connection."""
    on_close: Callable[[], None] = lambda: None


class ChildConnection(UnixConnection):
    def __init__(
        self, listener: UnixListener, greet: Callable[["ChildConnection", bytes], Handlers], accepted: socket.socket
    ) -> None:
        """`greet` gets the first frame, and returns who takes the rest. It may raise as they do."""
        super().__init__(listener, accepted)
        self._greet = greet
        self._handlers: Handlers | None = None
        self._unread, self._unsent = bytearray(), bytearray()
        self._writing = threading.Lock()

    def send(self, data: bytes) -> None:
        """Never blocks. A child has at most one answer due for each of its calls, so little can pile up."""
        with self._writing:
            if not self._unsent:
                data = data[self._write(data) :]
                if data:
                    self._events.call_soon_threadsafe(self._await_room)
            if len(self._unsent) <= limits.UNSENT_BYTES:
                self._unsent += data
            else:
                self._events.call_soon_threadsafe(self.close)

    def read_all(self) -> None:
        self.read(_READS_AT_ONCE)

    def _hang_up(self) -> None:
        self._events.remove_writer(self._socket)
        with self._writing:
            self._socket.close()
        if self._handlers:
            self._handlers.on_close()

    def _take(self, data: bytes) -> None:
        unread = self._unread
        unread += data
        try:
            while self.is_open and len(unread) >= LENGTH.size:
                if not 0 <= (size := LENGTH.unpack_from(unread)[0]) <= limits.LOG_BATCH_BYTES:
                    raise ValueError("the frame is too large")
                if len(unread) < (end := LENGTH.size + size):
                    break
                whole = bytes(unread[LENGTH.size : end])
                del unread[:end]
                self._hear(whole)
        except (ValueError, DecodeError):
            self.close()

    def _hear(self, frame: bytes) -> None:
        if self._handlers:
            self._handlers.on_frame(frame)
        else:
            self._note_hello()
            self._handlers = self._greet(self, frame)

    def _write(self, data: bytes | bytearray) -> int:
        try:
            return self._socket.send(data)
        except BlockingIOError:
            return 0
        except OSError:  # The reader will find that it has gone.
            return len(data)

    def _await_room(self) -> None:
        if self.is_open:
            self._events.add_writer(self._socket, self._write_more)

    def _write_more(self) -> None:
        with self._writing:
            del self._unsent[: self._write(self._unsent)]
            if not self._unsent:
                self._events.remove_writer(self._socket)
