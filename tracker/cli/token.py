import click

from tracker.cli import flags
from tracker_proto.errors import TrackerError
from tracker_proto.v1 import tracker_pb2 as pb


@click.command()
@flags.naming
def token(job: str | None, address: str | None, address_file: str | None) -> None:
    """Print the job's read-only token, for the page and the metrics.

    \b
    Example:
      curl -H "Authorization: Bearer $(tracker token)" http://gpu1:8080/metrics
    """
    from tracker.cli import remote

    with remote.connect(job, address, address_file) as connection:
        if not (read_token := connection.call("Probe", pb.Empty(), pb.Welcome, timeout=30).read_token):
            raise TrackerError("This token only takes a seat; use one that controls the job")
        click.echo(read_token)
