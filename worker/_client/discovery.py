"""Finds the tracker: the arguments first, then our own variables, then a scheduler's."""

import contextlib
import dataclasses
import os
from collections.abc import Callable

from tracker_proto.addresses import parse_addresses
from tracker_proto.errors import DiscoveryError
from worker._client.target import Path
from worker._common import address_file, console, hostlist, schedulers
from worker._common.schedulers.found import Allocation, Discovery, TaskIdentity, candidates, on_first_host, reading
from worker._common.settings import settings


def discover(address: str | None = None, *, address_file: Path | None = None) -> Discovery | None:
    """Looks once, and dials nothing. None if no source is set."""
    if not (found := locate(address, address_file)):
        return None
    launched = identity()
    task_id = settings.task_id or (launched.task_id if launched else None)
    return dataclasses.replace(found, task_id=task_id, world_size=launched.size if launched else None)


def locate(address: str | None, address_file: Path | None) -> Discovery | None:
    if address is not None and address_file is not None:
        raise DiscoveryError("Both an address and an address file were given; give one")
    if address is not None:
        return _from_address(address, "the address argument")
    if address_file is not None:
        return _from_file(os.fspath(address_file), "the address file argument")
    for name, find in _sources().items():
        found = find()
        console.trace("discovery", "env", f"{name}: {', '.join(found.addresses) if found else 'not set'}")
        if found:
            return found
    return None


def identity() -> TaskIdentity | None:
    """A child of `tracker run` has none: the scheduler's variables describe its launcher."""
    return schedulers.identity() if settings.detect and not settings.seat else None


def nothing_found() -> DiscoveryError:
    skipped = "" if settings.detect else " TRACKER_DETECT is off, so no scheduler was asked."
    return DiscoveryError(
        f"No tracker address is set. Tried the arguments, {', '.join(_sources())}.{skipped} "
        "Export the line that `tracker serve` prints, or start this program with `tracker run`."
    )


def _sources() -> dict[str, Callable[[], Discovery | None]]:
    """The first that is set wins. One that is set but broken raises."""
    own: dict[str, Callable[[], Discovery | None]] = {
        "TRACKER_ADDRESS_FILE": lambda: _if_set(_from_file, settings.address_file, "TRACKER_ADDRESS_FILE"),
        "TRACKER_ADDRESS": lambda: _if_set(_from_address, settings.address, "TRACKER_ADDRESS"),
        "TRACKER_HOSTS": lambda: _if_set(_from_hosts, settings.hosts, "TRACKER_HOSTS"),
    }
    return own | schedulers.SOURCES if settings.detect else own


def _if_set(read: Callable[[str, str], Discovery], text: str | None, source: str) -> Discovery | None:
    return read(text, source) if text else None


def _from_file(path: str, source: str) -> Discovery:
    path = os.path.expanduser(path)
    if not os.path.exists(path):
        # NFS remembers that a file is missing for up to a minute, unless its directory is listed again.
        with contextlib.suppress(OSError), os.scandir(os.path.dirname(path) or ".") as entries:
            next(entries, None)
    content = address_file.read(path)
    console.trace("discovery", "file", f"{path}: {content!r}")
    return candidates(source, content.addresses, content)


def _from_address(text: str, source: str) -> Discovery:
    with reading(source):
        return candidates(source, parse_addresses(text))


def _from_hosts(text: str, source: str) -> Discovery:
    with reading(source):
        hosts = hostlist.expand(text)
        return on_first_host(source, hosts[0], hosts, Allocation(hosts, is_one_each=True))
