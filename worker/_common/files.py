"""Reading and writing whole files."""

import contextlib
import os
from collections.abc import Iterator

from tracker_proto import limits

_Path = str | os.PathLike[str]


def read_text(path: str) -> str:
    """A file that a user has saved. Raises ValueError, whose message is the reason and leaves the path out."""
    try:
        with open(os.path.expanduser(path), encoding="utf-8-sig") as file:
            text = file.read(limits.ADDRESS_FILE_BYTES + 1)
    except OSError as error:
        raise ValueError(error.strerror) from None
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8; save it as UTF-8") from None
    if len(text) > limits.ADDRESS_FILE_BYTES:
        raise ValueError("it is over 16 MiB; is this the right file?")
    return text


def read_or_empty(path: _Path) -> str:
    """One of the kernel's files, without the spaces around it. Empty if there is none."""
    try:
        with open(path, "rb", buffering=0) as file:
            return os.fsdecode(file.read()).strip()
    except OSError:
        return ""


@contextlib.contextmanager
def draft_of(path: _Path) -> Iterator[str]:
    """A free name beside the path, for a file that takes its place once it is whole. A draft left over is removed."""
    draft = os.path.join(os.path.dirname(path), f".tracker-{os.urandom(8).hex()}")
    try:
        yield draft
    finally:
        with contextlib.suppress(OSError):
            os.unlink(draft)


def read_pem(path: str, origin: str) -> bytes:
    """A certificate or key as people save it. The text around it may be in any encoding."""
    try:
        with open(os.path.expanduser(path), encoding="utf-8-sig", errors="replace") as file:
            text = file.read(1 << 22)
    except OSError as error:
        raise ValueError(f"Cannot read {origin} {path}: {error.strerror}") from None
    if "-----BEGIN " not in text:
        raise ValueError(f"{origin} {path} is not in PEM format")
    return "".join(f"{line.strip()}\n" for line in text.splitlines() if line.strip()).encode()
