"""From what `tracker run` was asked, to its work and its plan."""

import json
import os
import signal
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tracker.agent.machine import gpus
from tracker.agent.main import launch
from tracker.agent.setup import command, layout, surroundings
from tracker.agent.setup.layout import Layout, LayoutFlags, Role, Surroundings
from tracker.agent.setup.plan import Plan, make_plan, size_world
from tracker.agent.setup.spec import WorkerSpec
from tracker.options import FLAGS
from tracker_proto.addresses import Address, is_loopback, split_list
from tracker_proto.v1 import tracker_pb2 as pb
from worker._client.target import Target
from worker._common import console, hostfile, hostlist, machine
from worker._common.hostfile import Host
from worker._common.settings import check_all, settings
from worker._common.threads import Background

_FOR_THE_TRACKER = {*FLAGS, "world_size", "address_file"}
_AS_IN_WORK = (
    "health_check",
    "health_check_timeout",
    "master_port",
    "role",
    "numa_binding",
    "shown_ranks",
    "redirects",
    "tee",
)
_AS_IN_WISHES = ("nodes", "node_rank", "endpoint", "master_addr", "master_port", "is_host")


def carry_out(words: Sequence[str], given: dict[str, Any]) -> int:
    """Returns the exit status. Raises Signalled, or ValueError for what the user must change."""
    surroundings.forget_outer_job()
    check_all()
    if given.get("serve") and "address" in given:
        raise ValueError("--serve hosts the tracker, and --address joins another; give one")
    flags = {name: value for name, value in given.items() if name in _FOR_THE_TRACKER}
    has_address = bool({"address", "address_file"} & given.keys() or settings.address or settings.address_file)
    listed, source = _listed_hosts(given)
    around = surroundings.gather([host.name for host in listed], source, has_address)
    if given.get("ssh"):
        return _through_ssh(words, given, flags, listed, around)
    own = around.machine.places([host.name for host in listed]) if "hostfile" in given and "procs" not in given else []
    work = _work(words, given, listed[own[0]].slots if own else 1)
    wishes = LayoutFlags(
        serves=bool(given.get("serve")),
        has_address=has_address,
        is_standalone=bool(given.get("standalone")),
        expects_others=flags.get("world_size", 0) > work.seats,
        **{name: given[name] for name in _AS_IN_WISHES if name in given},
    )
    decided = layout.decide(wishes, around)
    if decided.tracker and "port" in flags:
        decided = layout.decide(replace(wishes, port=_fixed_port(flags["port"])), around)
    if decided.role is Role.SERVES and "hostfile" in given:
        flags["hosts"] = [host.name for host in listed]
    if decided.role is Role.FOLLOWS and given.get("is_torchruns"):  # torchrun's line is the same on every machine.
        flags.pop("max_restarts", None)
    return launch(work, make_plan(work, decided, around, given.get("address"), flags))


def obey_stdin() -> int:
    """The far end of --ssh."""
    order = json.loads(sys.stdin.buffer.readline() or "null")
    if not isinstance(order, dict):
        raise ValueError("--from-stdin is only for `tracker run --ssh`")
    try:
        os.chdir(order["folder"])
    except OSError as error:
        raise ValueError(
            f"The folder {order['folder']} cannot be entered here ({error.strerror}); it must be on every host"
        ) from None
    os.environ.update(order["variables"], PWD=order["folder"])
    given = order["given"]
    work = replace(_work(order["words"], given, order["slots"]), kills_when_lost=True, is_remote=True, tty_rank=None)
    # The address from which ssh has come is sure to lead back, unless it came through another machine.
    caller = os.environ.get("SSH_CONNECTION", "").split()[:1]
    addresses = [*(str(Address(host, order["port"])) for host in caller), *order["addresses"]]
    target = Target(
        ",".join(addresses), token=order["token"], job=order["job"], instance=order["instance"], source="--ssh"
    )
    flags = {name: given[name] for name in ("timeout", "heartbeat_timeout") if name in given}
    join = pb.Join(place=order["place"] + 1, devices=gpus.fingerprint())
    Background("lifeline", _end_with_stdin, console.report_crash).start()
    return launch(work, Plan(flags, join, hosts_tracker=False, joins=target))


def _end_with_stdin() -> None:
    while os.read(sys.stdin.fileno(), 4096):
        pass
    os.kill(os.getpid(), signal.SIGTERM)


