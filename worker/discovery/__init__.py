"""Finds the tracker, and who this worker is. Only `discover` and `Discovery` are public."""

import dataclasses
import os
from collections.abc import Callable

from tracker_proto.errors import DiscoveryError
from worker._report import trace
from worker._settings import settings
from worker.discovery import address as address_source
from worker.discovery import file, hosts, kubernetes, mpi, slurm, torchrun, tpu
from worker.discovery.found import Discovery, Identity

__all__ = ["Discovery", "discover"]

# After the caller's arguments, the first source that is set wins. One that is set but broken raises.
_OWN_SOURCES = {"TRACKER_ADDRESS_FILE": file.find, "TRACKER_ADDRESS": address_source.find, "TRACKER_HOSTS": hosts.find}
_DETECTED_SOURCES = {
    ", ".join(tpu.VARIABLES): tpu.find,
    "SLURM_STEP_NODELIST, SLURM_JOB_NODELIST": slurm.find,
    "LWS_LEADER_ADDRESS": kubernetes.find,
}
# Innermost first: nested launchers leave the outer one's variables set.
_LAUNCHERS = (torchrun.identity, mpi.identity, slurm.identity, tpu.identity, kubernetes.identity)

Path = str | os.PathLike[str]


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
        return address_source.parse(address, "the address argument")
    if address_file is not None:
        return file.read(os.fspath(address_file), "the address file argument")
    for name, find in _sources().items():
        found = find()
        trace("discovery", "env", f"{name}: {', '.join(found.addresses) if found else 'not set'}")
        if found:
            return found
    return None


def identity() -> Identity | None:
    if not settings.detect or settings.seat:
        return None
    return next(filter(None, (launcher() for launcher in _LAUNCHERS)), None)


def is_launched() -> bool:
    try:
        return identity() is not None
    except DiscoveryError:  # The variables are there, if malformed. Whoever needs their values will say so.
        return True


def nothing_found() -> DiscoveryError:
    skipped = "" if settings.detect else " TRACKER_DETECT is off, so no scheduler was asked."
    return DiscoveryError(
        f"No tracker address is set. Tried the arguments, {', '.join(_sources())}.{skipped} "
        "Export the line that `tracker serve` prints, or start this program with `tracker run`."
    )


def _sources() -> dict[str, Callable[[], Discovery | None]]:
    return _OWN_SOURCES | _DETECTED_SOURCES if settings.detect else _OWN_SOURCES
