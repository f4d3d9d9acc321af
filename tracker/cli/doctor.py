import os
import resource
import shlex
from collections.abc import Iterator
from contextlib import closing

import click

from tracker.agent.checks import interfaces
from tracker.agent.checks.interfaces import GLOO_VARIABLE, NCCL_VARIABLE, Interface, Survey
from tracker.cli import flags
from tracker.cli.env import misspellings
from tracker_proto import __version__
from tracker_proto.addresses import is_loopback
from tracker_proto.channel import PROTOCOL
from tracker_proto.errors import DiscoveryError
from tracker_proto.v1 import tracker_pb2 as pb
from worker._client import discovery
from worker._client.connection import Connection
from worker._client.dial import Dialer
from worker._client.retry import DialError, Stage
from worker._client.target import Target
from worker._client.transport import CallError
from worker._common.interfaces import is_local_bridge, usable
from worker._common.settings import check_all
from worker._common.text import inert

_CHECKS = ("source", "file", "name", "connection", "version", "token", "job")
_CHECK_OF_STAGE = {
    Stage.ENDED_FILE: "file",
    Stage.TLS: "connection",
    Stage.STALE: "connection",
    Stage.STANDBY: "connection",
}
_ADVICE = {
    Stage.FILE: "Start `tracker serve --address-file` with this path, on a filesystem that both machines see.",
    Stage.NAME: "Correct the name, or have the tracker --advertise an IP address.",
    Stage.CONNECTION: "Check that the tracker runs there, and that its --host and any firewall allow this route.",
    Stage.STALE: "Start the tracker again with this --address-file, or point at the new one's.",
    Stage.STANDBY: "List every tracker in TRACKER_ADDRESS, and check that they reach etcd.",
}
_ADVICE[Stage.ENDED_FILE] = _ADVICE[Stage.FILE]
_FEW_DESCRIPTORS = 4096
_COLOURS = {"ok": "green", "note": None, "warn": "yellow", "FAIL": "red"}
_NOT_CHECKED = (
    "Not checked: whether the job's hosts reach each other, on MASTER_PORT and other ports, and whether they have the "
    "same code. `tracker run` checks both as a job starts. Nothing here tests the GPUs or InfiniBand."
)
_FROM_VARIABLE = "TRACKER_NOTIFY"


@click.command()
@flags.finding
@click.option(
    "--notify",
    metavar="URL",
    multiple=True,
    help="Only send a trial message here. [TRACKER_NOTIFY]",
    is_flag=False,
    flag_value=_FROM_VARIABLE,
)
@click.option("--notify-command", metavar="COMMAND", help="Only run this with a trial message.")
def doctor(address: str | None, address_file: str | None, notify: tuple[str, ...], notify_command: str | None) -> int:
    """Find out why this machine cannot join.

    It also says which interface gloo and NCCL would use. It takes no seat.

    \b
    Examples:
      tracker doctor
      srun tracker doctor --address node1
      tracker doctor --notify https://hooks.slack.com/services/…
    """
    if notify or notify_command is not None:
        return _try_notifying([url for url in notify if url != _FROM_VARIABLE], notify_command)
    for warning in _warnings():
        _show("warn", "setup", warning)
    dialer = Dialer(Target(address, address_file))
    try:
        check_all()
        discovery.identity()
        with closing(dialer.dial(dialer.locate(), probe=True)) as connection:
            try:
                welcome = connection.call("Probe", pb.Empty(), pb.Welcome, timeout=5)
            except CallError as error:
                raise dialer.explain(connection, error) from None
    except DialError as failure:
        _show_interfaces()
        click.echo(_NOT_CHECKED)
        failed, facts = _CHECK_OF_STAGE.get(failure.stage, failure.stage.name.lower()), _local_facts(dialer)
        for check in _CHECKS[: _CHECKS.index(failed)]:
            _show("ok", check, facts.get(check, ""))
        _show("FAIL", failed, f"{str(failure.error).rstrip('.')}. {_ADVICE.get(failure.stage, '')}")
        return 1
    except (DiscoveryError, ValueError) as error:
        _show_interfaces()
        click.echo(_NOT_CHECKED)
        _show("FAIL", "source", str(error))
        return 1
    facts = _local_facts(dialer) | _remote_facts(connection, welcome)
    for check in _CHECKS:
        _show("ok", check, facts[check])
    _show_interfaces(connection.own_host)
    click.echo("This machine can reach the tracker, and is admitted.")
    click.echo(_NOT_CHECKED)
    return 0


