import click

from tracker.cli import flags
from tracker_proto.v1 import tracker_pb2 as pb
from worker._common.ranks import name_ranks
from worker._common.text import inert, inert_lines
from worker._common.timeouts import finite, limit

_TRACKERS_SECONDS = 30.0
_NO_VARIABLES = "No variables: your frames have none, or the rank has ended, has no probe, is traced or holds the GIL"


@click.command()
@flags.naming
@flags.ranks
@click.option("--timeout", type=float, default=3.0, metavar="SECONDS", help="How long to wait for answers. [3]")
@click.option("--locals", "with_locals", is_flag=True, help="Also show the variables in your own frames.")
def stacks(
    job: str | None,
    address: str | None,
    address_file: str | None,
    rank: tuple[int, ...],
    timeout: float,
    with_locals: bool,
) -> None:
    """Show where the workers are, the odd ones first.

    Alike stacks are grouped. The script needs no change. After a failure, it shows where the other ranks were at that
    moment.

    \b
    Examples:
      tracker stacks
      tracker stacks --rank 3 --locals
    """
    from tracker.cli import remote

    with remote.connect(job, address, address_file) as connection:
        request = pb.StacksRequest(ranks=rank, timeout=timeout, with_locals=with_locals)
        deadline = finite(limit(timeout) + _TRACKERS_SECONDS)
        for group in connection.pages("Stacks", request, pb.StackGroup, deadline):
            roles = f" ({inert(', '.join(group.roles))})" if group.roles else ""
            who = click.style(f"{name_ranks(group.ranks, shown=32)}{roles}:", bold=True)
            if group.answered:
                text = f"{group.text}\n{group.variables or _NO_VARIABLES}" if with_locals else group.text
                click.echo("\n".join([who, *(f"  {line}" for line in inert_lines(text)), ""]))
            else:
                click.echo(f"{who} {inert(group.text)}")
