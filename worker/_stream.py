"""A bidirectional gRPC stream that any thread may write to, and one thread reads.

grpcio's public API adds two threads to a stream, which hand each message on and wake fifteen times a second. That is
a quarter of a barrier's time, so we use the layer under it. That layer is private: where it does not fit, the public
API stands in.
"""

import collections
import queue
import threading
from collections.abc import Iterator
from typing import Any, Protocol

from tracker_proto.channel import grpc

Metadata = tuple[tuple[str, str | bytes], ...]


class Stream(Protocol):
    replies: Iterator[bytes]
    """Raises RpcError if the stream ends badly."""

    def send(self, data: bytes) -> None:
        """Never blocks. Does nothing once the stream has ended."""

    def close(self) -> None: ...


def open_stream(channel: grpc.Channel, method: str, metadata: Metadata, first: bytes) -> Stream:
    try:
        return _Direct(channel, method, metadata, first)
    except (AttributeError, TypeError):
        return _Public(channel, method, metadata, first)


class _Public:
    def __init__(self, channel: Any, method: str, metadata: Metadata, first: bytes) -> None:
        self._outgoing: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self.send(first)
        self.replies: Iterator[bytes] = channel.stream_stream(method)(iter(self._outgoing.get, None), metadata=metadata)

    def send(self, data: bytes) -> None:
        self._outgoing.put(data)

    def close(self) -> None:
        self._outgoing.put(None)


class _Ended(grpc.RpcError):
    def __init__(self, status: Any) -> None:
        super().__init__(status.details())
        self._status = status
        self.details, self.trailing_metadata = status.details, status.trailing_metadata  # type: ignore[method-assign]

    def code(self) -> grpc.StatusCode:
        return next(code for code in grpc.StatusCode if code.value[0] == self._status.code())


class _Direct:
    def __init__(self, channel: Any, method: str, metadata: Metadata, first: bytes) -> None:
        self._core = core = vars(grpc)["_cython"].cygrpc
        self._lock = threading.RLock()  # A signal handler may send while its thread is sending.
        self._unsent: collections.deque[bytes] = collections.deque()
        self._writing = True  # gRPC takes one write at a time.
        batches = (
            ((core.SendInitialMetadataOperation(metadata, 0), core.SendMessageOperation(first, 0)), "written"),
            ((core.ReceiveInitialMetadataOperation(0), core.ReceiveMessageOperation(0)), "read"),
            ((core.ReceiveStatusOnClientOperation(0),), "status"),
        )
        self._call = channel._channel.segregated_call(0, method.encode(), None, None, metadata, None, batches)
        self.replies = self._read()

    def send(self, data: bytes) -> None:
        with self._lock:
            self._unsent.append(data)
            self._write_next()

    def close(self) -> None:
        self._call.cancel(grpc.StatusCode.CANCELLED.value[0], "closed")

    def _write_next(self) -> None:
        if self._unsent and not self._writing:
            self._writing = True
            if not self._call.operate((self._core.SendMessageOperation(self._unsent.popleft(), 0),), "written"):
                self._writing = False

    def _is_writing(self) -> bool:
        with self._lock:
            return self._writing

    def _read(self) -> Iterator[bytes]:
        """gRPC frees the call once every operation's event has been taken."""
        status, reading = None, True
        while reading or status is None or self._is_writing():
            event = self._call.next_event()
            if event.tag == "written":
                self._writing = False
                if self._unsent:  # Usually not, and then the writer, who still has the lock, is not waited for.
                    with self._lock:
                        self._write_next()
            elif event.tag == "status":
                status = event.batch_operations[0]
            elif (data := event.batch_operations[-1].message()) is None:
                reading = False
            else:
                reading = self._call.operate((self._core.ReceiveMessageOperation(0),), "read")
                yield data
        if status.code() != grpc.StatusCode.OK.value[0]:
            raise _Ended(status)
