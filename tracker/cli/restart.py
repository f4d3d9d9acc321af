import click

from tracker.cli import flags
from tracker_proto.v1 import tracker_pb2 as pb


@click.command()
@flags.naming
def restart(job: str | None, address: str | None, address_file: str | None) -> None:
    """Have the ranks save and end, and form the group again. It spends no restart.

    \b
    Example:
      tracker restart 6f1c
    """
    from tracker.cli import remote

    with remote.connect(job, address, address_file) as connection:
        remote.intervene(connection, pb.Intervention(restart=pb.Empty()), "Cannot restart")
        click.echo("The ranks are asked to end, and the group will then form again.")
