"""--ssh: starts the other hosts' launchers with the system's ssh, and ends them with this one.

A far shell may be any shell, and anyone may read a command line. So ssh only starts `sh`, and two lines follow on its
stdin. The first starts `tracker run --from-stdin`, and the second is the command, the flags and the token, as JSON.
That stdin then stays open for as long as we live. For `tracker.launch`, the call follows the second line, and the far
ranks' results come back on stdout.
"""

import collections
import contextlib
import json
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from tracker.agent.agent import Agent
from tracker.agent.courier import COMMAND, Courier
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
from tracker.tasks import in_thread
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
    courier: Courier | None,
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
    spec = WorkerSpec(words, 0, flags.grace, requeues=flags.requeue)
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
        "given": flags.as_json(),
        "variables": variables.for_other_hosts(os.environ, added),
    }
    order |= {"line": line, "call_bytes": courier.call_bytes if courier else 0}
    order["secrets"] = courier.secrets if courier else []
    return plan, RemoteLaunchers(others, order, surplus, spec.grace, courier)


def _is_sure(flags: LaunchFlags, place: int | None) -> bool:
    """Whether it is known beforehand which ranks this machine gets."""
    return place == 0 or not isinstance(flags.procs, str)


def plan_far(started_by: str) -> tuple[Plan, Courier | None]:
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
    flags = LaunchFlags.parse(order["given"])
    size = order["call_bytes"]
    courier = Courier(sys.stdin.buffer, size, sys.stdout.fileno(), order["secrets"]) if size else None
    spec = make_spec(COMMAND if courier else order["words"], flags, order["slots"])
    # The address from which ssh has come is sure to lead back, unless it came through another machine.
    caller = os.environ.get("SSH_CONNECTION", "").split()[:1]
    addresses = [*(str(Address(host, order["port"])) for host in caller), *order["addresses"]][: limits.CANDIDATES]
    target = Target(
        ",".join(addresses), token=order["token"], job=order["job"], instance=order["instance"], source="--ssh"
    )
    Background("lifeline", _end_with_stdin, console.report_crash).start()
    plan = Plan(
        replace(spec, on_lost_tracker="kill", is_remote=True, tty_rank=None),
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
    retries: int = 0


@dataclass
class _Login:
    """What has come back over one ssh."""

    last_words: list[str] = field(default_factory=list)
    program: str = ""
    """The one that the far shell has started, until that says that it runs."""


class RemoteLaunchers:
    def __init__(
        self, hosts: Sequence[_FarHost], order: dict[str, Any], surplus: int, grace: float, courier: Courier | None
    ) -> None:
        """The first group can form without `surplus` of the listed seats."""
        self._ssh = ssh.client()
        self._unstarted = collections.deque(hosts)
        self._pausing = 0
        self._logging_in: set[Process] = set()
        self._order = order
        self._surplus = surplus
        self._grace = grace
        self._courier = courier
        self._running: dict[Process, PipeReader] = {}

    async def run_beside(self, agent: Agent | None, loop: Loop, runner: Runner, hosted: HostedTracker) -> int:
        """Returns the agent's exit status, or without one the job's."""
        self._loop, self._runner, self._hosted = loop, runner, hosted
        try:
            self._start_more()
            status = await agent.run() if agent else None
            await loop.until(lambda: loop.signals or not (self._running or self._pausing) or hosted.has_closed)
            if loop.signals:
                hosted.begin_stop(f"by {signal.Signals(loop.signals[0]).name}")
            await loop.until(lambda: len(loop.signals) > 1 or not self._running, self._grace + _EXIT_SECONDS)
            if not hosted.has_ended and not loop.signals:
                hosted.begin_stop("because every launcher has ended")
            return (0 if hosted.has_finished else 1) if status is None else status
        finally:
            self._unstarted.clear()
            for process, output in self._running.items():
                process.kill()
                output.close()

    def _start_more(self) -> None:
        while self._unstarted and len(self._logging_in) < _LOGINS_AT_ONCE:
            far = self._unstarted.popleft()
            if not (self._loop.signals or self._hosted.has_ended):
                self._start(far)

    def _start(self, far: _FarHost) -> None:
        loop, hosted = self._loop, self._hosted
        process = self._runner.start(
            Program(ssh.command(self._ssh, far.host), stdin=subprocess.PIPE, merges_output=not self._courier)
        )
        login = _Login()
        relay = partial(self._relay, far, process, login)
        self._running[process] = PipeReader(loop, process.outputs[-1], relay, console.is_full)
        self._logging_in.add(process)
        loop.events.call_later(_LOGIN_SECONDS, self._let_next_log_in, process)
        process.on_exit = partial(self._exited, far, process, login)
        if self._courier:
            self._forward(self._courier, process, relay)
        order = {**self._order, **hosted.invitation(), "place": far.place, "slots": far.host.slots}
        line = json.dumps({**order, "folder": os.getcwd()})
        data = os.fsencode(f"{ssh.start_line()}\n{line}\n")
        Background("order", partial(_send, process, data, self._courier), console.report_crash).start()

    def _forward(self, courier: Courier, process: Process, relay: Callable[[list[str]], None]) -> None:
        """This ssh counts as running until all that it has brought is passed on."""
        events, exited = self._loop.events, process.on_exit
        forwarding = in_thread(
            courier.forward, process.outputs[0], lambda line: events.call_soon_threadsafe(relay, [line])
        )

        def drain(status: int) -> None:
            process.kill()  # Whatever ssh has left running may hold the pipe.
            forwarding.add_done_callback(lambda _: exited(status))
            forwarding.add_done_callback(lambda _: self._loop.changed())

        process.on_exit = drain

    def _let_next_log_in(self, process: Process) -> None:
        self._logging_in.discard(process)
        self._start_more()

    def _retry(self, far: _FarHost) -> None:
        self._pausing -= 1
        self._unstarted.append(far._replace(retries=far.retries + 1))
        self._start_more()

    def _relay(self, far: _FarHost, process: Process, login: _Login, lines: list[str]) -> None:
        if any(line.endswith(ssh.LOGGED_IN) for line in lines):
            lines = [line.removesuffix(ssh.LOGGED_IN) for line in lines if line != ssh.LOGGED_IN]
            self._let_next_log_in(process)
        for line in lines:
            if line.startswith(ssh.STARTING) or line == ssh.STARTED:
                login.program = line.partition(ssh.STARTING)[2]
                continue
            login.last_words = [*login.last_words, *filter(str.strip, [line])][-_LAST_WORDS:]
            console.keep(f"{inert(far.host.name)}: {inert(line)}\n")

    def _exited(self, far: _FarHost, process: Process, login: _Login, status: int) -> None:
        """The tracker cannot know that a host will never come. Once a group has formed, it alone decides."""
        hosted = self._hosted
        self._running.pop(process).close()
        process.kill()  # ssh may have left a proxy command.
        self._let_next_log_in(process)
        words = login.last_words
        if status == ssh.UNREACHABLE and ssh.was_turned_away(words) and far.retries < len(_RETRY_PAUSES):
            self._pausing += 1
            self._loop.events.call_later(_RETRY_PAUSES[far.retries], self._retry, far)
            return
        if hosted.has_ended or status == 0 or (status == 1 and hosted.has_formed):  # The tracker has said why.
            return
        said = " ".join(words) or f"it ended with status {status}"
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


def _send(process: Process, data: bytes, courier: Courier | None) -> None:
    assert process.stdin is not None
    with contextlib.suppress(OSError):  # ssh has ended, and says why.
        process.stdin.write(data)
        if courier:
            courier.copy_call(process.stdin)
        process.stdin.flush()