def _try_notifying(urls: list[str], command: str | None) -> int:
    from tracker.options import Options
    from tracker.telling.notify.single import try_out
    from tracker.telling.notify.subscription import Subscription

    status = 0
    for is_taken, text in try_out(Subscription.of(Options(0, notify=urls, notify_command=command))):
        _show("ok" if is_taken else "FAIL", "notify", text)
        if not is_taken:
            status = 1
    return status


def _local_facts(dialer: Dialer) -> dict[str, str]:
    if not (found := dialer.found):
        return {"source": "an address file"}
    return {"source": f"{found.source}: {', '.join(found.addresses)}", "file": "read" if found._file else "not used"}


def _remote_facts(connection: Connection, welcome: pb.Welcome) -> dict[str, str]:
    return {
        "name": f"{connection.address.host} is {connection.endpoint.host}",
        "connection": f"{connection.endpoint}, from {connection.own_host}; {connection.encryption.value}",
        "token": "accepted",
        "job": welcome.job or "the tracker names none",
        "version": f"tracker {welcome.version}, here {__version__}; both speak protocol {PROTOCOL}",
    }


def _show_interfaces(own_host: str = "") -> None:
    """`own_host` is this machine's address on the route to the tracker. Without it, the default route has to do."""
    likeliest = usable()[0].host if not own_host or is_loopback(own_host) else own_host
    survey = interfaces.survey(os.environ, likeliest)
    for choice in survey.gloo:
        _show_choice("gloo", GLOO_VARIABLE, choice, survey.is_gloo_named, survey)
    if survey.nccl:
        _show_choice("NCCL", NCCL_VARIABLE, survey.nccl, survey.is_nccl_named, survey)


def _show_choice(library: str, variable: str, choice: Interface, is_named: bool, survey: Survey) -> None:
    if is_named:
        why = f"{variable} names it"
    elif library != "gloo":
        why = "it comes first"
    elif choice.address in survey.resolved:
        why = "the host's name leads there"
    else:
        why = "the host's name leads to none of its addresses"
    text, route = f"would use {choice.name} ({choice.address}), because {why}", survey.route
    remedy = f" For several machines, export {variable}={shlex.quote(route.name)}" if route else ""
    if not choice.address:
        _show("warn", library, f"{variable} names {choice.name!r}, which has no address here.{remedy}")
    elif library == "gloo" and survey.is_gloo_stranded and route:
        _show("note", library, f"{text}. On several machines, `tracker run` sets {variable}={route.name} instead")
    elif choice.is_link_local:
        _show("warn", library, f"{text}. That address is link-local, so it may not reach other machines.{remedy}")
    elif is_loopback(choice.address) or is_local_bridge(choice.name):
        _show("warn", library, f"{text}. Other machines probably cannot reach it.{remedy}")
    else:
        _show("note", library, text)


def _warnings() -> Iterator[str]:
    yield from misspellings()
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < _FEW_DESCRIPTORS:
        yield f"The descriptor limit is {soft:,}, which a large job can exhaust; raise it with `ulimit -n`."
    for folder in dict.fromkeys(map(os.path.abspath, [".", *os.environ.get("PYTHONPATH", "").split(os.pathsep)])):
        if os.path.isfile(path := os.path.join(folder, "worker.py")):
            yield f"{path} shadows the package `worker`; rename it."


def _show(verdict: str, check: str, text: str) -> None:
    colour = None if os.environ.get("NO_COLOR") else _COLOURS[verdict]
    click.echo(f"{click.style(verdict.ljust(4), colour)}  {check:<10}  {inert(text)}".rstrip())