def _through_ssh(
    words: Sequence[str], given: dict[str, Any], flags: dict[str, Any], listed: list[Host], around: Surroundings
) -> int:
    from tracker.agent.remote import RemoteLaunchers

    if not around.allocation or "address" in given or given.get("standalone"):
        raise ValueError("--ssh needs the job's hosts, and no address; give --hosts or --hostfile")
    by_name = {host.name: host for host in listed}
    names = around.machine.distinct(around.allocation.hosts)
    hosts = [by_name.get(name) or Host(name, 1, name) for name in names]
    own = next(iter(around.machine.places(names)), None)
    least, most = given.get("nodes", (len(hosts), len(hosts)))
    if not least <= len(hosts) <= most:
        raise ValueError(f"--nnodes asks for {most} launchers, but {around.source} lists {len(hosts)} hosts")
    # One that is not listed, such as a login node, hosts the tracker and runs nothing.
    work = (
        WorkerSpec(words, 0, given.get("grace", WorkerSpec.grace))
        if own is None
        else _work(words, given, hosts[own].slots)
    )
    seats = work.seats or (given["procs"] if isinstance(given.get("procs"), int) else hosts[0].slots)
    size_world(flags, Layout(Role.HOSTS, len(hosts), least, around.source, hosts=names), seats)
    flags["_launcher_weight"] = seats if "world_size" not in given else 0
    flags.setdefault("port", 0)
    flags["_known_as"] = names[own] if own is not None and not is_loopback(names[own]) else None
    spare_hosts = (flags["world_size"] - flags.get("min_workers", flags["world_size"])) // seats
    others = [(place, host) for place, host in enumerate(hosts) if place != own]
    remotes = RemoteLaunchers(others, {"words": list(words), "given": given}, spare_hosts, work.grace)
    join = pb.Join(place=0 if own is None else own + 1, devices=gpus.fingerprint())
    return launch(work, Plan(flags, join), remotes)


def _work(words: Sequence[str], given: dict[str, Any], slots: int) -> WorkerSpec:
    modules = split_list(given.get("preload", ""))
    if bad := [name for name in modules if not all(part.isidentifier() for part in name.split("."))]:
        raise ValueError(f"--preload takes the names of modules, as in torch,transformers; not {bad[0]!r}")
    is_warm = bool(given.get("warm") or modules)
    if is_warm and given.get("no_probe"):
        raise ValueError("--warm parks processes through the probe; leave out --no-probe")
    procs = given.get("procs", slots)
    seats = gpus.count_processes(procs) if isinstance(procs, str) else procs
    if given.get("virtual_local_rank") and (visible := machine.visible_gpus()) is not None and len(visible) < seats:
        raise ValueError(f"--virtual-local-rank gives each of {seats} processes a GPU, but {len(visible)} are visible")
    no_python = bool(given.get("no_python") and not given.get("run_path"))
    return WorkerSpec(
        command.complete(
            words, is_module=bool(given.get("module")), no_python=no_python, is_torchruns=given["is_torchruns"]
        ),
        seats,
        given.get("grace", WorkerSpec.grace),
        probes=not given.get("no_probe"),
        is_warm=is_warm,
        preload=modules,
        kills_when_lost=given.get("on_lost_tracker") == "kill",
        has_virtual_local_rank=bool(given.get("virtual_local_rank")),
        tty_rank=given.get("tty"),
        **{name: given[name] for name in _AS_IN_WORK if name in given},
    )


def _listed_hosts(given: dict[str, Any]) -> tuple[list[Host], str]:
    if "hosts" in given and "hostfile" in given:
        raise ValueError("--hosts and --hostfile both list the job's hosts; give one")
    source = "--hostfile" if "hostfile" in given else "--hosts"
    try:
        if "hostfile" in given:
            return hostfile.read(given["hostfile"]), source
        return [Host(name, 1, name) for name in (hostlist.expand(given["hosts"]) if given.get("hosts") else ())], source
    except ValueError as error:
        raise ValueError(f"{source} is malformed: {error}") from None


def _fixed_port(text: str) -> int:
    if not (text.strip().isdecimal() and 0 < int(text) < 65536):
        raise ValueError(f"The other launchers cannot guess --port {text.strip()}; give one number from 1 to 65535")
    return int(text)
