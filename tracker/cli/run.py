from typing import Any

import click

from tracker.cli import flags
from tracker.signals import ignore_checkpoint_signals
from tracker_proto import limits
from tracker_proto.addresses import split_list


@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "-n",
    "--procs",
    type=click.IntRange(1, limits.LAUNCHER_SEATS),
    default=1,
    metavar="K",
    help="How many processes to start on this machine.",
)
@click.option("--world-size", type=int, metavar="N", help="All processes of the job. [K times the launchers]")
@click.option(
    "--grace", type=click.FloatRange(0), default=10.0, metavar="SECONDS", help="From SIGTERM to SIGKILL. [10]"
)
@click.option("--no-probe", is_flag=True, help="Put no probe into Python processes. Less can then be said of a hang.")
@click.option("--health-check", metavar="COMMAND", help="Run this before each generation; if it fails, stay out.")
@click.option(
    "--health-check-timeout", type=click.FloatRange(0), default=60.0, metavar="SECONDS", help="0 is no limit. [60]"
)
@click.option("--warm", is_flag=True, help="Keep the next generation's processes parked, with their imports done.")
@click.option("--preload", metavar="A,B", default="", help="What they import. Implies --warm. [the frameworks in use]")
@click.option(
    "--on-lost-tracker",
    type=click.Choice(["continue", "kill"], case_sensitive=False),
    default="continue",
    help="What becomes of the processes of a launcher that is cut off. [continue]",
)
@click.option("--serve", is_flag=True, help="Host the tracker in any case, and write --address-file.")
@flags.finding
@flags.serving
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def run(
    command: tuple[str, ...],
    procs: int,
    grace: float,
    no_probe: bool,
    health_check: str | None,
    health_check_timeout: float,
    warm: bool,
    preload: str,
    on_lost_tracker: str,
    serve: bool,
    address: str | None,
    **options: Any,
) -> int:
    """Start K processes as workers, with RANK and the rest set.

    It joins the tracker that an address names. Under a scheduler, or with TRACKER_HOSTS, the first launcher hosts
    one for all. Otherwise it hosts its own. The flags of `tracker serve` apply where it hosts.

    \b
    Examples:
      tracker run -n 4 -- python train.py
      tracker run -n 4 --max-restarts 3 -- python train.py
      srun --nodes 4 tracker run -n 8 -- python train.py
    """
    ignore_checkpoint_signals()
    from tracker.agent.launcher import launch
    from tracker.agent.plan import make_plan
    from tracker.agent.work import Work

    modules = split_list(preload)
    if bad := [name for name in modules if not all(part.isidentifier() for part in name.split("."))]:
        raise ValueError(f"--preload takes the names of modules, as in torch,transformers; not {bad[0]!r}")
    if no_probe and (warm or modules):
        raise ValueError("--warm parks processes through the probe; leave out --no-probe")
    work = Work(
        command,
        procs,
        grace,
        not no_probe,
        health_check,
        health_check_timeout,
        warm or bool(modules),
        modules,
        on_lost_tracker == "kill",
    )
    return launch(work, make_plan(procs, serve, address, flags.given(options)))
