"""The way from a child to the launcher that speaks for it: a Unix socket, with no gRPC.

A frame is four bytes of length and then the data, as in `multiprocessing.connection`. The child's first frame names a
method of the protocol, and shows its ticket and its install. The launcher answers with an empty frame, or with its own
install if that speaks another protocol. A Session then goes on with the protocol's own messages. Any other call is one
request, and is answered with a frame for each page and then one for the status. Those start with a byte that tells them
apart. The exception is `LauncherRoute.shortcut`.
"""

import contextlib
import os
import socket
import struct
from collections.abc import Iterator
from typing import TypeVar

from google.protobuf.message import Message

from tracker_proto import reasons
from tracker_proto.addresses import Address
from tracker_proto.installs import Install, mismatch
from tracker_proto.v1 import tracker_pb2 as pb
from worker._client.retry import DialError, Stage
from worker._client.session import Session
from worker._client.transport import CallError
from worker._common import install
from worker._common.reports import rejected

_Reply = TypeVar("_Reply", bound=Message)
LENGTH = struct.Struct("!i")
PAGE, STATUS = b"p", b"s"
_GREETING_SECONDS = 60.0
_AFTER_SUSPENSION = 2.0  # If the whole machine was suspended, the launcher is only just waking too.
_NO_ANSWER = "Lost the tracker: this process's launcher does not answer"
_READ_BYTES = 64 * 1024
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)
_parse_down = pb.Down.FromString
SHORTCUT, SHORTCUT_SECONDS = "Enter", 0.25


def frame(data: bytes) -> bytes:
    return LENGTH.pack(len(data)) + data


class LauncherRoute:
    """Both the route and its one transport. The stream is never opened again, since only our end can break it."""

    address = endpoint = Address("launcher", 0)
    own_host = "127.0.0.1"
    source = "this process's launcher"

    def __init__(self, path: str, ticket: str) -> None:
        """Raises Rejected, or OSError if this process must dial the tracker itself."""
        self._path = path
        self._ticket = ticket
        self._sockets: set[_SelfClosingSocket] = set()
        self._idle: dict[str, _Wire] = {}
        self._wire: _Wire | None = self._open("Session")
        self._shortcut: _Wire | None = None
        self._was_answered = False
        self._heartbeat = 0.0

    def reach(self, session: Session) -> "LauncherRoute":
        if self._wire is None:
            raise DialError.at(Stage.STALE, self.address, "it has ended this process's stream")
        self._heartbeat = session.timeouts.heartbeat
        return self

    def explain(self, connection: object, error: CallError) -> DialError:
        return DialError.at(Stage.CONNECTION, self.address, str(error))

    def session(self, first: bytes) -> "_SessionStream":
        wire, self._wire = self._wire, None
        assert wire is not None
        return _SessionStream(wire, first, self._heartbeat)

    def shortcut(self, enter: pb.Up) -> pb.Down | None:
        """Tries a collective on the caller's own thread, which saves two hops between threads, and most of the time.

        None means that the session must take over: the wait is long, or the launcher has other news. The launcher
        then sees the same arrival twice, and counts it once. A connection is used again only after a whole answer.
        """
        wire, was_answered, self._was_answered = self._shortcut, self._was_answered, False
        try:
            if not (wire and was_answered):
                self._discard(wire)
                wire = self._shortcut = self._open(SHORTCUT, SHORTCUT_SECONDS)
            wire.send(enter.SerializeToString())
            data = wire.receive()
        except OSError:
            return None
        self._was_answered = bool(data)
        return _parse_down(data) if data else None

    def call(self, method: str, request: Message, reply: type[_Reply], timeout: float | None = None) -> _Reply:
        (only,) = self.pages(method, request, reply, timeout)
        return only

    def pages(
        self, method: str, request: Message, page: type[_Reply], timeout: float | None = None
    ) -> Iterator[_Reply]:
        """Raises CallError."""
        wire = None
        try:
            wire = self._idle.pop(method, None) or self._open(method)
            wire.socket.settimeout(timeout)
            wire.send(request.SerializeToString())
            while (data := wire.receive()).startswith(PAGE):
                yield page.FromString(data[1:])
        except OSError as error:
            self._discard(wire)
            code = "DEADLINE_EXCEEDED" if isinstance(error, TimeoutError) else "UNAVAILABLE"
            raise CallError(code, str(error)) from None
        self._idle[method] = wire
        if status := data[1:].decode():
            code, _, detail = status.partition(" ")
            raise CallError(code, detail)

    def close(self) -> None:
        for one in list(self._sockets):
            with contextlib.suppress(OSError):
                one.shutdown(socket.SHUT_RDWR)  # This wakes a reader. Each is closed once nothing uses it.
        self._sockets, self._idle = set(), {}

    def disown(self) -> None:
        with open(os.devnull) as nothing:
            for one in self._sockets:
                os.dup2(nothing.fileno(), one.fileno(), inheritable=False)

    def _discard(self, wire: "_Wire | None") -> None:
        if wire:
            self._sockets.discard(wire.socket)
            wire.socket.close()

    def _open(self, method: str, timeout: float = _GREETING_SECONDS) -> "_Wire":
        wire = _Wire(_SelfClosingSocket(socket.AF_UNIX))
        wire.socket.settimeout(timeout)
        wire.socket.connect(self._path)
        wire.send(f"{method} {self._ticket} ".encode() + install.own().encode())
        if theirs := wire.receive():
            words = mismatch("this process", install.with_origin(), "its launcher", Install.decode(theirs))
            raise rejected(reasons.VERSION, words)
        self._sockets.add(wire.socket)
        return wire


