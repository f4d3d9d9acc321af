from typing import Any

import click

from tracker.cli import flags
from tracker.signals import ignore_checkpoint_signals
from tracker_proto import limits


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
@click.option("--serve", is_flag=True, help="Host the tracker in any case, and write --address-file.")
@flags.finding
@flags.serving
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def run(
    command: tuple[str, ...], procs: int, grace: float, no_probe: bool, serve: bool, address: str | None, **options: Any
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
    from tracker.agent.agent import Work
    from tracker.agent.launcher import launch
    from tracker.agent.plan import make_plan

    return launch(
        Work(command, procs, grace, probes=not no_probe), make_plan(procs, serve, address, flags.given(options))
    )
