import math
import sys
import time
from collections.abc import Iterator

import click

from tracker.cli import flags
from tracker.logs import render, saved, spec
from tracker.logs.pipeline import Flow
from tracker.logs.record import Record, from_json
from tracker_proto.v1 import tracker_pb2 as pb
from worker._common.console import say
from worker._common.text import count


@click.command()
@flags.naming
@click.option("--file", metavar="FILE", help="Read what --log-file saved, instead of asking a tracker.")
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
    """Print the job's recent log lines, or a saved log.

    \b
    Examples:
      tracker logs --follow --rank 0
      tracker logs --file job.jsonl --pipeline "level('warning') | dedupe(5)"
    """
    if file and (job or address or address_file):
        raise ValueError("--file reads a saved log, so it takes no address; give one or the other")
    flow = Flow(spec.load(pipeline, log_ops), say)
    as_lines = render.renderer(log_format or "text", sys.stdout)

    def show(records: list[Record]) -> None:
        if records:
            click.echo(as_lines(records), nl=False)

    for page in saved.read(file, follow, say) if file else _ask(job, address, address_file, follow, rank):
        wanted = [record for record in page if not rank or record.rank in rank]
        # Ops that go by time see the records' own. An empty page only says that time has passed.
        show([kept for record in wanted for kept in flow.push([record], record.time)])
        if not page:
            show(flow.push([], time.time()))
    show(flow.push([], math.inf))


def _ask(
    job: str | None, address: str | None, address_file: str | None, follow: bool, ranks: tuple[int, ...]
) -> Iterator[list[Record]]:
    from tracker.cli import remote

    with remote.connect(job, address, address_file) as connection:
        for page in connection.pages("Tail", pb.TailRequest(follow=follow, ranks=ranks), pb.TailPage):
            if page.skipped:
                say(f"skipped {count(page.skipped, 'line')} no longer in the tracker's history; --log-file keeps all")
            else:
                yield [from_json(line) for line in page.records]
