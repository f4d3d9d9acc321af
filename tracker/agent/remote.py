"""--ssh: starts the other hosts' launchers with the system's ssh, and ends them with this one.

A far shell may be any shell, and anyone may read a command line. So ssh only starts `sh`, and two lines follow on its
stdin. The first starts `tracker run --from-stdin`, and the second is the command, the flags and the token, as JSON.
That stdin then stays open for as long as we live. For `tracker.launch`, the call follows the second line, and the far
ranks' results come back on stdout.
"""

import asyncio
import contextlib
import json
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, NoReturn

from tracker.agent.agent import Agent
from tracker.agent.courier import COMMAND, LaunchCourier
from tracker.agent.hosting import HostedTracker
from tracker.agent.machine import gpus
from tracker.agent.setup import bare_calls, ssh, variables
from tracker.agent.setup.flags import LaunchFlags
from tracker.agent.setup.layout import Layout, Role, Surroundings
from tracker.agent.setup.plan import Plan, size_world
from tracker.agent.setup.spec import WorkerSpec, make_spec
from tracker.agent.system.loop import Loop
from tracker.agent.system.pipes import PipeReader
from tracker.agent.system.process import Process, Program, Runner
from tracker.options import FLAGS, Options
from tracker.tasks import Tasks, first_of, in_thread
from tracker_proto import channel as wire
from tracker_proto import limits
from tracker_proto.addresses import Address, is_loopback
from tracker_proto.installs import Install, mismatch
from tracker_proto.v1 import tracker_pb2 as pb
from worker._client.target import Target
from worker._common import console, install
from worker._common.console import say
from worker._common.hostfile import Host
from worker._common.text import inert
from worker._common.threads import Background

_LAST_WORDS = 5
_USAGE_ERROR = 2
_EXIT_SECONDS = 5.0
_LOGINS_AT_ONCE = 8  # By default, sshd drops some once ten are under way, and a jump host sees all of ours.
_LOGIN_SECONDS = 5.0  # One that takes longer is probably to a dead host, and no longer holds the others up.
_RETRY_PAUSES = (0.5, 2.0, 5.0)


def plan_first(
    words: Sequence[str],
    flags: LaunchFlags,
    listed: Sequence[Host],
    around: Surroundings,
    added: set[str],
    line: str,
    courier: LaunchCourier | None,
) -> tuple[Plan, "RemoteLaunchers"]:
    """For the launcher that the user has started. `added` are the variables of --env. Raises ValueError."""
    if not around.allocation or flags.address is not None or flags.standalone:
        raise ValueError("--ssh needs the job's hosts, and no address; give --hosts or --hostfile")
    if flags.sidecar:
        raise ValueError("--ssh starts all of a job's launchers alike, so with --sidecar none would do the work")
    by_name = {host.name: host for host in listed}
    names = around.machine.distinct(around.allocation.hosts)
    hosts = [by_name.get(name) or Host(name, 1, name) for name in names]
    own = next(iter(around.machine.places(names)), None)
    least, most = flags.nodes or (len(hosts), len(hosts))
    if not least <= len(hosts) <= most:
        raise ValueError(f"--nnodes asks for {most} launchers, but {around.source} lists {len(hosts)} hosts")
    # One that is not listed, such as a login node, hosts the tracker and runs nothing.
    spec = WorkerSpec(words, 0, flags)
    spec = spec if own is None else make_spec(words, flags, hosts[own].slots)
    seats = spec.seats or (flags.procs if isinstance(flags.procs, int) else hosts[0].slots)
    options = replace(flags.tracker, port=flags.tracker.port or 0)
    size_world(options, Layout(Role.HOSTS, len(hosts), least, around.source, hosts=names), seats)
    options._launcher_weight = 0 if flags.tracker.world_size else seats
    options._known_as = names[own] if own is not None and not is_loopback(names[own]) else None
    weights = [seats if options._launcher_weight or flags.procs else host.slots for host in hosts]
    others = [_FarHost(host, place, weights[place]) for place, host in enumerate(hosts) if place != own]
    surplus = sum(weights) - (options.min_workers or options.world_size)
    first_rank = sum(flags.procs if isinstance(flags.procs, int) else host.slots for host in hosts[:own])
    if flags.tty is not None and not (first_rank <= flags.tty < first_rank + spec.seats and _is_sure(flags, own)):
        raise ValueError(
            f"--tty {flags.tty} needs a rank of this machine, since --ssh gives the other hosts no terminal; "
            "run this command on that rank's host, and list that host first"
        )
    plan = Plan(spec, options, pb.Join(place=0 if own is None else own + 1, devices=gpus.fingerprint()))
    plan.line_prefix, plan.line = flags.line_prefix, line
    bare_calls.check(spec.command, seats, len(hosts) > 1)
    order: dict[str, Any] = {
        "words": list(words),
        "given": flags.given,
        "variables": variables.for_other_hosts(os.environ, added),
        "line": line,
        "call_bytes": courier.call_bytes if courier else 0,
        "secrets": courier.secrets if courier else [],
    }
    return plan, RemoteLaunchers(others, order, surplus, spec.flags.grace, courier)


