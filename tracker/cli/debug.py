import click

from tracker.cli import flags


@click.command()
@flags.naming
@click.option("--rank", metavar="R", type=click.IntRange(0, 2**31), help="[the one that is held, or that stalls]")
@click.option("--continue", "releases", is_flag=True, help="Open no session, and let the held ranks go on.")
def debug(job: str | None, address: str | None, address_file: str | None, rank: int | None, releases: bool) -> int:
    """Open pdb on a rank, on any host. The job needs `tracker run --debug`.

    Commands come from the terminal or from stdin. Ctrl-C interrupts a command, and not the job. When the session ends,
    the rank goes on. `continue all` also lets the other held ranks go on, and `continue others` only those.

    \b
    Examples:
      tracker debug
      tracker debug --rank 3
      echo 'p step' | tracker debug
      tracker debug --continue
    """
    from tracker.cli import debug_prompt, remote
    from tracker_proto.v1.debug_pb2 import Typed

    first = Typed(release=Typed.Release(rank=rank)) if releases else Typed(attach=Typed.Attach(rank=rank))
    with remote.connect(job, address, address_file) as connection:
        debug_prompt.converse(connection.stream("Debug", first))
    return 0
