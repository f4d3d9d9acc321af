"""Whether a launcher hosts the tracker or joins one, and as what."""

import socket
from dataclasses import dataclass
from typing import Any

from tracker.options import FLAGS, spelled
from tracker_proto import limits
from tracker_proto.addresses import DEFAULT_PORT, Address, as_ip, is_loopback, parse_address
from worker._client import discovery
from worker._client.connection import resolve
from worker._client.dial import Target
from worker._client.retry import DialError
from worker._common.console import say
from worker._common.schedulers import slurm
from worker._common.schedulers.found import Discovery, Identity
from worker._common.settings import is_set, settings

_ALSO_FOR_JOINERS = {"world_size", "address_file", *(name for name, flag in FLAGS.items() if flag.for_joiners)}


@dataclass(frozen=True)
class Plan:
    flags: dict[str, Any]
    """Named as in `Options`."""
    task_id: str
    joins: Target | None = None
    """None if this launcher hosts the tracker."""
    stands_by: bool = False
    """It hosts one of several, which elect their leader through etcd."""


def make_plan(seats: int, serve: bool, address: str | None, flags: dict[str, Any]) -> Plan:
    if serve and address:
        raise ValueError("--serve hosts the tracker, and --address joins another; give one")
    if not 1 <= flags.get("world_size", 1) <= limits.WORLD_SIZE:
        raise ValueError(f"--world-size must be from 1 to {limits.WORLD_SIZE:,}, not {flags['world_size']}")
    launched = discovery.identity()
    task_id = settings.task_id or (launched.task_id if launched else "")
    if not serve and (address or "address_file" in flags or settings.address_file or settings.address):
        if unused := sorted(flags.keys() - _ALSO_FOR_JOINERS):
            names = ", ".join(map(spelled, unused))
            say(f"warning: ignoring {names}: this launcher joins a tracker, whose own flags decide")
        return Plan(flags, task_id, Target(address, flags.get("address_file"), job=flags.get("job")))
    found = None if settings.address_file or settings.address else discovery.locate(None, None)
    launchers = (launched and launched.size) or (found and len(found.workers)) or 1
    if not (found or serve) and launchers > 1 and "world_size" not in flags:
        say(
            f"warning: nothing names a tracker, so each of {launchers} launchers hosts its own group; set TRACKER_HOSTS"
        )
    flags = {"world_size": seats * (launchers if found or serve else 1), **flags}
    if flags["world_size"] < seats:
        raise ValueError(f"--world-size {flags['world_size']} is less than the {seats} processes of -n; raise it")
    if "://" in str(flags.get("state", "")) and flags["world_size"] > seats:
        if found and not serve and (plan := _among_launchers(found, launched, task_id, flags)):
            flags = {**plan.flags, "port": 0, "_defers": True} if plan.joins else plan.flags
        return Plan({"port": 0, "address_file": settings.address_file, **flags}, task_id, stands_by=True)
    if serve:
        return Plan({"port": None, "address_file": settings.address_file, **flags}, task_id)
    if found and (launchers > 1 or flags["world_size"] > seats):
        return _among_launchers(found, launched, task_id, flags)
    if flags["world_size"] > seats and "host" not in flags:
        raise ValueError(
            f"--world-size {flags['world_size']} needs other launchers, which could not find this one; "
            "add --serve here, or set TRACKER_HOSTS everywhere"
        )
    return Plan({"host": "127.0.0.1", "port": 0, **flags}, task_id)


def _among_launchers(found: Discovery, launched: Identity | None, task_id: str, flags: dict[str, Any]) -> Plan:
    first_host, port = parse_address(found.addresses[0]).host, str(flags.get("port", DEFAULT_PORT)).strip()
    if not (port.isdecimal() and 0 < int(port) < 65536):
        raise ValueError(f"The other launchers cannot guess --port {port}; give one number from 1 to 65535")
    if (step := slurm.step()) and settings.job and not is_set("job"):
        flags = {"job": f"{settings.job}-step{step}", **flags}
    is_numbered = launched or (task_id.isdecimal() and Identity(task_id, None))
    if not (is_numbered.is_first if is_numbered else _is_this_machine(first_host)):
        return Plan(
            flags, task_id, Target(str(Address(first_host, int(port))), job=flags.get("job"), source=found.source)
        )
    hosts = ",".join(parse_address(worker).host for worker in found.workers)
    return Plan({"hosts": hosts, "_known_as": first_host, **flags, "port": port}, task_id)


def _is_this_machine(host: str) -> bool:
    if not as_ip(host) and host.partition(".")[0] == socket.gethostname().lower().partition(".")[0]:
        return True
    from worker._common.interfaces import own_addresses

    own = {as_ip(choice.host) for choice in own_addresses()}
    try:
        return any(is_loopback(one.host) or as_ip(one.host) in own for one in resolve(Address(host, 0)))
    except DialError:
        return False
