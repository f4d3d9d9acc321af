"""The `tracker` command. Each command is a module here, loaded only when it is used."""

import importlib
import io
import os
import sys
from typing import Any

import click

from tracker.signals import Signalled, on_ending_signals, raise_signalled
from tracker_proto import __version__
from tracker_proto.errors import DiscoveryError, TrackerError
from worker._common import console
from worker._common.output import write_bytes

_COMMANDS = (
    "serve",
    "run",
    "ls",
    "status",
    "logs",
    "stacks",
    "debug",
    "profile",
    "report",
    "hosts",
    "stop",
    "restart",
    "exclude",
    "token",
    "doctor",
    "env",
)


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return getattr(importlib.import_module(f"{__name__}.{cmd_name}"), cmd_name) if cmd_name in _COMMANDS else None


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="cluster-tracker", message="%(prog)s %(version)s")
def _tracker() -> None:
    """Starts a distributed job and says who broke it.

    \b
    Examples:
      tracker run -n 4 train.py               four processes on this machine
      srun tracker run -n 8 train.py          eight on each node, as one world
      tracker serve -n 4 --address-file job   for workers that you start yourself
      tracker status --watch                  who is there, and who is missing
      tracker report                          what happened to the latest job
    """


class _Stdout(io.FileIO):
    def write(self, data: Any) -> int:
        write_bytes(self.fileno(), data)
        return len(data)


def main() -> None:
    if isinstance(out := sys.stdout, io.TextIOWrapper):
        sys.stdout = io.TextIOWrapper(
            _Stdout(1, "w", closefd=False), out.encoding, "backslashreplace", write_through=True
        )
    on_ending_signals(raise_signalled)
    try:
        try:
            status = _run(sys.argv[1:] or ["--help"])
            console.drain(wait_for_lines=True)
        except Signalled as signalled:
            status = 128 + signalled.number
            console.drain()
    except Signalled as signalled:
        status = 128 + signalled.number
    os._exit(status)  # A normal exit would wait for any thread that a full pipe blocks.


def _run(arguments: list[str]) -> int:
    try:
        return int(_tracker.main(arguments, "tracker", standalone_mode=False) or 0)
    except click.UsageError as error:
        command = f"tracker {arguments[0]}" if arguments[0] in _COMMANDS else "tracker"  # Not every error has its ctx.
        return _fail(f"{error.format_message()} See `{command} --help`.", 2)
    except (ValueError, DiscoveryError) as error:
        return _fail(str(error), 2)
    except TrackerError as error:
        return _fail(str(error), 1)


def _fail(message: str, status: int) -> int:
    console.say(message)
    return status
