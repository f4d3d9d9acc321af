"""One gRPC channel to one tracker, and what its errors mean."""

import contextlib
import enum
import importlib
import os
import socket
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from google.protobuf.message import Message

from tracker_proto import channel as wire
from tracker_proto import limits, reasons
from tracker_proto.addresses import Address, as_ip, is_loopback
from tracker_proto.installs import Install, mismatch
from worker._client import tls
from worker._client.retry import DialError, Stage
from worker._client.stream import Metadata, call_errors, open_stream
from worker._client.transport import CallError, Stream
from worker._common import install, tcp
from worker._common.reports import rejected
from worker._common.rpc import grpc
from worker._common.text import inert
from worker._common.tokens import NO_AUTH, read_user_token

_Reply = TypeVar("_Reply", bound=Message)
_TCP_SECONDS, _HANDSHAKE_SECONDS, _ASKING_SECONDS = 1.5, 5.0, 2.0
_ELSEWHERE = {reasons.STANDBY: Stage.STANDBY, reasons.STALE: Stage.STALE}
_REFUSED = {reasons.UNAUTHENTICATED: Stage.TOKEN, reasons.WRONG_JOB: Stage.JOB}
_NO_TRACKER = "the port is open, but no tracker answers"
_LOST_PACKETS = "If it runs, large packets such as TLS's handshake may be lost: check this host's MTU"

# gRPC would import this on the first call, so in each forked worker, where it takes a third of the join.
with contextlib.suppress(ImportError):
    importlib.import_module("grpc._channel")


class Encryption(enum.Enum):
    CLEAR = "not encrypted"
    TOKEN = "encrypted with the token's certificate"
    OWN_FILES = "encrypted with the certificate that TRACKER_TLS_CA vouches for"


