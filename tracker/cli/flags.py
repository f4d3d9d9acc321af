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

# In each group, the flags before the bar are everyday ones. The rest, and any that is in no group, need --help-all.
_GROUPS = {
    "The group": "procs world_size hosts ssh address_file job | hostfile serve address sort_by timeout preflight",
    "The processes": "| env grace master_port tty numa_binding",
    "Healing": "max_restarts min_workers | restart_args max_repeats last_call spares grow exclude_after health_check "
    "health_check_timeout warm preload on_lost_tracker state",
    "Hangs and progress": "hang_warn hang_timeout debug | debug_wait progress slow_window stop_on no_probe "
    "heartbeat_timeout resume_timeout",
    "Watching": "http_port notify | notify_command notify_on requeue linger",
    "Logs": "log_dir | log_format log_file keep_logs log_pipeline log_ops",
    "The network": "| host port advertise address_file_mode xgboost_port xgboost_allow no_auth plaintext "
    "tls_cert tls_key tls_ca",
}


def _show_all(context: click.Context, flag: click.Parameter, is_given: bool) -> None:
    if is_given and not context.resilient_parsing:
        context.meta["help_all"] = True
        click.echo(context.get_help())
        context.exit()


help_all = click.option(
    "--help-all", is_flag=True, is_eager=True, expose_value=False, callback=_show_all, help="Show every flag, and exit."
)


class Grouped(click.Command):
    """Its help lists the flags by topic."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        rows = {str(param.name): row for param in self.get_params(ctx) if (row := param.get_help_record(ctx))}
        others = " ".join(name for name in rows if not name.startswith("help"))
        for title, names in {**_GROUPS, "Others": f"| {others}", "Help": "help help_all"}.items():
            shown = names if ctx.meta.get("help_all") else names.partition("|")[0]
            if group := [rows.pop(name) for name in shown.split() if name in rows]:
                with formatter.section(title):
                    formatter.write_dl(group, col_max=28)
