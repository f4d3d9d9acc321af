"""Writes that arrive whole."""

import io
import os
import select
from typing import TextIO


def write_bytes(fd: int, data: bytes) -> None:
    """A signal can cut any write short, and another process may have made the descriptor non-blocking."""
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(fd, rest) :]
        except BlockingIOError:
            writable = select.poll()
            writable.register(fd, select.POLLOUT)
            writable.poll()


def write_text(stream: TextIO, text: str) -> None:
    """Past Python's own buffering, which drops the rest of a short write, and holds a lock while a pipe is full."""
    encoding = getattr(stream, "encoding", None) or "utf-8"
    data = text.encode(encoding, "backslashreplace")
    if (fd := _descriptor(stream)) is None:
        stream.write(data.decode(encoding))
        stream.flush()
    else:
        write_bytes(fd, data)


def _descriptor(stream: TextIO) -> int | None:
    """None for a stand-in, such as a notebook's or gzip's, whose text must go through it."""
    if type(stream) is not io.TextIOWrapper:
        return None
    return stream.fileno() if isinstance(getattr(stream.buffer, "raw", stream.buffer), io.FileIO) else None