@dataclass(frozen=True)
class Credentials:
    """What a caller shows on every call."""

    token: str
    job: str
    instance: str
    outlives_job: bool = False
    """The token is the user's own, or TRACKER_TOKEN."""
    plaintext: bool = False

    def metadata(self) -> Metadata:
        pairs: dict[str, str | bytes] = {
            wire.INSTANCE_KEY: self.instance,
            wire.PROTOCOL_KEY: wire.PROTOCOL,
            wire.INSTALL_KEY: install.own().encode(),
            wire.TOKEN_KEY: self.token and f"Bearer {self.token}",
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
        raise DialError.at(Stage.NAME, address, f"the name does not resolve ({error.strerror or error})") from None
    return list(dict.fromkeys(Address(str(entry[4][0]), address.port) for entry in found))


class Connection:
    def __init__(self, address: Address, endpoint: Address, credentials: Credentials, heartbeat_timeout: float) -> None:
        """`endpoint` is `address`, resolved."""
        self.address = address
        self.endpoint = endpoint
        self._stream: Stream | None = None
        self._options = wire.client_options(heartbeat_timeout)
        with self._tcp() as plain:
            if not credentials.token and (token := read_user_token()):  # A first tracker has made it just now.
                credentials = replace(credentials, token=token, outlives_job=True)
            self._credentials, self._metadata = credentials, credentials.metadata()
            self.token = credentials.token
            self.own_host = str(plain.getsockname()[0])
            self.encryption = self._choose_encryption(plain)
        self._channel = self._open(self.encryption, credentials.token)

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

    def stream(self, method: str, first: Message) -> Stream:
        """Raises CallError. The caller closes it."""
        with call_errors():
            return open_stream(self._channel, f"/{wire.SERVICE}/{method}", self._metadata, first.SerializeToString())

    def close(self) -> None:
        if self._stream:
            self._stream.close()
        self._channel.close()

    def explain(self, error: CallError) -> DialError:
        """The meaning of the error that ended a first call."""
        try:
            return self._meaning_of(error) or self._why_no_answer() or self._silence()
        except DialError as failure:
            return failure

    def _choose_encryption(self, plain: socket.socket) -> Encryption:
        """Across a network, nothing that the other side does can turn encryption off."""
        if tls.has_own_files():
            if self._credentials.plaintext:
                raise ValueError(
                    "--plaintext or TRACKER_PLAINTEXT turns TLS off, and TRACKER_TLS_* turn it on; set one"
                )
            return Encryption.OWN_FILES
        if self._credentials.plaintext:
            return Encryption.CLEAR
        if not (is_loopback(self.endpoint.host) and self._answers_in_clear(plain, _HANDSHAKE_SECONDS)):
            return Encryption.TOKEN
        # With no certificate to go by, the system says whose the port is. Root could read the token in any case.
        if self._credentials.outlives_job and (ip := as_ip(self.endpoint.host)):
            owner = tcp.owner_of_port(ip.packed, self.endpoint.port)
            if owner not in (None, 0, os.geteuid()):
                raise self._mismatch(
                    f"the port belongs to another user ({owner}) and does not encrypt, so it is not given your token; "
                    "if that is your tracker, set TRACKER_PLAINTEXT=on"
                )
        return Encryption.CLEAR

    def _open(self, encryption: Encryption, token: str) -> grpc.Channel:
        endpoint = self.endpoint
        target = f"{'ipv6' if ':' in endpoint.host else 'ipv4'}:{endpoint}".replace("%", "%25")  # No resolver starts.
        if encryption is Encryption.CLEAR:
            return grpc.insecure_channel(target, self._options)
        secured, options = (
            tls.by_token(token or NO_AUTH) if encryption is Encryption.TOKEN else tls.by_own_files(self.address)
        )
        return grpc.secure_channel(target, secured, [*self._options, *options])

    def _meaning_of(self, error: CallError) -> DialError | None:
        """None if nothing has answered."""
        if error.refusal in _ELSEWHERE:
            return DialError.at(_ELSEWHERE[error.refusal], self.address, inert(str(error)))
        if error.refusal and (theirs := Install.decode(error.install)).protocol != wire.PROTOCOL:
            words = mismatch("this process", install.with_origin(), "the tracker", theirs)
            return DialError(Stage.VERSION, rejected(reasons.VERSION, words))
        if error.refusal:
            return DialError(_REFUSED.get(error.refusal, Stage.VERSION), rejected(error.refusal, str(error)))
        if error.code == "UNIMPLEMENTED":
            return DialError.at(Stage.CONNECTION, self.address, "the server there is not a tracker")
        if error.is_our_fault or error.code == "RESOURCE_EXHAUSTED":
            return DialError.at(Stage.CONNECTION, self.address, inert(str(error)))
        return self._silence() if error.code == "DEADLINE_EXCEEDED" else None

    def _why_no_answer(self) -> DialError | None:
        """Asks again with no token, in whichever way the server speaks. What it says only chooses the error."""
        with self._tcp() as plain:
            is_clear = self._answers_in_clear(plain, _TCP_SECONDS)
        if is_clear and self.encryption is Encryption.CLEAR:
            return None
        answer = self._ask_without_token(Encryption.CLEAR if is_clear else Encryption.TOKEN)
        meaning = self._meaning_of(answer) if answer else None
        if meaning and meaning.stage not in (Stage.TOKEN, Stage.JOB, Stage.STANDBY):
            return meaning
        if answer and not (meaning or answer.code == "ABORTED"):  # No tracker of ours has answered in that way.
            why = None if is_clear else tls.mismatch(self.endpoint, self.address.host)
            return self._mismatch(why) if why else None
        if is_clear:
            own_files = self.encryption is Encryption.OWN_FILES
            remedy = "unset TRACKER_TLS_CA" if own_files else "give this side --plaintext or TRACKER_PLAINTEXT=on too"
            return self._mismatch(f"the tracker does not use TLS, as under --plaintext or on loopback; {remedy}")
        if self.encryption is Encryption.CLEAR:
            return self._mismatch("the tracker encrypts, and this side has --plaintext or TRACKER_PLAINTEXT; drop that")
        if self.encryption is Encryption.OWN_FILES:
            return self._mismatch("the tracker has no --tls-cert, and encrypts by its token; unset TRACKER_TLS_CA")
        return meaning

    def _ask_without_token(self, encryption: Encryption) -> CallError | None:
        """The token's name is no secret, and lets the tracker tell a wrong token from a mishap."""
        is_by_token = encryption is Encryption.TOKEN and self.encryption is Encryption.TOKEN
        name = tls.name_of(self._credentials.token or NO_AUTH) if is_by_token else NO_AUTH
        shown = (*replace(self._credentials, token="").metadata(), (wire.TOKEN_NAME_KEY, name))
        try:
            with call_errors(), self._open(encryption, NO_AUTH) as channel:
                probe: Any = channel.unary_unary(f"/{wire.SERVICE}/Probe")
                probe(b"", timeout=_ASKING_SECONDS, metadata=shown)
        except CallError as error:
            return error
        return None

    def _answers_in_clear(self, plain: socket.socket, seconds: float) -> bool:
        try:
            plain.settimeout(seconds)
            return tls.answers_in_clear(plain)
        except OSError:
            raise self._silence() from None

    def _silence(self) -> DialError:
        why = _NO_TRACKER if is_loopback(self.endpoint.host) else f"{_NO_TRACKER}. {_LOST_PACKETS}"
        return DialError.at(Stage.CONNECTION, self.address, why, silent=True)

    def _mismatch(self, why: str) -> DialError:
        return DialError.at(Stage.TLS, self.address, f"TLS mismatch: {why}")

    @contextlib.contextmanager
    def _tcp(self) -> Iterator[socket.socket]:
        """A plain connection tells why a port is dead, and which of our addresses routes there. gRPC tells neither."""
        with contextlib.ExitStack() as opened:
            try:
                family = socket.AF_INET6 if ":" in self.endpoint.host else socket.AF_INET
                plain = opened.enter_context(socket.socket(family))
                plain.settimeout(_TCP_SECONDS)
                plain.connect(self.endpoint)
                if plain.getsockname() == plain.getpeername():  # A closed local port can connect to itself.
                    raise ConnectionRefusedError(0, "Connection refused")
            except OSError as error:
                silent, why = not isinstance(error, ConnectionRefusedError), error.strerror or "No answer"
                raise DialError.at(Stage.CONNECTION, self.address, why, silent=silent) from None
            yield plain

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