def _is_sure(flags: LaunchFlags, place: int | None) -> bool:
    """Whether it is known beforehand which ranks this machine gets."""
    return place == 0 or not isinstance(flags.procs, str)


def plan_far(started_by: str) -> tuple[Plan, LaunchCourier | None]:
    """For a launcher that ssh has started. From now on, it ends when its stdin does. Raises ValueError."""
    print(ssh.STARTED, flush=True)
    if (first := Install.decode(bytes.fromhex(started_by))).protocol != wire.PROTOCOL:
        raise ValueError(mismatch("this host", install.with_origin(), "the first host", first))
    order = json.loads(sys.stdin.buffer.readline() or "null")
    if not isinstance(order, dict):
        raise ValueError("--from-stdin is only for `tracker run --ssh`")
    try:
        os.chdir(order["folder"])
    except OSError as error:
        raise ValueError(
            f"The folder {order['folder']} cannot be entered here ({error.strerror}); it must be on every host"
        ) from None
    if not os.path.isdir(order["variables"].get("TMPDIR", "")):  # A login's or a scheduler's, on the first host alone.
        order["variables"].pop("TMPDIR", None)
    os.environ.update(order["variables"], PWD=order["folder"])
    flags = LaunchFlags.parse({**order["given"], "on_lost_tracker": "kill", "tty": None})
    size = order["call_bytes"]
    courier = LaunchCourier(sys.stdin.buffer, size, sys.stdout.fileno(), order["secrets"]) if size else None
    spec = make_spec(COMMAND if courier else order["words"], flags, order["slots"])
    # The address from which ssh has come is sure to lead back, unless it came through another machine.
    caller = os.environ.get("SSH_CONNECTION", "").split()[:1]
    addresses = [*(str(Address(host, order["port"])) for host in caller), *order["addresses"]][: limits.CANDIDATES]
    target = Target(
        ",".join(addresses), token=order["token"], job=order["job"], instance=order["instance"], source="--ssh"
    )
    Background("lifeline", _end_with_stdin, console.report_crash).start()
    plan = Plan(
        replace(spec, is_remote=True),
        Options(0, **{name: getattr(flags.tracker, name) for name, flag in FLAGS.items() if flag.for_joiners}),
        pb.Join(place=order["place"] + 1, devices=gpus.fingerprint()),
        hosts_tracker=False,
        joins=target,
        line=order["line"],
    )
    return plan, courier


def _end_with_stdin() -> None:
    while os.read(sys.stdin.fileno(), 4096):
        pass
    os.kill(os.getpid(), signal.SIGTERM)


class _FarHost(NamedTuple):
    host: Host
    place: int
    weight: int
    """What it counts towards the size of the group."""


@dataclass
class _Login:
    """What has come back over one ssh."""

    host: Host
    is_logged_in: asyncio.Event = field(default_factory=asyncio.Event)
    last_words: list[str] = field(default_factory=list)
    program: str = ""
    """The one that the far shell has started, until that says that it runs."""

    def relay(self, lines: list[str]) -> None:
        if any(line.endswith(ssh.LOGGED_IN) for line in lines):
            lines = [line.removesuffix(ssh.LOGGED_IN) for line in lines if line != ssh.LOGGED_IN]
            self.is_logged_in.set()
        for line in lines:
            if line.startswith(ssh.STARTING) or line == ssh.STARTED:
                self.program = line.partition(ssh.STARTING)[2]
                continue
            if line.strip():
                self.last_words = [*self.last_words, line][-_LAST_WORDS:]
            console.keep(f"{inert(self.host.name)}: {inert(line)}\n")


