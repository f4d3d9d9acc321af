import click

from tracker.cli import flags
from tracker_proto.v1 import tracker_pb2 as pb


@click.command()
@flags.finding
def stop(address: str | None, address_file: str | None) -> None:
    """End the job. Every worker is told, and launchers end their processes.

    \b
    Example:
      tracker stop --address-file job
    """
    from tracker.cli import remote

    with remote.connect(address, address_file) as connection:
        connection.call("Stop", pb.Empty(), pb.Empty, timeout=30)
        click.echo(f"The tracker at {connection.address} is stopping.")
