"""Flags that several commands share."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from tracker.options import FLAGS, spelled

_Command = TypeVar("_Command", bound=Callable[..., Any])


def declared(name: str) -> Callable[[_Command], _Command]:
    """The flag of a field of `Options`. Its default is left to that field, so that `given` can tell it apart."""
    flag = FLAGS[name]
    if flag.parse is bool:
        return click.option(spelled(name), is_flag=True, help=flag.help)
    return click.option(spelled(name), metavar=flag.metavar, help=flag.help, type=flag.parse, multiple=flag.multiple)


def given(flags: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value is not None and value is not False and value != ()}


def _together(*flags: Any) -> Callable[[_Command], _Command]:
    def decorate(command: _Command) -> _Command:
        for flag in reversed(flags):
            command = flag(command)
        return command

    return decorate


ranks = click.option(
    "--rank", metavar="R", help="Only this rank. May be repeated.", type=click.IntRange(0, 2**31), multiple=True
)
finding = _together(
    click.option("--address", metavar="HOST[:PORT]", help="The tracker. By default it is found as workers find it."),
    click.option("--address-file", metavar="FILE", help="The tracker's address file."),
)
serving = _together(*map(declared, FLAGS))
