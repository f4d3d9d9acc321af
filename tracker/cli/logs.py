import math
import sys
import time

import click

from tracker.cli import flags, log_sources
from tracker.logs import render, saved, spec
from tracker.logs.pipeline import Flow
from tracker.logs.record import Record
from worker._common.console import say


@click.command()
@flags.naming
@click.option("--file", metavar="FILE|DIR", help="Read what --log-file or --log-dir saved.")
@click.option("-f", "--follow", is_flag=True, help="Keep printing new lines.")
@flags.ranks
@click.option("--pipeline", metavar="SPEC", default="", help="Filter, as in \"grep('loss') | sample(0.1)\".")
@flags.declared("log_ops")
@flags.declared("log_format")
def logs(
    job: str | None,
    address: str | None,
    address_file: str | None,
    file: str | None,
    follow: bool,
    rank: tuple[int, ...],
    pipeline: str,
    log_ops: tuple[str, ...],
    log_format: str | None,
) -> None:
    """Print a job's log lines, also after its end.

    By default it is the job that runs, or else your latest.

    \b
    Examples:
      tracker logs --follow --rank 0
      tracker logs 6f1c --rank 3
      tracker logs --file job.jsonl --pipeline "level('warning') | dedupe(5)"
    """
    if file and (job or address or address_file):
        raise ValueError("--file reads a saved log, so it takes no address; give one or the other")
    flow = Flow(spec.load(pipeline, log_ops), say)
    if job and not (address or address_file) and log_sources.is_path(job):
        file = job
    source = (
        log_sources.of_path(file, follow, rank)
        if file
        else log_sources.of_job(job, address, address_file, follow, rank)
    )
    is_usual = source.has_times or log_format == "json"
    as_lines = render.renderer(log_format or "text", sys.stdout) if is_usual else saved.timeless_text

    def show(records: list[Record]) -> None:
        if records:
            click.echo(as_lines(records), nl=False)

    for page in source.pages:
        wanted = [record for record in page if not rank or record.rank in rank]
        # Ops that go by time see the records' own. An empty page only says that time has passed.
        show([kept for record in wanted for kept in flow.push([record], record.time)])
        if not page:
            show(flow.push([], time.time()))
    show(flow.push([], math.inf))
