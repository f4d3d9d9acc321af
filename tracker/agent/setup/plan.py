"""From a layout to what a launcher does: the flags of the tracker that it hosts, whom it dials, and as what."""

import hashlib
import os
from dataclasses import dataclass, field
from typing import Any

from tracker.agent.machine import gpus
from tracker.agent.setup.layout import Layout, Role, Surroundings
from tracker.agent.setup.spec import WorkerSpec
from tracker.options import FLAGS, spelled
from tracker_proto import limits
from tracker_proto.v1 import tracker_pb2 as pb
from worker._client.target import Target
from worker._common.console import say
from worker._common.schedulers import slurm
from worker._common.settings import is_set, settings

_ALSO_FOR_JOINERS = {"world_size", "address_file", *(name for name, flag in FLAGS.items() if flag.for_joiners)}
_BATCH_SCRIPTS_WAIT = 5.0


@dataclass
class Plan:
    flags: dict[str, Any]
    """Named as in `Options`."""
    join: pb.Join = field(default_factory=pb.Join)
    """What the layout adds to each of the launcher's joins."""
    hosts_tracker: bool = True
    joins: Target | None = None
    """With `hosts_tracker`, it is for when the port is taken."""
    stands_by: bool = False
    """It hosts one of several, which elect their leader through etcd."""
    is_patient: bool = False
    """The others may be started by hand, minutes apart."""
    is_private: bool = False
    """No other launcher can come."""


def make_plan(
    work: WorkerSpec, layout: Layout, around: Surroundings, address: str | None, flags: dict[str, Any]
) -> Plan:
    if not 1 <= flags.get("world_size", 1) <= limits.WORLD_SIZE:
        raise ValueError(f"--world-size must be from 1 to {limits.WORLD_SIZE:,}, not {flags['world_size']}")
    if flags.get("world_size", work.seats) < work.seats and layout.role is not Role.FOLLOWS:
        raise ValueError(f"--world-size {flags['world_size']} is less than the {work.seats} processes of -n; raise it")
    if layout.warning:
        say(f"warning: {layout.warning}")
    plan = Plan(dict(flags), _join(work, layout, around, flags), is_patient=layout.is_torchruns)
    if layout.role is Role.FOLLOWS:
        if unused := sorted(flags.keys() - _ALSO_FOR_JOINERS):
            names = ", ".join(map(spelled, unused))
            say(f"warning: ignoring {names}: this launcher joins a tracker, whose own flags decide")
        plan.hosts_tracker, plan.joins = False, Target(address, flags.get("address_file"), job=flags.get("job"))
        return plan
    size_world(plan.flags, layout, work.seats)
    expects_others = plan.flags["world_size"] > work.seats
    plan.stands_by = expects_others and "://" in str(flags.get("state", ""))
    if layout.tracker:
        _meet(plan, work, layout, around)
    elif layout.role is Role.SERVES:
        plan.flags = {"port": 0 if plan.stands_by else None, "address_file": settings.address_file, **plan.flags}
    elif expects_others and "host" not in flags and not plan.stands_by:
        raise ValueError(
            f"--world-size {flags['world_size']} needs other launchers, which could not find this one; "
            "add --serve here, or set TRACKER_HOSTS everywhere"
        )
    else:
        plan.flags = {"port": 0, **({} if plan.stands_by else {"host": "127.0.0.1"}), **plan.flags}
        plan.is_private = not expects_others
    return plan


def size_world(flags: dict[str, Any], layout: Layout, seats: int) -> None:
    if "world_size" in flags:
        flags["_size_source"] = "its --world-size"
    else:
        flags["world_size"], flags["_size_source"] = seats * layout.launchers, layout.source
        flags["_launcher_weight"] = seats if layout.launchers > 1 else 0
    if layout.least and layout.least < layout.launchers:
        flags.setdefault("min_workers", seats * layout.least)
        flags.setdefault("grow", layout.source == "--nnodes")
    if layout.hosts:
        flags["hosts"] = list(layout.hosts)


def _join(work: WorkerSpec, layout: Layout, around: Surroundings, flags: dict[str, Any]) -> pb.Join:
    join = pb.Join(task_id=layout.task_id, place=0 if layout.place is None else layout.place + 1)
    join.task_scope = around.task.scope if around.task and around.task.task_id == layout.task_id else ""
    # torchrun numbers each launcher's processes from 0, even where two share a machine.
    join.devices = os.urandom(8).hex() if layout.is_torchruns else gpus.fingerprint()
    if "world_size" in flags:
        join.world_size, join.size_source = flags["world_size"], "--world-size"
    elif layout.tracker:
        join.launchers, join.size_source = layout.launchers, layout.source
    elif layout.role is Role.FOLLOWS and layout.source == "--nnodes":
        join.world_size, join.size_source = work.seats * layout.launchers, "--nnodes times -n"
    return join


def _meet(plan: Plan, work: WorkerSpec, layout: Layout, around: Surroundings) -> None:
    """Where launchers find each other by themselves."""
    assert layout.tracker is not None
    flags, allocation = plan.flags, around.allocation
    if not layout.is_torchruns and (step := slurm.step()) and settings.job and not is_set("job"):
        flags.setdefault("job", f"{settings.job}-step{step}")
    if not (flags.get("job") or settings.job or (allocation and allocation.job)):
        plan.join.command = _digest(*work.command[1:] or work.command)  # An interpreter's path may differ.
    token = None
    if (layout.is_torchruns or (allocation and allocation.shares_no_home)) and not settings.token:
        secret = "" if layout.is_torchruns or not allocation else allocation.job
        token = flags["_members_token"] = _digest(flags.get("job", ""), secret, str(layout.tracker.port))
    if layout.role is not Role.HOSTS:
        source = "--rdzv-endpoint or --master-addr" if layout.is_torchruns else around.source
        plan.joins = Target(
            str(layout.tracker), token=token, job=flags.get("job"), source=source, guesses=layout.guesses
        )
    if layout.role is Role.JOINS:
        plan.hosts_tracker = plan.stands_by
        flags.update({"port": 0, "_defers": True} if plan.stands_by else {})
        return
    is_main_of_batch = allocation and allocation.shares_no_home and layout.known_as == "localhost"
    flags["_known_as"] = None if is_main_of_batch else layout.known_as
    flags["_also_at_default_port"] = "port" not in flags and not layout.is_torchruns  # For `tracker status`.
    flags["port"] = layout.tracker.port
    if allocation and allocation.may_be_batch_script and layout.least == 1 and layout.source != "--nnodes":
        flags.setdefault("last_call", _BATCH_SCRIPTS_WAIT)
        say(
            f"warning: {around.source} lists {layout.launchers} hosts. The job goes on without those on which no "
            f"launcher starts within {flags['last_call']:g} s; --ssh starts them, and --standalone does not wait"
        )
    if token and not flags.get("no_auth"):
        say("as with torchrun, whoever knows this job's name and port can join it; set TRACKER_TOKEN to prevent that")


def _digest(*words: str) -> str:
    return hashlib.sha256(os.fsencode("\0".join(words))).hexdigest()[:32]
