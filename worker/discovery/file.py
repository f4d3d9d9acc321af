"""An address file, by argument or by TRACKER_ADDRESS_FILE."""

import os

from tracker_proto import address_file
from worker._report import trace
from worker._settings import settings
from worker.discovery.found import Discovery, candidates


def find() -> Discovery | None:
    path = settings.address_file
    return read(path, "TRACKER_ADDRESS_FILE") if path else None


def read(path: str, source: str) -> Discovery:
    path = os.path.expanduser(path)
    if not os.path.exists(path):
        address_file.refresh_directory(path)
    content = address_file.read(path)
    trace("discovery", "file", f"{path}: {content!r}")
    return candidates(source, content.addresses, content)
