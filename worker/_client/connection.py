"""One gRPC channel to one tracker, and what its errors mean."""

import contextlib
import importlib
import os
import socket
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from google.protobuf.message import Message

from tracker_proto import channel as wire
from tracker_proto import limits, reasons
from tracker_proto.addresses import Address, as_ip
from worker._client import tls
from worker._client.retry import DialError, Step
from worker._client.stream import Metadata, call_errors, open_stream
from worker._client.transport import CallError, Stream
from worker._common.reports import rejected
from worker._common.rpc import grpc
from worker._common.text import inert
from worker._common.tokens import read_user_token

_Reply = TypeVar("_Reply", bound=Message)
_TCP_SECONDS = 1.5
_ELSEWHERE = {reasons.STANDBY: Step.STANDBY, reasons.STALE: Step.STALE}
_REFUSED = {reasons.UNAUTHENTICATED: Step.TOKEN, reasons.WRONG_JOB: Step.JOB}

# gRPC would import this on the first call, so in each forked worker, where it takes a third of the join.
with contextlib.suppress(ImportError):
    importlib.import_module("grpc._channel")


@dataclass(frozen=True)
class Credentials:
    """What a caller shows on every call."""

    token: str
    job: str
    instance: str

    def metadata(self) -> Metadata:
        token = self.token or read_user_token()
        pairs: dict[str, str | bytes] = {
            wire.INSTANCE_KEY: self.instance,
            wire.TOKEN_KEY: token and f"Bearer {token}",
            wire.JOB_KEY: self.job.encode(),
        }
        return tuple((key, value) for key, value in pairs.items() if value)


def resolve(address: Address) -> list[Address]:
    """By the system's resolver, afresh each time."""
    if as_ip(address.host):
        return [address]
    try:
        found = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
    except OSError as error:
        raise DialError.at(Step.NAME, address, f"the name does not resolve ({error.strerror or error})") from None
    return list(dict.fromkeys(Address(str(entry[4][0]), address.port) for entry in found))


class Connection:
    def __init__(self, address: Address, endpoint: Address, credentials: Credentials, heartbeat_timeout: float) -> None:
        """`endpoint` is `address`, resolved."""
        self.address = address
        self.endpoint = endpoint
        self.own_host = self._try_tcp()
        self._stream: Stream | None = None
        self._metadata = credentials.metadata()
        options = wire.client_options(heartbeat_timeout)
        target = f"{'ipv6' if ':' in endpoint.host else 'ipv4'}:{endpoint}".replace("%", "%25")  # No resolver starts.
        if secured := tls.credentials():
            self._channel = grpc.secure_channel(target, secured, [*options, ("grpc.default_authority", str(address))])
        else:
            self._channel = grpc.insecure_channel(target, options)

    def call(self, method: str, request: Message, reply: type[_Reply], timeout: float | None = None) -> _Reply:
        """Raises CallError."""
        path, data, size = f"/{wire.SERVICE}/{method}", request.SerializeToString(), limits.LOG_PART_BYTES
        with call_errors():
            is_whole = len(data) <= size
            invoke: Any = self._channel.unary_unary(path) if is_whole else self._channel.stream_unary(path)
            sent = data if is_whole else (data[start : start + size] for start in range(0, len(data), size))
            return reply.FromString(invoke(sent, timeout=timeout, metadata=self._metadata))

    def pages(
        self, method: str, request: Message, page: type[_Reply], timeout: float | None = None
    ) -> Iterator[_Reply]:
        """Raises CallError."""
        with call_errors():
            invoke: Any = self._channel.unary_stream(f"/{wire.SERVICE}/{method}")
            yield from map(
                page.FromString, invoke(request.SerializeToString(), timeout=timeout, metadata=self._metadata)
            )

    def session(self, first: bytes) -> Stream:
        self._stream = open_stream(self._channel, f"/{wire.SERVICE}/Session", self._metadata, first)
        return self._stream

    def close(self) -> None:
        if self._stream:
            self._stream.close()
        self._channel.close()

    def explain(self, error: CallError, check_tls: bool) -> DialError:
        """The meaning of the error that ended a first call."""
        if error.refusal in _ELSEWHERE:
            return DialError.at(_ELSEWHERE[error.refusal], self.address, inert(str(error)))
        if error.refusal:
            return DialError(_REFUSED.get(error.refusal, Step.VERSION), rejected(error.refusal, str(error)))
        if error.code == "UNIMPLEMENTED":
            return DialError.at(Step.CONNECTION, self.address, "the server there is not a tracker")
        if error.is_our_fault or error.code == "RESOURCE_EXHAUSTED":
            return DialError.at(Step.CONNECTION, self.address, inert(str(error)))
        if check_tls and (why := tls.mismatch(self.endpoint, self.address.host)):
            return DialError.at(Step.TLS, self.address, f"TLS mismatch: {why}")
        return DialError.at(Step.CONNECTION, self.address, "the port is open, but no tracker answers", silent=True)

    def _try_tcp(self) -> str:
        """A plain connection tells why a port is dead, and which of our addresses routes there. gRPC tells neither."""
        try:
            with socket.socket(socket.AF_INET6 if ":" in self.endpoint.host else socket.AF_INET) as plain:
                plain.settimeout(_TCP_SECONDS)
                plain.connect(self.endpoint)
                if plain.getsockname() == plain.getpeername():  # A closed local port can connect to itself.
                    raise ConnectionRefusedError(0, "Connection refused")
                return str(plain.getsockname()[0])
        except OSError as error:
            silent = not isinstance(error, ConnectionRefusedError)
            raise DialError.at(Step.CONNECTION, self.address, error.strerror or "No answer", silent=silent) from None

    def disown(self) -> None:
        """In a forked child: lets go of the inherited socket, so that the tracker notices the parent's death."""
        with open(os.devnull) as nothing:
            for fd in map(int, os.listdir("/dev/fd")):
                if _peer_of(fd) == (as_ip(self.endpoint.host), self.endpoint.port):
                    os.dup2(nothing.fileno(), fd, inheritable=False)


def _peer_of(fd: int) -> tuple[object, object] | None:
    try:
        borrowed = socket.socket(fileno=fd)
    except OSError:
        return None
    try:
        peer = borrowed.getpeername()
        return (as_ip(peer[0]), peer[1]) if isinstance(peer, tuple) else None
    except OSError:
        return None
    finally:
        borrowed.detach()
