"""Flags that several commands share."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from tracker.options import FLAGS, spelled
from worker._common.settings import DECLARED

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


def _turn_encryption_off(context: click.Context, flag: click.Parameter, is_given: bool) -> None:
    if is_given:
        DECLARED["plaintext"].var.set(True)


plaintext = click.option(
    "--plaintext",
    is_flag=True,
    expose_value=False,
    callback=_turn_encryption_off,
    help="Do not encrypt. Both sides need it. [TRACKER_PLAINTEXT]",
)
finding = _together(
    click.option("--address", metavar="HOST[:PORT]", help="The tracker. By default it is found as workers find it."),
    click.option("--address-file", metavar="FILE", help="The tracker's address file."),
    plaintext,
)
naming = _together(click.argument("job", required=False), finding)
serving = _together(*map(declared, FLAGS))


_GROUPS = {
    "The group": "world_size hosts hostfile ssh serve address address_file job sort_by timeout",
    "Healing": "max_restarts max_repeats min_workers last_call spares grow exclude_after health_check "
    "health_check_timeout warm preload on_lost_tracker state",
    "Hangs and deaths": "hang_warn hang_timeout no_probe heartbeat_timeout resume_timeout",
    "Progress": "progress slow_window",
    "Unattended": "notify notify_command notify_on requeue",
    "Logs": "log_format log_file log_dir keep_logs log_pipeline log_ops",
}
_NETWORK = (
    "host port advertise address_file_mode http_port linger xgboost_port xgboost_allow no_auth plaintext "
    "tls_cert tls_key tls_ca"
)


class Grouped(click.Command):
    """Its help lists the flags by topic. Those of the network, which few need, are only named."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        options = [param for param in self.params if isinstance(param, click.Option)]
        rows = {str(param.name): row for param in options if (row := param.get_help_record(ctx))}
        network = [rows.pop(name)[0].split()[0] for name in _NETWORK.split() if "procs" in rows]
        groups = {title: [rows.pop(name) for name in names.split() if name in rows] for title, names in _GROUPS.items()}
        rest = list(rows.values())
        for title, group in ({"The processes": rest, **groups} if network else {**groups, "The network": rest}).items():
            with formatter.section(title):
                formatter.write_dl(group, col_max=28)
        if network:
            with formatter.section("As in `tracker serve --help`"):
                formatter.write_text(", ".join(network))
