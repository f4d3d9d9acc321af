"""What a link needs of a connection to the tracker."""

from collections.abc import Iterator
from typing import Any, Protocol, TypeVar

from google.protobuf.message import Message

from tracker_proto.addresses import Address
from worker._client.retry import DialError
from worker._client.session import Session

_Reply = TypeVar("_Reply", bound=Message)


class CallError(Exception):
    """A call or a stream ended badly."""

    def __init__(self, code: str, detail: str, refusal: str = "", install: bytes = b"") -> None:
        """`code` is the name of gRPC's status, and `refusal` one of `tracker_proto.reasons`."""
        super().__init__(detail)
        self.code = code
        self.refusal = refusal
        self.install = install
        """That of the tracker which has refused."""

    @property
    def is_our_fault(self) -> bool:
        """The tracker has read the request and will not have it, so repeating it cannot help."""
        return self.code == "INVALID_ARGUMENT"


class Stream(Protocol):
    replies: Iterator[bytes]
    """Raises CallError if the stream ends badly."""

    def send(self, data: bytes) -> None:
        """Never blocks. Does nothing once the stream has ended."""

    def close(self) -> None: ...


class Transport(Protocol):
    """To the tracker over gRPC, or to the launcher that speaks for us."""

    address: Address
    endpoint: Address
    own_host: str

    def session(self, first: bytes) -> Stream: ...

    def call(self, method: str, request: Message, reply: type[_Reply], timeout: float | None = None) -> _Reply: ...

    def pages(
        self, method: str, request: Message, page: type[_Reply], timeout: float | None = None
    ) -> Iterator[_Reply]: ...

    def close(self) -> None: ...

    def disown(self) -> None:
        """In a forked child: lets go of what was inherited, so that the parent's death is noticed."""


class Route(Protocol):
    """How a link gets its transports."""

    @property
    def source(self) -> str: ...

    def reach(self, session: Session) -> Transport:
        """Raises DialError."""

    def explain(self, connection: Any, error: CallError) -> DialError:
        """The meaning of the error that ended a first call on one of its own transports."""