class _SelfClosingSocket(socket.SocketType):
    __del__ = socket.SocketType.close  # With no warning, and in C: a finaliser in Python could swallow a Ctrl-C.


class _Wire:
    def __init__(self, connected: _SelfClosingSocket) -> None:
        self.socket = connected
        self._unread = bytearray()

    def send(self, data: bytes) -> None:
        self.socket.sendall(frame(data), _NO_SIGPIPE)

    def receive(self) -> bytes:
        """Raises OSError. After a timeout, it can be called again."""
        unread = self._unread
        while len(unread) < LENGTH.size or len(unread) < (end := LENGTH.size + LENGTH.unpack_from(unread)[0]):
            if not (data := self.socket.recv(_READ_BYTES)):
                raise ConnectionResetError("the launcher has closed the connection")
            unread += data
        data = bytes(unread[LENGTH.size : end])
        del unread[:end]
        return data


class _SessionStream:
    def __init__(self, wire: _Wire, first: bytes, heartbeat: float) -> None:
        self._wire = wire
        self._heartbeat = heartbeat
        # The kernel's own timeouts. Python's would add a call to `poll` before each read and write.
        wire.socket.settimeout(None)
        self._set_timeout(socket.SO_RCVTIMEO, heartbeat)
        self._set_timeout(socket.SO_SNDTIMEO, heartbeat)
        self.send(first)
        self.replies = self._read()

    def send(self, data: bytes) -> None:
        try:
            self._wire.send(data)
        except OSError:  # Half a frame may have gone.
            self.close()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._wire.socket.shutdown(socket.SHUT_RDWR)

    def _read(self) -> Iterator[bytes]:
        """The launcher sends an empty frame now and then. One that is frozen could never tell us of a failure."""
        silences = 0
        while True:
            try:
                data = self._wire.receive()
            except BlockingIOError:
                silences += 1
                self._set_timeout(socket.SO_RCVTIMEO, _AFTER_SUSPENSION if silences == 1 else 0)
                if silences == 2:
                    yield pb.Down(absence=_NO_ANSWER).SerializeToString()
                continue
            except OSError as error:
                raise CallError("UNAVAILABLE", str(error)) from None
            if silences:
                self._set_timeout(socket.SO_RCVTIMEO, self._heartbeat)
                if silences > 1:
                    yield pb.Down(absence="").SerializeToString()
                silences = 0
            if data:
                yield data

    def _set_timeout(self, option: int, seconds: float) -> None:
        whole, part = divmod(seconds, 1) if seconds < 1e8 else (0, 0)
        with contextlib.suppress(OSError):
            self._wire.socket.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", int(whole), int(part * 1e6)))
