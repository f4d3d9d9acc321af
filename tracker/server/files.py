"""The two files by which workers find a tracker and get in."""

import contextlib
import dataclasses
import os
import secrets
from collections.abc import Iterator

from tracker_proto import limits
from tracker_proto.address_file import AddressFile, parse
from tracker_proto.errors import DiscoveryError
from worker._common import address_file
from worker._common.files import draft_of
from worker._common.tokens import NO_AUTH, USER_TOKEN_FILE, read_user_token


def user_token(create: bool) -> str:
    """Empty if there is none and none can be made."""
    path = os.path.expanduser(USER_TOKEN_FILE)
    if create and not os.path.exists(path):
        with contextlib.suppress(OSError):
            os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
            with _sibling(path, f"{secrets.token_hex(24)}\n", 0o600) as draft:
                os.link(draft, path)  # Unlike a rename, this lets the first of two trackers win.
    return read_user_token()


def publish(path: str, content: AddressFile, mode: int | None) -> None:
    path = os.path.realpath(path)
    if os.path.exists(path) and not os.path.isfile(path):
        raise ValueError(f"--address-file {path} is not a regular file; choose another path")
    if _holds_other_work(path):
        raise ValueError(f"--address-file {path} holds something else, which would be lost; choose another path")
    usual_mode = 0o644 if content.token in ("", NO_AUTH) else 0o600
    try:
        with _sibling(path, str(content), usual_mode if mode is None else mode) as draft:
            os.replace(draft, path)
    except OSError as error:
        raise ValueError(f"Cannot write --address-file {path}: {error.strerror}; choose another path") from None


def rival(path: str, instance: str) -> AddressFile | None:
    """The file's content, if another tracker wrote it and has not marked its end."""
    with contextlib.suppress(DiscoveryError):
        earlier = address_file.read(path) if os.path.isfile(path) else None
        if earlier and earlier.state == "listening" and earlier.instance != instance:
            return earlier
    return None


def mark_ended(path: str, content: AddressFile, state: str, mode: int | None) -> None:
    """Unless another instance has written the file since, or someone has removed it."""
    with contextlib.suppress(DiscoveryError):
        if address_file.read(path).instance == content.instance:
            publish(path, dataclasses.replace(content, state=state), mode)


def _holds_other_work(path: str) -> bool:
    """One line that makes no sense may be an address that was half written."""
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            text = file.read(limits.MIB)
    except OSError:
        return False
    with contextlib.suppress(ValueError):
        parse(text)
        return False
    return len(text.strip().splitlines()) > 1 and "instance=" not in text


@contextlib.contextmanager
def _sibling(path: str, text: str, mode: int) -> Iterator[str]:
    with draft_of(path) as draft:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fchmod(file.fileno(), mode)
            os.fsync(file.fileno())
        yield draft
