"""One child's connection to its launcher's `members` socket. The loop reads it, and any thread may write to it."""

import socket
import threading
from collections.abc import Callable

from google.protobuf.message import DecodeError

from tracker.agent.system.listener import Listener, pid_of
from tracker_proto import limits
from worker._client.local import LENGTH

_READ_BYTES = 64 * limits.KIB
_HELLO_SECONDS = 20.0
_READS_AT_ONCE = 1024


class ChildConnection:
    def __init__(
        self, greet: Callable[["ChildConnection", bytes], None], listener: Listener, accepted: socket.socket
    ) -> None:
        self.on_frame: Callable[[bytes], None] = self._greet
        """It may raise ValueError or DecodeError, which closes the connection."""
        self.on_close: Callable[[], None] = lambda: None
        self.is_open = True
        self.pid = pid_of(accepted)
        self._on_hello = greet
        self._listener = listener
        self._events = listener.loop.events
        self._socket = accepted
        self._unread, self._unsent = bytearray(), bytearray()
        self._writing = threading.Lock()
        accepted.setblocking(False)
        self._events.add_reader(accepted, self._read)
        self._deadline = self._events.call_later(_HELLO_SECONDS, self.close)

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
        for _ in range(_READS_AT_ONCE):
            if not (self.is_open and self._read()):
                return

    def close(self) -> None:
        if self.is_open:
            self._deadline.cancel()
            self._events.remove_reader(self._socket)
            self._events.remove_writer(self._socket)
            with self._writing:
                self.is_open = False
                self._socket.close()
            self._listener.open -= 1
            self.on_close()

    def _greet(self, hello: bytes) -> None:
        self._deadline.cancel()
        self._on_hello(self, hello)

    def _read(self) -> bool:
        """False if there was nothing."""
        try:
            data = self._socket.recv(_READ_BYTES)
        except BlockingIOError:
            return False
        except OSError:
            data = b""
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
                self.on_frame(whole)
        except (ValueError, DecodeError):
            data = b""
        if not data:
            self.close()
        return True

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
