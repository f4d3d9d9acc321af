"""The address file: addresses, then optional `key=value` lines. docs/discovery.md describes the format."""

import contextlib
import os
import re
from dataclasses import dataclass, field

from tracker_proto import limits
from tracker_proto.addresses import Address, parse_addresses
from tracker_proto.errors import AddressFileEmpty, AddressFileUnreadable

_KEYS = ("instance", "job", "token", "state")
_TRAILING_COMMENT = re.compile(r"\s#.*")


@dataclass(frozen=True)
class AddressFile:
    addresses: tuple[Address, ...]
    instance: str = ""
    job: str = ""
    token: str = field(default="", repr=False)
    state: str = ""

    def __str__(self) -> str:
        settings = [f"{key}={getattr(self, key)}" for key in _KEYS if getattr(self, key)]
        return "".join(f"{line}\n" for line in (*self.addresses, *settings))


def parse(text: str) -> AddressFile:
    addresses: list[Address] = []
    values: dict[str, str] = {}
    for line in text.splitlines():
        head = line.partition("#")[0]
        if "=" not in head:
            addresses += parse_addresses(head)
            continue
        key, _, value = _TRAILING_COMMENT.sub("", line).partition("=")
        key, value = key.strip().lower(), value.strip()
        if key in _KEYS:
            values[key] = value.lower() if key in ("instance", "state") else value
    return AddressFile(tuple(dict.fromkeys(addresses)), **values)


def read_text(path: str) -> str:
    """The text of any file that lists addresses. Raises unless there is some."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(limits.ADDRESS_FILE_BYTES + 1)
    except OSError as error:
        raise AddressFileUnreadable(f"Failed to read address file {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise AddressFileUnreadable(f"Failed to read address file {path}: it is not UTF-8; save it as UTF-8") from None
    if len(text) > limits.ADDRESS_FILE_BYTES:
        raise AddressFileUnreadable(f"Failed to read address file {path}: it is over 16 MiB; is this the right file?")
    if not text.strip():
        raise AddressFileEmpty(f"Address file is empty: {path}")
    return text


def read(path: str) -> AddressFile:
    text = read_text(path)
    try:
        content = parse(text)
    except ValueError as error:
        raise AddressFileUnreadable(f"Failed to read address file {path}: {error}") from None
    if not content.addresses:
        raise AddressFileEmpty(f"Address file is empty: {path}")
    return content


def refresh_directory(path: str) -> None:
    """NFS remembers that a file is missing for up to a minute, unless its directory is listed again."""
    with contextlib.suppress(OSError), os.scandir(os.path.dirname(path) or ".") as entries:
        next(entries, None)
