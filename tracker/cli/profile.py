import json
from pathlib import Path

import click

from tracker import profiles
from tracker.cli import flags
from tracker_proto import limits
from tracker_proto.errors import TrackerError
from tracker_proto.v1 import tracker_pb2 as pb
from worker._common.console import say
from worker._common.ranks import name_ranks
from worker._common.text import inert

_TRACKERS_SECONDS = 30.0


@click.command()
@flags.naming
@flags.ranks
@click.option(
    "--seconds",
    type=click.FloatRange(0, limits.PROFILE_SECONDS, min_open=True),
    default=5.0,
    metavar="S",
    help="How long to watch. [5]",
)
@click.option("--json", "in_json", is_flag=True, help="Print JSON.")
@click.option("--speedscope", metavar="FILE", help="Also write each rank's stacks, for the viewer speedscope.")
def profile(
    job: str | None,
    address: str | None,
    address_file: str | None,
    rank: tuple[int, ...],
    seconds: float,
    in_json: bool,
    speedscope: str | None,
) -> None:
    """Show where a running job's time goes, by your own lines.

    \b
    Examples:
      tracker profile
      tracker profile --seconds 30 --rank 3 --speedscope rank3.json
    """
    from tracker.cli import remote

    with remote.connect(job, address, address_file) as connection:
        request = pb.ProfileRequest(ranks=rank, seconds=seconds)
        groups = list(connection.pages("Profile", request, pb.StackGroup, seconds + _TRACKERS_SECONDS))
    for group in groups:
        if not group.answered:
            say(f"no profile of {name_ranks(group.ranks)}: {inert(group.text)}")
    if not (given := {group.ranks[0]: group.profile for group in groups if group.answered}):
        raise TrackerError("No rank has given a profile; `tracker stacks` may still show where they are")
    merged = profiles.merge(given, seconds)
    click.echo(json.dumps(merged) if in_json else profiles.as_text(merged))
    if speedscope:
        try:
            Path(speedscope).expanduser().write_text(json.dumps(profiles.as_speedscope(given, seconds)))
        except OSError as error:
            raise ValueError(f"Cannot write --speedscope {speedscope}: {error.strerror}; choose another path") from None
