import click

from tracker.cli import flags, jobs
from tracker.records import folder
from tracker_proto.errors import TrackerError
from tracker_proto.v1 import tracker_pb2 as pb
from worker._common.console import say
from worker._common.text import inert


@click.command()
@click.argument("names", nargs=-1, metavar="[JOB]...")
@flags.finding
def stop(names: tuple[str, ...], address: str | None, address_file: str | None) -> int:
    """End jobs. Every worker is told, and launchers end their processes.

    JOB is an id, its beginning, a name, or a pattern for names.

    \b
    Examples:
      tracker stop 6f1c
      tracker stop 6f1c 0b44
      tracker stop 'sweep-*'
    """
    if address or address_file or not (names[1:] or any(map(jobs.is_pattern, names))):
        click.echo(f"The tracker at {_stop(' '.join(names) if names else None, address, address_file)} is stopping.")
        return 0
    status, (wanted, unmatched) = 0, _expand(names)
    for pattern in unmatched:
        say(f"No job like {pattern!r} is running; see `tracker ls`")
        status = 2
    for name, title in wanted.items():  # One that has just ended, or cannot be reached, must not spare the others.
        try:
            _stop(name, None, None)
            click.echo(inert(f"The job {title} is stopping."))
        except (ValueError, TrackerError) as error:
            say(f"{title}: {error}")
            status = max(status, 2 if isinstance(error, ValueError) else 1)
    return status


def _expand(names: tuple[str, ...]) -> tuple[dict[str, str], list[str]]:
    """Each job once, with its title; and the patterns that match none. A name that is unclear is left as it is."""
    running = [one for one in folder.entries(say, only_live=True) if one.is_running]
    wanted: dict[str, str] = {}
    unmatched: list[str] = []
    for name in names:
        found = jobs.named_like([name], running) if jobs.is_pattern(name) else folder.matching(name, running)
        if jobs.is_pattern(name) or len(found) == 1:
            wanted |= {one.first["id"]: f"{one.first['id']} ({one.first['job']})".removesuffix(" ()") for one in found}
            if not found:
                unmatched.append(name)
        else:
            wanted[name] = name
    return wanted, unmatched


def _stop(job: str | None, address: str | None, address_file: str | None) -> str:
    """Returns the tracker's address."""
    from tracker.cli import remote

    with remote.connect(job, address, address_file) as connection:
        connection.call("Stop", pb.Empty(), pb.Empty, timeout=30)
        return str(connection.address)
