import os
import resource
from collections.abc import Iterator
from contextlib import closing

import click

from tracker.cli import flags
from tracker.cli.env import misspellings
from tracker_proto import __version__
from tracker_proto.errors import DiscoveryError
from tracker_proto.v1 import tracker_pb2 as pb
from worker._client import discovery
from worker._client.connection import Connection
from worker._client.dial import Dialer
from worker._client.retry import DialError, Step
from worker._client.target import Target
from worker._client.transport import CallError
from worker._common.settings import check_all
from worker._common.text import inert

_CHECKS = ("source", "file", "name", "connection", "token", "job", "version")
_CHECK_OF_STEP = {Step.ENDED_FILE: "file", Step.TLS: "connection", Step.STALE: "connection", Step.STANDBY: "connection"}
_ADVICE = {
    Step.FILE: "Start `tracker serve --address-file` with this path, on a filesystem that both machines see.",
    Step.NAME: "Correct the name, or have the tracker --advertise an IP address.",
    Step.CONNECTION: "Check that the tracker runs there, and that its --host and any firewall allow this route.",
    Step.STALE: "Start the tracker again with this --address-file, or point at the new one's.",
    Step.STANDBY: "List every tracker in TRACKER_ADDRESS, and check that they reach etcd.",
}
_ADVICE[Step.ENDED_FILE] = _ADVICE[Step.FILE]
_FEW_DESCRIPTORS = 4096


@click.command()
@flags.finding
def doctor(address: str | None, address_file: str | None) -> int:
    """Find out why this machine cannot join. It takes no seat.

    \b
    Examples:
      tracker doctor
      srun tracker doctor --address node1
    """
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
        failed, facts = _CHECK_OF_STEP.get(failure.step, failure.step.name.lower()), _local_facts(dialer)
        for check in _CHECKS[: _CHECKS.index(failed)]:
            _show("ok", check, facts.get(check, ""))
        _show("FAIL", failed, f"{str(failure.error).rstrip('.')}. {_ADVICE.get(failure.step, '')}")
        return 1
    except (DiscoveryError, ValueError) as error:
        _show("FAIL", "source", str(error))
        return 1
    facts = _local_facts(dialer) | _remote_facts(connection, welcome)
    for check in _CHECKS:
        _show("ok", check, facts[check])
    click.echo("This machine can reach the tracker, and is admitted.")
    return 0


def _local_facts(dialer: Dialer) -> dict[str, str]:
    if not (found := dialer.found):
        return {"source": "an address file"}
    return {"source": f"{found.source}: {', '.join(found.addresses)}", "file": "read" if found._file else "not used"}


def _remote_facts(connection: Connection, welcome: pb.Welcome) -> dict[str, str]:
    return {
        "name": f"{connection.address.host} is {connection.endpoint.host}",
        "connection": f"{connection.endpoint}, from {connection.own_host}",
        "token": "accepted",
        "job": welcome.job or "the tracker names none",
        "version": f"tracker {welcome.version}, here {__version__}",
    }


def _warnings() -> Iterator[str]:
    yield from misspellings()
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < _FEW_DESCRIPTORS:
        yield f"The descriptor limit is {soft:,}, which a large job can exhaust; raise it with `ulimit -n`."
    for folder in dict.fromkeys(map(os.path.abspath, [".", *os.environ.get("PYTHONPATH", "").split(os.pathsep)])):
        if os.path.isfile(path := os.path.join(folder, "worker.py")):
            yield f"{path} shadows the package `worker`; rename it."


def _show(verdict: str, check: str, text: str) -> None:
    colour = None if os.environ.get("NO_COLOR") else {"ok": "green", "warn": "yellow", "FAIL": "red"}[verdict]
    click.echo(f"{click.style(verdict.ljust(4), colour)}  {check:<10}  {inert(text)}".rstrip())
