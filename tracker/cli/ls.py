import json

import click

from tracker.cli import jobs
from tracker.records import folder
from worker._common.console import say


@click.command()
@click.option("-a", "--all", "with_ended", is_flag=True, help="Also list the jobs that have ended, and why.")
@click.option("--job", "patterns", metavar="PATTERN", multiple=True, help="Only jobs with such a name, as in 'lr-*'.")
@click.option("--json", "in_json", is_flag=True, help="Print JSON.")
def ls(with_ended: bool, patterns: tuple[str, ...], in_json: bool) -> None:
    """List your running jobs, the latest first.

    \b
    Examples:
      tracker ls --all
      tracker ls --all --job 'sweep-*'
    """
    found = [one for one in folder.entries(say, only_live=not with_ended) if with_ended or one.is_running]
    found = jobs.named_like(patterns, found) if patterns else found
    if in_json:
        click.echo(json.dumps([jobs.as_json(one) for one in found]))
    elif found:
        click.echo(jobs.table(found))
        if with_ended:
            say("`tracker report ID` tells what happened and what it cost, and `tracker logs ID` prints the lines")
    else:
        none = f"no job like {' or '.join(map(repr, patterns))}" if patterns else "no job"
        say(f"{none} is recorded" if with_ended else f"{none} is running; --all lists those that have ended")
