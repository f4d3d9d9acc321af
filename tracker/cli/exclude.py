import click

from tracker.cli import flags
from tracker_proto.v1 import tracker_pb2 as pb
from worker._common.text import inert


@click.command()
@click.argument("host")
@click.option("--undo", is_flag=True, help="Let an excluded host join again.")
@flags.naming
def exclude(host: str, undo: bool, job: str | None, address: str | None, address_file: str | None) -> None:
    """Leave a host out of the job. If it has ranks, the group forms again without it, and spends no restart.

    \b
    Examples:
      tracker exclude gpu3
      tracker exclude --undo gpu3
    """
    from tracker.cli import remote

    wish = pb.Intervention(readmit=host) if undo else pb.Intervention(exclude=host)
    with remote.connect(job, address, address_file) as connection:
        name = inert(remote.intervene(connection, wish, f"Cannot {'readmit' if undo else 'exclude'} {host}"))
        click.echo(f"{name} may join again; start its launcher." if undo else f"{name} is left out of the job.")
