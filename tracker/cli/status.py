import json
import sys
from collections.abc import Callable, Iterable

import click

from tracker.cli import flags
from tracker_proto.v1 import tracker_pb2 as pb


@click.command()
@flags.naming
@click.option("--json", "in_json", is_flag=True, help="Print JSON, one line for each status.")
@click.option("--watch", is_flag=True, help="Keep it up to date until the job ends.")
def status(job: str | None, address: str | None, address_file: str | None, in_json: bool, watch: bool) -> None:
    """Show who has joined, who is missing, and what has failed.

    \b
    Examples:
      tracker status --watch
      tracker status --json | jq .failure
    """
    from tracker.cli import remote, status_view
    from tracker.status_json import as_json

    with remote.connect(job, address, address_file) as connection:
        statuses = remote.statuses(connection, follow=watch)
        if in_json:
            _print_changes(statuses, lambda one: json.dumps(as_json(one)))
        elif sys.stdout.isatty():
            status_view.show_live(statuses)
        else:
            _print_changes(statuses, status_view.as_text)


def _print_changes(statuses: Iterable[pb.JobStatus], render: Callable[[pb.JobStatus], str]) -> None:
    shown = None
    for one in statuses:
        text = render(one)
        one.progress.waited = one.waiting.waited = 0  # The passing of time alone is no news.
        one.stall.seconds = one.stall.killed_in = one.note.seconds = one.note.killed_in = 0
        one.steps.first.age = one.steps.latest.age = one.steps.per_second = 0
        one.steps.due_in = -1 if one.steps.due_in < 0 else 0
        if one != shown:
            click.echo(text)
            shown = one
