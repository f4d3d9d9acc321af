"""From a layout to what a launcher does: the tracker that it hosts, whom it dials, and as what."""

import hashlib
import os
import re
import socket
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from tracker.agent.machine import gpus
from tracker.agent.setup import bare_calls
from tracker.agent.setup.flags import LaunchFlags
from tracker.agent.setup.layout import Layout, Role, Surroundings, decide
from tracker.agent.setup.spec import WorkerSpec, make_spec
from tracker.options import FLAGS, Options, spelled
from tracker_proto import limits
from tracker_proto.v1 import tracker_pb2 as pb
from worker._client.target import Target
from worker._common.console import say
from worker._common.hostfile import Host
from worker._common.schedulers import slurm
from worker._common.settings import is_set, settings
from worker._common.tokens import NO_AUTH
from worker._common.variables import read

_ONLY_FOR_HOSTS = {"requeue", *(name for name, flag in FLAGS.items() if not flag.for_joiners)}
_BATCH_SCRIPTS_WAIT = 5.0
_RANKS_VALUE = re.compile(r"((?:--|node.?|machine.?|host.?)rank[=\0 ])\d+", re.IGNORECASE)


@dataclass
class Plan:
    spec: WorkerSpec
    tracker: Options
    """Those of the tracker that it hosts. A launcher that only joins takes its own timeouts from here too."""
    join: pb.Join = field(default_factory=pb.Join)
    """What the layout adds to each of the launcher's joins."""
    hosts_tracker: bool = True
    joins: Target | None = None
    """The tracker that it joins. One that means to host goes there if the port is taken."""
    stands_by: bool = False
    """It hosts one of several trackers, which elect their leader through etcd."""
    defers: bool = False
    """Another of those should lead at first."""
    is_patient: bool = False
    """The other launchers may be started by hand, minutes apart."""
    is_private: bool = False
    """No other launcher can come."""
    line: str = ""
    """The command line that would start it again."""
    needed_by_step: str = ""
    """Slurm's JOB.STEP, if no group can form there without this launcher."""
    line_prefix: str = ""
    """torchrun's template for the start of each line that the tracker prints."""


def make_plan(words: Sequence[str], flags: LaunchFlags, listed: Sequence[Host], around: Surroundings) -> Plan:
    """`listed` are the hosts of --hosts or --hostfile. Raises ValueError."""
    names = [host.name for host in listed]
    own = around.machine.places(names) if flags.hostfile and not flags.procs else []
    spec = make_spec(words, flags, listed[own[0]].slots if own else 1)
    layout, options = decide(flags, spec.seats, around), replace(flags.tracker)
    if "world_size" in flags.given and not 1 <= options.world_size <= limits.WORLD_SIZE:
        raise ValueError(f"--world-size must be from 1 to {limits.WORLD_SIZE:,}, not {options.world_size}")
    if 0 < options.world_size < spec.seats and layout.role is not Role.FOLLOWS:
        raise ValueError(f"--world-size {options.world_size} is less than the {spec.seats} processes of -n; raise it")
    if layout.warning:
        say(f"warning: {layout.warning}")
    plan = Plan(spec, options, _join(spec, layout, around, options.world_size), line_prefix=flags.line_prefix)
    is_by_hand = layout.tracker is not None and not (around.task and around.task.size)
    plan.is_patient = layout.is_torchruns or is_by_hand or "timeout" in flags.given
    bare_calls.check(spec.command, spec.seats, max(layout.launchers, options.world_size) > 1)
    if layout.role is Role.FOLLOWS:
        _follow(plan, flags)
        return plan
    if layout.role is Role.SERVES and flags.hostfile:
        options.hosts = names
    size_world(options, layout, spec.seats)
    expects_others = options.world_size > spec.seats
    plan.stands_by = expects_others and "://" in str(options.state or "")
    if layout.tracker:
        _meet(plan, flags, layout, around)
    elif layout.role is Role.SERVES:
        options.port = 0 if plan.stands_by and options.port is None else options.port
        options.address_file = options.address_file or settings.address_file
    elif expects_others and options.host is None and not plan.stands_by:
        raise ValueError(
            f"--world-size {options.world_size} needs other launchers, which could not find this one; "
            "add --serve here, or set TRACKER_HOSTS everywhere"
        )
    else:
        options.port = options.port or 0
        options.host = "127.0.0.1" if options.host is None and not plan.stands_by else options.host
        plan.is_private = not expects_others
    return plan


def size_world(options: Options, layout: Layout, seats: int) -> None:
    if options.world_size:
        options._size_source = "its --world-size"
    else:
        options.world_size, options._size_source = seats * layout.launchers, layout.source
        options._launcher_weight = seats if layout.launchers > 1 else 0
    if layout.least and layout.least < layout.launchers:
        options.min_workers = seats * layout.least if options.min_workers is None else options.min_workers
        options.grow |= layout.source == "--nnodes"
    if layout.hosts:
        options.hosts = list(layout.hosts)


