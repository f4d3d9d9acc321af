"""A bidirectional gRPC stream that any thread may write to, and one thread reads.

grpcio's public API adds two threads to a stream, which hand each message on and wake fifteen times a second. They
slow a join by half, so we use the layer under it. That layer is private: where it does not fit, the public API stands
in, as it does under TRACKER_PUBLIC_GRPC.
"""

import collections
import contextlib
import queue
import threading
from collections.abc import Iterator
from typing import Any

from tracker_proto.channel import INSTALL_KEY, REFUSAL_KEY
from worker._client.transport import CallError, Stream
from worker._common.rpc import grpc
from worker._common.settings import settings

Metadata = tuple[tuple[str, str | bytes], ...]


@contextlib.contextmanager
def call_errors() -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        raise _call_error(error.code(), error) from None
    except ValueError as error:  # The channel has been closed.
        raise CallError("CANCELLED", str(error)) from None


def _call_error(code: grpc.StatusCode, status: Any) -> CallError:
    trailers = dict(status.trailing_metadata() or ())
    return CallError(code.name, status.details() or "", trailers.get(REFUSAL_KEY, ""), trailers.get(INSTALL_KEY, b""))


def open_stream(channel: grpc.Channel, method: str, metadata: Metadata, first: bytes) -> Stream:
    if not settings.public_grpc:
        with contextlib.suppress(AttributeError, KeyError, TypeError):
            return _Direct(channel, method, metadata, first)
    return _Public(channel, method, metadata, first)


class _Public:
    def __init__(self, channel: Any, method: str, metadata: Metadata, first: bytes) -> None:
        self._outgoing: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self.send(first)
        self.replies = self._read(channel.stream_stream(method)(iter(self._outgoing.get, None), metadata=metadata))

    def send(self, data: bytes) -> None:
        self._outgoing.put(data)

    def close(self) -> None:
        self._outgoing.put(None)

    def _read(self, call: Iterator[bytes]) -> Iterator[bytes]:
        with call_errors():
            yield from call


class _Direct:
    def __init__(self, channel: Any, method: str, metadata: Metadata, first: bytes) -> None:
        self._core = core = vars(grpc)["_cython"].cygrpc
        self._lock = threading.Lock()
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
            raise _call_error(next(code for code in grpc.StatusCode if code.value[0] == status.code()), status)
