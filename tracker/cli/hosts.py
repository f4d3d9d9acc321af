import json
from collections.abc import Iterator, Sequence

import click

from tracker.cli import jobs
from tracker.cli.columns import aligned
from tracker.dates import date, duration
from tracker.records import folder, story
from tracker.records.hosts import Totals, totals
from worker._common.console import say
from worker._common.text import inert


@click.command()
@click.option("--json", "in_json", is_flag=True, help="Print JSON.")
def hosts(in_json: bool) -> None:
    """Total your recorded jobs by host, the worst first.

    Failures that are the program's, or that say nothing of their host, are left out.

    \b
    Example:
      tracker hosts --json | jq -r '.[] | select(.failures > 2).host'
    """
    found = totals(_stories())
    if in_json:
        click.echo(json.dumps([one.as_json() for one in found]))
    elif found:
        click.echo(_table(found))
    else:
        say(f"no job that has formed a group is recorded in {folder.of_user()}")


def _stories() -> Iterator[story.Story]:
    for entry in folder.entries(say):
        try:
            recorded = jobs.events_of(entry)
        except ValueError as error:
            say(f"skipping a job: {error}")
        else:
            yield story.tell(recorded, entry.phase, jobs.last_seen(entry))


def _table(found: Sequence[Totals]) -> str:
    rows = [("HOST", "JOBS", "FAILURES", "STALLS", "LOST", "LAST FAILURE", "KINDS")]
    for one in found:
        kinds = ", ".join(f"{kind} ({times:,})" for kind, times in one.kinds.most_common())
        rows.append(
            (
                inert(one.host),
                *(f"{one.jobs:,}", f"{one.failures:,}", f"{one.stalls:,}"),
                duration(one.lost_seconds) if one.lost_seconds else "-",
                date(one.last_failure) if one.last_failure else "-",
                inert(kinds) or "-",
            )
        )
    return "\n".join(aligned(rows))
