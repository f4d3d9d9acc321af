"""`tracker run` as `tracker.launch` starts it. Its flags come over a socket, since they may hold secrets."""

import json
import os
import select
import signal
from collections.abc import Mapping
from difflib import get_close_matches
from functools import partial
from typing import Any

import click

from tracker.agent import main
from tracker.agent.courier import COMMAND, LaunchCourier
from tracker.agent.setup.flags import LaunchFlags
from tracker.cli import flags, torchrun_flags
from tracker.signals import Signalled
from tracker_proto.errors import TrackerError, TrackerLost
from worker._common import console, secrets
from worker._common.reports import error_of
from worker._common.threads import Background

_CHECK_MILLISECONDS = 500
_REFUSED = {
    "it starts all of its job's launchers itself; for several machines, give hosts": (
        *("address", "address_file", "serve", "sidecar", "nnodes", "node_rank", "master_addr"),
        *("rdzv_backend", "rdzv_endpoint"),
    ),
    "its ranks run a function": ("module", "no_python", "run_path"),
    "a restart calls the function with the same arguments; have it look for a checkpoint": ("restart_args",),
    "its job ends with its caller, and so cannot go on later": ("requeue", "state"),
    "that flag is not for users": ("from_stdin", "started_by", "called_through", "print_completion"),
}


def run(command: click.Command, descriptor: int) -> int:
    os.set_inheritable(descriptor, False)
    with open(descriptor, "rb", closefd=False) as source:
        if not (line := source.readline()).endswith(b"\n"):
            return 1  # The caller was interrupted.
        order = json.loads(line)
        courier = LaunchCourier(
            source, order["call_bytes"], descriptor, secrets.of_command(order["arguments"]), order["title"]
        )
    Background("lifeline", partial(_end_with_caller, descriptor, order["caller"]), console.report_crash).start()
    try:
        status = main.run(COMMAND, parse(command, order["keywords"]), order["line"], courier)
    except Signalled as signalled:
        courier.conclude(TrackerLost(f"The job was stopped by {signal.Signals(signalled.number).name}"))
        raise
    except (ValueError, TrackerError) as error:
        courier.conclude(error)
        return 1
    courier.conclude(error_of(courier.ending) if courier.ending else TrackerLost("The job has ended with no outcome"))
    return status


def parse(command: click.Command, keywords: Mapping[str, Any]) -> LaunchFlags:
    """By way of the command's own parser, so that a keyword takes just what its flag does. Raises ValueError."""
    options = {
        spelling.lstrip("-").replace("-", "_"): option
        for option in command.params
        if isinstance(option, click.Option)
        for spelling in option.opts
    }
    words: list[str] = []
    for name, value in keywords.items():
        if name not in options:
            guess = "".join(f"; did you mean {one}?" for one in get_close_matches(name, options, 1))
            raise ValueError(f"launch has no keyword {name}, since `tracker run` has no such flag{guess}")
        if value is not None and value is not False:
            if why := next((why for why, names in _REFUSED.items() if options[name].name in names), None):
                raise ValueError(f"launch takes no {name}, because {why}")
            words += _words(options[name], name, value)
    try:
        given = flags.given(command.make_context("tracker run", words).params)
    except click.UsageError as error:
        raise ValueError(error.format_message()) from None
    given = torchrun_flags.translate(given)
    has_hosts = "hosts" in given or "hostfile" in given
    if has_hosts and keywords.get("ssh") is False:
        raise ValueError("launch reaches other hosts only by ssh; leave out ssh=False")
    # Whatever a scheduler's variables say, no launcher comes that we have not started.
    way = "ssh" if has_hosts or "ssh" in given else "standalone"
    return LaunchFlags.parse({**given, way: True})


def _words(option: click.Option, name: str, value: Any) -> list[str]:
    flag = max(option.opts, key=len)
    if option.is_flag and value not in (0, 1):
        raise ValueError(f"{name} takes True or False, not {value!r}")
    if option.is_flag:
        return [flag] if value else []
    values = value
    if isinstance(value, dict):
        values = [key if one is None else f"{key}={one}" for key, one in value.items()]
    texts = [str(one) for one in values] if isinstance(values, list) else [str(values)]
    return [f"{flag}={text}" for text in (texts if option.multiple else [",".join(texts)])]


def _end_with_caller(descriptor: int, caller: int) -> None:
    """It hangs up when it is interrupted, and when it dies, unless a process that it has forked holds the socket."""
    hang_up = select.poll()
    hang_up.register(descriptor, select.POLLIN)
    while not hang_up.poll(_CHECK_MILLISECONDS) and os.getppid() == caller:
        pass
    os.kill(os.getpid(), signal.SIGTERM)  # After a Ctrl-C that has reached us too, this counts as its echo.
