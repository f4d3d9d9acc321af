"""One gRPC channel to one tracker, and what its errors mean."""

import contextlib
import importlib
import math
import os
import socket
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from google.protobuf.message import Message

from tracker_proto import channel as wire
from tracker_proto.addresses import Address, as_ip
from tracker_proto.channel import grpc
from tracker_proto.errors import TrackerError, TrackerUnreachable
from tracker_proto.reports import rejected
from tracker_proto.text import inert
from tracker_proto.tokens import read_user_token
from worker import _tls
from worker._stream import Metadata, Stream, open_stream

_Reply = TypeVar("_Reply", bound=Message)
_TCP_SECONDS = 1.5

# gRPC would import this on the first call, so in each forked worker, where it takes a third of the join.
with contextlib.suppress(ImportError):
    importlib.import_module("grpc._channel")


class Setback(Exception):
    """An attempt failed, but the next may not."""

    def __init__(self, step: str, error: TrackerError, patience: float = math.inf, silent: bool = False) -> None:
        self.step = step
        self.error = error
        self.patience = patience
        """For how long this one setback is worth retrying."""
        self.silent = silent
        """Nothing answered, so the tracker may be only paused or cut off."""

    @classmethod
    def at(cls, step: str, address: Address, why: str, patience: float = math.inf, silent: bool = False) -> "Setback":
        return cls(step, TrackerUnreachable(f"Failed to connect to {address}: {why}"), patience, silent)


@dataclass(frozen=True)
class Pass:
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
        raise Setback.at("name", address, f"the name does not resolve ({error.strerror or error})") from None
    return list(dict.fromkeys(Address(str(entry[4][0]), address.port) for entry in found))


class Connection:
    def __init__(self, address: Address, endpoint: Address, pass_: Pass, heartbeat_timeout: float) -> None:
        """`endpoint` is `address`, resolved."""
        self.address = address
        self.endpoint = endpoint
        self.own_host = self._knock()
        self._stream: Stream | None = None
        self._metadata = pass_.metadata()
        options = wire.client_options(heartbeat_timeout)
        target = f"{'ipv6' if ':' in endpoint.host else 'ipv4'}:{endpoint}".replace("%", "%25")  # No resolver starts.
        if credentials := _tls.credentials():
            self._channel = grpc.secure_channel(
                target, credentials, [*options, ("grpc.default_authority", str(address))]
            )
        else:
            self._channel = grpc.insecure_channel(target, options)

    def call(self, method: str, request: Message, reply: type[_Reply], timeout: float | None = None) -> _Reply:
        invoke: Any = self._channel.unary_unary(f"/{wire.SERVICE}/{method}")
        return reply.FromString(invoke(request.SerializeToString(), timeout=timeout, metadata=self._metadata))

    def pages(
        self, method: str, request: Message, page: type[_Reply], timeout: float | None = None
    ) -> Iterator[_Reply]:
        invoke: Any = self._channel.unary_stream(f"/{wire.SERVICE}/{method}")
        return map(page.FromString, invoke(request.SerializeToString(), timeout=timeout, metadata=self._metadata))

    def session(self, first: bytes) -> Stream:
        self._stream = open_stream(self._channel, f"/{wire.SERVICE}/Session", self._metadata, first)
        return self._stream

    def close(self) -> None:
        if self._stream:
            self._stream.close()
        self._channel.close()

    def explain(self, error: Any, check_tls: bool) -> Setback:
        """The meaning of the RpcError that ended a first call."""
        refusal = dict(error.trailing_metadata() or ()).get(wire.REFUSAL_KEY)
        details, code = error.details() or "", error.code()
        if refusal in ("standby", "stale"):
            return Setback.at(refusal, self.address, inert(details))
        if refusal:
            step = {"unauthenticated": "token", "wrong_job": "job"}.get(refusal, "version")
            return Setback(step, rejected(refusal, details), patience=0)
        if code == grpc.StatusCode.UNIMPLEMENTED:
            return Setback.at("connection", self.address, "the server there is not a tracker")
        if code in (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.RESOURCE_EXHAUSTED):
            return Setback.at("connection", self.address, inert(details))
        if check_tls and (why := _tls.mismatch(self.endpoint, self.address.host)):
            return Setback.at("TLS", self.address, f"TLS mismatch: {why}", patience=0.5)
        return Setback.at("connection", self.address, "the port is open, but no tracker answers", silent=True)

    def _knock(self) -> str:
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
            raise Setback.at("connection", self.address, error.strerror or "No answer", silent=silent) from None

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
