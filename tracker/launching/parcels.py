"""Bytes of any size, on a stream that only the caller and its own launchers hold. Nothing here unpickles them.

A parcel travels in pieces, so that several hosts' can share one stream, and a cut link spoils only its own. A piece is
a line that gives its size, and then its bytes. An empty piece ends its parcel. Other lines may come between pieces,
since a far shell's start-up files print to the same stream.
"""

import enum
import re
import zlib
from collections.abc import Iterator
from typing import IO, NamedTuple

_PIECE_BYTES = 1 << 20
_HEAD = re.compile(rb"(.*)tracker-parcel (returned|raised|outcome) (\d{1,7}) (\d{1,7}) (\d{1,10})\n", re.DOTALL)


class Kind(str, enum.Enum):
    RETURNED = "returned"
    RAISED = "raised"
    OUTCOME = "outcome"
    """The job's, as JSON. It comes last, and only from the first launcher."""


class Piece(NamedTuple):
    kind: Kind
    rank: int
    data: bytes

    def encode(self) -> bytes:
        head = f"tracker-parcel {self.kind.value} {self.rank} {len(self.data)} {zlib.crc32(self.data)}\n"
        return head.encode() + self.data


def file_name(kind: Kind, rank: int) -> str:
    """Under which a rank leaves its parcel in its launcher's private folder."""
    return f"{kind.value}-{rank}"


def split(kind: Kind, rank: int, source: IO[bytes]) -> Iterator[Piece]:
    while data := source.read(_PIECE_BYTES):
        yield Piece(kind, rank, data)
    yield Piece(kind, rank, b"")


def read(stream: IO[bytes]) -> Iterator[Piece | str]:
    """The pieces, and the lines between them. A parcel with a damaged piece never ends."""
    spoiled = set()
    while line := stream.readline(_PIECE_BYTES):
        if not (head := _HEAD.fullmatch(line)):
            yield line.decode(errors="replace").rstrip("\r\n")
            continue
        if head[1]:
            yield head[1].decode(errors="replace")
        piece = Piece(Kind(head[2].decode()), int(head[3]), stream.read(size := int(head[4])))
        if len(piece.data) != size or zlib.crc32(piece.data) != int(head[5]):
            spoiled.add((piece.kind, piece.rank))
        if (piece.kind, piece.rank) not in spoiled:
            yield piece
