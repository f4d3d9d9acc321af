"""Reads address files."""

from tracker_proto.address_file import AddressFile, parse
from tracker_proto.errors import AddressFileEmpty, AddressFileUnreadable
from worker._common import files


def read_text(path: str) -> str:
    """The text of any file that lists addresses. Raises unless there is some."""
    try:
        text = files.read_text(path)
    except ValueError as error:
        raise AddressFileUnreadable(f"Failed to read address file {path}: {error}") from None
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
