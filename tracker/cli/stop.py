import click

from tracker.cli import flags
from tracker_proto.v1 import tracker_pb2 as pb


@click.command()
@flags.naming
def stop(job: str | None, address: str | None, address_file: str | None) -> None:
    """End the job. Every worker is told, and launchers end their processes.

    \b
    Example:
      tracker stop 6f1c
    """
    from tracker.cli import remote

    with remote.connect(job, address, address_file) as connection:
        connection.call("Stop", pb.Empty(), pb.Empty, timeout=30)
        click.echo(f"The tracker at {connection.address} is stopping.")
