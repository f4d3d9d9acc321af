"""What a link needs of a connection to the tracker."""

from collections.abc import Iterator
from typing import Protocol


class CallError(Exception):
    """A call or a stream ended badly."""

    def __init__(self, code: str, detail: str, refusal: str = "") -> None:
        """`code` is the name of gRPC's status, and `refusal` one of `tracker_proto.reasons`."""
        super().__init__(detail)
        self.code = code
        self.refusal = refusal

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