def _join(spec: WorkerSpec, layout: Layout, around: Surroundings, world_size: int) -> pb.Join:
    join = pb.Join(task_id=layout.task_id, place=0 if layout.place is None else layout.place + 1)
    join.task_scope = around.task.scope if around.task and around.task.task_id == layout.task_id else ""
    # torchrun numbers each launcher's processes from 0, even where two share a machine.
    join.devices = os.urandom(8).hex() if layout.is_torchruns else gpus.fingerprint()
    if world_size:
        join.world_size, join.size_source = world_size, "--world-size"
    elif layout.tracker:
        join.launchers, join.size_source = layout.launchers, layout.source
    elif layout.role is Role.FOLLOWS and layout.source == "--nnodes":
        join.world_size, join.size_source = spec.seats * layout.launchers, "--nnodes times -n"
    return join


def _follow(plan: Plan, flags: LaunchFlags) -> None:
    """For a launcher that was given the tracker's address."""
    unused = flags.given.keys() & _ONLY_FOR_HOSTS
    if flags.line_prefix:
        unused.add("log_line_prefix_template")
    if flags.is_torchruns:  # Its line is the same on every machine.
        unused.discard("max_restarts")
    if unused:
        names = ", ".join(map(spelled, sorted(unused)))
        say(f"warning: ignoring {names}: this launcher joins a tracker, whose own flags decide")
    options, plan.hosts_tracker = plan.tracker, False
    plan.joins = Target(flags.address, options.address_file, _token_of(options), options.job)


def _token_of(options: Options) -> str | None:
    """With --no-auth, a launcher asks no proof of the tracker, just as the tracker asks none of it."""
    return NO_AUTH if options.no_auth else None


def _meet(plan: Plan, flags: LaunchFlags, layout: Layout, around: Surroundings) -> None:
    """For launchers that find each other by themselves."""
    assert layout.tracker is not None
    options, allocation, command = plan.tracker, around.allocation, plan.spec.command
    has_schedulers_name = options.job is None and settings.job and not is_set("job")
    if has_schedulers_name and not layout.is_torchruns and (step := slurm.step()):
        options.job = f"{settings.job}-step{step}"
    is_named = options.job or settings.job or (allocation and allocation.job)
    if not (is_named or layout.task_id):
        plan.join.command = _digest(*command[1:] or command)  # An interpreter's path may differ.
        plan.join.command_shape = _shape(command[1:] or command, allocation.hosts if allocation else ())
        plan.join.machine, options._own_launcher = socket.gethostname(), plan.join
    token = ""
    if (layout.is_torchruns or (allocation and allocation.shares_no_home)) and not settings.token:
        secret = "" if layout.is_torchruns or not allocation else allocation.job
        token = options._guest_token = _digest(options.job or "", secret, str(layout.tracker.port))
    if layout.role is not Role.HOSTS:
        source = "--rdzv-endpoint or --master-addr" if layout.is_torchruns else around.source
        plan.joins = Target(
            str(layout.tracker),
            token=_token_of(options),
            guest_token="" if options.no_auth else token,
            job=options.job,
            source=source,
            guesses=layout.guesses,
            why_there=layout.why_there,
        )
        plan.needed_by_step = _step_that_needs_all(flags, layout, around)
    if layout.role is Role.JOINS:
        plan.hosts_tracker, plan.defers, options.port = plan.stands_by, True, 0
        return
    is_main_of_batch = allocation and allocation.shares_no_home and layout.known_as == "localhost"
    options._known_as = None if is_main_of_batch else layout.known_as
    options._also_at_default_port = options.port is None and not layout.is_torchruns  # For `tracker status`.
    options.port = layout.tracker.port
    if allocation and allocation.may_be_batch_script and layout.least == 1 and layout.source != "--nnodes":
        options.last_call = options.last_call if "last_call" in flags.given else _BATCH_SCRIPTS_WAIT
        say(
            f"warning: {around.source} lists {layout.launchers} hosts. The job goes on without those on which no "
            f"launcher starts within {options.last_call:g} s; --ssh starts them, and --standalone does not wait"
        )
    if token and not options.no_auth:
        say("as with torchrun, whoever knows this job's name and port can join it; set TRACKER_TOKEN to prevent that")


def _step_that_needs_all(flags: LaunchFlags, layout: Layout, around: Surroundings) -> str:
    is_whole_step = around.task is not None and around.task.size == layout.launchers
    may_do_without = flags.given.keys() & {"world_size", "min_workers"} or layout.least not in (None, layout.launchers)
    step, job = slurm.step(), read("SLURM_JOB_ID")
    return f"{job}.{step}" if settings.detect and step and job and is_whole_step and not may_do_without else ""


def _shape(words: Sequence[str], hosts: Sequence[str]) -> str:
    """The same for commands that differ only in a host's name or a rank, as those of one job may."""
    known = {form for name in (socket.gethostname(), *hosts) for form in (name, name.partition(".")[0])}
    line = _RANKS_VALUE.sub(r"\1", "\0".join(words))
    for name in sorted((name for name in known if name in line and not name.isdecimal()), key=len, reverse=True):
        line = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", "", line)
    return _digest(line)


def _digest(*words: str) -> str:
    return hashlib.sha256(os.fsencode("\0".join(words))).hexdigest()[:32]
