import json

import click

from tracker.cli import jobs
from tracker.records import folder
from worker._common.console import say


@click.command()
@click.option("-a", "--all", "with_ended", is_flag=True, help="Also list the jobs that have ended, and why.")
@click.option("--json", "in_json", is_flag=True, help="Print JSON.")
def ls(with_ended: bool, in_json: bool) -> None:
    """List your running jobs, the latest first.

    \b
    Example:
      tracker ls --all
    """
    found = [one for one in folder.entries(say, only_live=not with_ended) if with_ended or one.is_running]
    if in_json:
        click.echo(json.dumps([jobs.as_json(one) for one in found]))
    elif found:
        click.echo(jobs.table(found))
        if with_ended:
            say("`tracker report ID` tells what happened and what it cost, and `tracker logs ID` prints the lines")
    else:
        say("no job is recorded" if with_ended else "no job is running; --all lists those that have ended")