class RemoteLaunchers:
    def __init__(
        self,
        hosts: Sequence[_FarHost],
        order: dict[str, Any],
        surplus: int,
        grace: float,
        courier: LaunchCourier | None,
    ) -> None:
        """The first group can form without `surplus` of the listed seats."""
        self._ssh = ssh.client()
        self._hosts = hosts
        self._logins = asyncio.Semaphore(_LOGINS_AT_ONCE)
        self._order = order
        self._surplus = surplus
        self._grace = grace
        self._courier = courier

    async def run_beside(self, agent: Agent | None, loop: Loop, runner: Runner, hosted: HostedTracker) -> int:
        """Returns the agent's exit status, or without one the job's."""
        self._loop, self._runner, self._hosted = loop, runner, hosted
        async with Tasks(_raise) as launchers:
            for far in self._hosts:
                launchers.spawn(self._run(far)).add_done_callback(lambda _: loop.changed())
            status = await agent.run() if agent else None
            await loop.until(lambda: loop.signals or not launchers.running or hosted.has_closed)
            if loop.signals:
                hosted.begin_stop(f"by {signal.Signals(loop.signals[0]).name}")
            await loop.until(lambda: len(loop.signals) > 1 or not launchers.running, self._grace + _EXIT_SECONDS)
            if not hosted.has_ended and not loop.signals:
                hosted.begin_stop("because every launcher has ended")
            return (0 if hosted.has_finished else 1) if status is None else status

    def _is_too_late(self) -> bool:
        return bool(self._loop.signals) or self._hosted.has_ended

    async def _run(self, far: _FarHost) -> None:
        for pause in (*_RETRY_PAUSES, None):
            login = _Login(far.host)
            if (status := await self._run_ssh(far, login)) is None:
                return
            if pause is None or not (status == ssh.UNREACHABLE and ssh.was_turned_away(login.last_words)):
                self._judge(far, login, status)
                return
            await self._loop.until(self._is_too_late, pause)

    async def _run_ssh(self, far: _FarHost, login: _Login) -> int | None:
        """Returns its status once all that it has brought is passed on, or None if the job ended before its turn."""
        loop, courier = self._loop, self._courier
        program = Program(ssh.command(self._ssh, far.host), stdin=subprocess.PIPE, merges_output=not courier)
        with contextlib.ExitStack() as cleanup:
            async with self._logins:
                if self._is_too_late():
                    return None
                process = self._runner.start(program)
                cleanup.callback(PipeReader(loop, process.outputs[-1], login.relay, console.is_full).close)
                cleanup.callback(process.kill)
                forwarding = self._forward(courier, process, login) if courier else None
                send = partial(_send, process, self._order_for(far), courier)
                Background("order", send, console.report_crash).start()
                await first_of(login.is_logged_in.wait(), process.wait(), asyncio.sleep(_LOGIN_SECONDS))
            status = await process.wait()
            process.kill()  # ssh may have left a proxy command, which may hold the pipe.
            if forwarding:
                await asyncio.wait([forwarding])
            return status

    def _forward(self, courier: LaunchCourier, process: Process, login: _Login) -> "asyncio.Future[None]":
        post = self._loop.events.call_soon_threadsafe
        return in_thread(courier.forward, process.outputs[0], lambda line: post(login.relay, [line]))

    def _order_for(self, far: _FarHost) -> bytes:
        order = {**self._order, **self._hosted.invitation(), "place": far.place, "slots": far.host.slots}
        line = json.dumps({**order, "folder": os.getcwd()})
        return os.fsencode(f"{ssh.start_line()}\n{line}\n")

    def _judge(self, far: _FarHost, login: _Login, status: int) -> None:
        """The tracker cannot know that a host will never come. Once a group has formed, it alone decides."""
        hosted = self._hosted
        if hosted.has_ended or status == 0 or (status == 1 and hosted.has_formed):  # The tracker has said why.
            return
        said = " ".join(login.last_words) or f"it ended with status {status}"
        if status == _USAGE_ERROR and login.program:
            said = mismatch(far.host.name, ssh.earlier_install(login.program), "this launcher", install.with_origin())
        how = "cannot be reached" if status == ssh.UNREACHABLE else "has no launcher"
        self._surplus -= far.weight
        if hosted.has_formed:
            say(f"{far.host.name} {how} any more: {said}")
        elif self._surplus < 0:
            hosted.begin_stop(f"because {far.host.name} {how}: {said}")
        else:
            say(f"going on without {far.host.name}, which {how}: {said}")


def _raise(error: BaseException) -> NoReturn:
    """`Tasks` calls this from a callback of the loop, so the error ends `Loop.run`."""
    raise error


def _send(process: Process, data: bytes, courier: LaunchCourier | None) -> None:
    assert process.stdin is not None
    with contextlib.suppress(OSError):  # ssh has ended, and says why.
        process.stdin.write(data)
        if courier:
            courier.copy_call(process.stdin)
        process.stdin.flush()
