import re
import sys
from typing import Any

import click

from tracker.cli import completion, flags, torchrun_flags
from tracker.signals import ignore_checkpoint_signals
from tracker_proto import limits

_TORCHRUNS_HELP = (
    "Its command line works as it is: --nproc-per-node, --standalone, --nnodes, --node-rank, --master-addr, "
    "--rdzv-endpoint, -m and the rest, with - or _, or as PET_* variables."
)


def _procs(text: str) -> int | str:
    if (word := text.strip().lower()) in ("gpu", "xpu", "cpu", "auto"):
        return word
    if not re.fullmatch("[0-9]{1,9}", word) or not 1 <= int(word) <= limits.LAUNCHER_SEATS:
        raise ValueError(f"{text} is not in the range 1<=x<={limits.LAUNCHER_SEATS}, nor gpu, cpu or auto.")
    return int(word)


class _RunCommand(flags.Grouped):
    """It also takes torchrun's flags where they are cut short."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, list(args))
        except click.NoSuchOption as error:
            if not (whole := torchrun_flags.unabbreviated(error.option_name)):
                raise
            flag = error.option_name.replace("_", "-")
            at = next(index for index, word in enumerate(args) if word.partition("=")[0].replace("_", "-") == flag)
            return self.parse_args(ctx, [*args[:at], whole + args[at][len(flag) :], *args[at + 1 :]])

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Coming from torchrun"):
            formatter.write_text(_TORCHRUNS_HELP)


@click.command(
    cls=_RunCommand,
    params=torchrun_flags.options(),
    context_settings={"allow_interspersed_args": False, "token_normalize_func": lambda flag: flag.replace("_", "-")},
)
@click.option(
    "-n",
    "--procs",
    "--nproc-per-node",
    "procs",
    type=_procs,
    metavar="K",
    help="How many processes to start here; or gpu, cpu or auto. [1]",
)
@click.option("--world-size", type=int, metavar="N", help="All processes of the job. [what the launchers bring]")
@click.option("--role", type=str.strip, metavar="NAME", help="Name these ranks, in a job of several programs.")
@click.option("--sidecar", is_flag=True, help="These ranks only serve the others, and end when those have finished.")
@click.option("--hostfile", metavar="FILE", help="The job's hosts, and their slots.")
@click.option("--ssh", is_flag=True, help="Start the launchers on those hosts.")
@click.option("--env", metavar="NAME[=VALUE]", multiple=True, help="Give every rank this variable, also under --ssh.")
@click.option("--serve", is_flag=True, help="Host the tracker in any case, and write --address-file.")
@click.option("--grace", type=click.FloatRange(0), metavar="SECONDS", help="From SIGTERM to SIGKILL. [30]")
@click.option("--master-port", type=click.IntRange(0, 65535), metavar="N", help="MASTER_PORT. [any free one]")
@click.option("--tty", type=click.IntRange(0), metavar="RANK", help="Give this rank a terminal, for pdb and live bars.")
@click.option("--debug", is_flag=True, help="Let `tracker debug` in. breakpoint() and a crash then wait for it.")
@click.option("--debug-wait", type=click.FloatRange(0), metavar="SECONDS", help="For how long. 0 is no limit. [600]")
@click.option(
    "--numa-binding",
    type=click.Choice(["node", "socket", "exclusive", "core-complex"], case_sensitive=False),
    metavar="MODE",
    help="Bind to CPUs near the GPU: node, socket, exclusive or core-complex.",
)
@click.option("--no-probe", is_flag=True, help="Put no probe into Python processes. Less can then be said of a hang.")
@click.option("--health-check", metavar="COMMAND", help="Run this before each generation; if it fails, stay out.")
@click.option("--health-check-timeout", type=click.FloatRange(0), metavar="SECONDS", help="0 is no limit. [60]")
@click.option("--restart-args", metavar="'ARGS'", help="Add these to the command after a restart or a requeue.")
@click.option("--warm", is_flag=True, help="Keep the next generation's processes parked, with their imports done.")
@click.option("--preload", metavar="A,B", help="More packages for them to import. Implies --warm.")
@click.option("--requeue", is_flag=True, help="Under Slurm, end before the time limit or on preemption, and run again.")
@click.option(
    "--on-lost-tracker",
    type=click.Choice(["auto", "continue", "kill"], case_sensitive=False),
    metavar="auto|continue|kill",
    help="For the processes of a launcher that is cut off. auto freezes them if they could be replaced. [auto]",
)
@click.option(
    "--print-completion",
    type=click.Choice(completion.SHELLS, case_sensitive=False),
    callback=completion.print_script,
    is_eager=True,
    expose_value=False,
    hidden=True,
)
@click.option("--from-stdin", is_flag=True, hidden=True)
@click.option("--started-by", default="", hidden=True)
@click.option("--called-through", type=int, hidden=True)
@flags.finding
@flags.serving
@flags.help_all
@click.argument("command", nargs=-1, type=click.UNPROCESSED, shell_complete=completion.files)
@click.pass_context
def run(context: click.Context, /, command: tuple[str, ...], from_stdin: bool, started_by: str, **options: Any) -> int:
    """Start K processes as workers, with RANK and the rest set.

    It joins the tracker that an address names. Under a scheduler, or with --hosts, the first launcher hosts one for
    all. Otherwise it hosts its own. The flags of `tracker serve` apply where it hosts.

    \b
    Examples:
      tracker run -n 4 train.py
      tracker run -n gpu --max-restarts 3 -- python train.py
      srun --nodes 4 tracker run -n 8 train.py
      tracker run -n 8 --hosts gpu[1-4] --ssh train.py
    """
    ignore_checkpoint_signals()
    from tracker.agent import main
    from tracker.agent.setup.flags import LaunchFlags

    if from_stdin:
        return main.run_from_stdin(started_by)
    if (descriptor := options["called_through"]) is not None:
        from tracker.cli import called

        return called.run(context.command, descriptor)
    if not command:
        raise click.UsageError("Missing argument 'COMMAND...'.", context)
    given = flags.given(options)
    given |= torchrun_flags.from_variables(context.command, given)
    return main.run(command, LaunchFlags.parse(torchrun_flags.translate(given)), ["tracker", *sys.argv[1:]])
