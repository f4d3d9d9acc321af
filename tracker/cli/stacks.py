import click

from tracker.cli import flags
from tracker_proto.text import inert, inert_lines, name_ranks
from tracker_proto.v1 import tracker_pb2 as pb


@click.command()
@flags.finding
@flags.ranks
@click.option("--timeout", type=float, default=3.0, metavar="SECONDS", help="How long to wait for answers. [3]")
def stacks(address: str | None, address_file: str | None, rank: tuple[int, ...], timeout: float) -> None:
    """Show where the workers are, with alike stacks grouped and the odd one first.

    \b
    Examples:
      tracker stacks
      tracker stacks --rank 3
    """
    from tracker.cli import remote

    with remote.connect(address, address_file) as connection:
        for group in connection.pages("Stacks", pb.StacksRequest(ranks=rank, timeout=timeout), pb.StackGroup):
            who = click.style(f"{name_ranks(group.ranks, shown=32)}:", bold=True)
            if group.answered:
                click.echo("\n".join([who, *(f"  {line}" for line in inert_lines(group.text)), ""]))
            else:
                click.echo(f"{who} {inert(group.text)}")
