"""A job's status for people: plain lines, or a live view on a terminal."""

import os
import shutil
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Sequence

import click

from tracker.cli.columns import aligned
from tracker.records.headline import NO_PACE, headline_of, hosts_left_out, is_advancing
from tracker.records.words import NO_STEP, progress_text
from tracker.status_json import progress_as_json
from tracker.vitals import describe_vitals, trouble
from tracker_proto.v1 import tracker_pb2 as pb
from tracker_proto.v1.vitals_pb2 import Vitals
from worker._common.ranks import name_ranks
from worker._common.reports import describe_failure, describe_stall
from worker._common.text import count, inert, some

_LISTED_SINGLY = 32
_SHOWN_HOSTS = 4
_COLOURS = {"failed": "red", "alarm": "red", "reconnecting": "yellow", "watch": "yellow", "waiting": "cyan"}
_UP, _ERASE_BELOW, _NO_WRAP, _WRAP = "\x1b[A", "\r\x1b[J", "\x1b[?7l", "\x1b[?7h"


def as_text(status: pb.JobStatus) -> str:
    return "\n".join(text for text, _ in _lines(status))


def show_live(statuses: Iterable[pb.JobStatus]) -> None:
    """Each is drawn over the one before, as far as it fits the screen. The last is left there whole."""
    lines: list[tuple[str, str]] = []
    erase = ""
    try:
        for lines in map(_lines, statuses):
            size = shutil.get_terminal_size()
            width, height = size.columns or 80, size.lines or 24  # Python 3.10 passes on a size of 0.
            rows = [(row, state) for text, state in lines for row in _wrapped(text, width)][: height - 1]
            # The terminal must wrap no row of wide characters, since we would lose count of the rows.
            click.echo(f"{erase}{_NO_WRAP}{_coloured(rows)}{_WRAP}", nl=False)
            erase = _UP * len(rows) + _ERASE_BELOW
    finally:
        click.echo(erase + _coloured(lines), nl=False)


def _wrapped(text: str, width: int) -> list[str]:
    return [row for line in text.split("\n") for row in textwrap.wrap(line, width) or [""]]


def _coloured(lines: Iterable[tuple[str, str]]) -> str:
    colours = {} if os.environ.get("NO_COLOR") else _COLOURS
    return "".join(f"{click.style(text, colours[state]) if state in colours else text}\n" for text, state in lines)


def _lines(status: pb.JobStatus) -> list[tuple[str, str]]:
    """Each with the state that colours it."""
    headline = headline_of(status)
    job = f"Job {inert(status.job)}" if status.job else "The job"
    job += f", in generation {status.generation}," if status.generation else ""
    lines = [(f"{job} {headline.text}", headline.tone)]
    if status.HasField("stall"):
        lines.append((describe_stall(status.stall), "failed"))
    lines += [(line, "") for line in headline.lines]
    if status.phase == "running" or status.steps.source:
        progress = progress_as_json(status.steps)
        if progress and not is_advancing(status):
            progress |= NO_PACE
        lines.append((f"Progress: {progress_text(progress) if progress else NO_STEP}", ""))
    lines += [(text, "watch") for text in hosts_left_out(status)]
    lines += _table(status.workers) if len(status.workers) <= _LISTED_SINGLY else _by_state(status.workers)
    lines += _hosts(status.hosts)
    if status.HasField("failure"):
        lines.append((describe_failure(status.failure), "failed"))
    return lines


def _hosts(hosts: Sequence[Vitals]) -> list[tuple[str, str]]:
    shown = sorted(hosts, key=trouble, reverse=True)[:_SHOWN_HOSTS] if len(hosts) > _SHOWN_HOSTS else hosts
    lines = []
    for vitals in shown:
        machine, *gpus = describe_vitals(vitals)
        lines.append((f"On {inert(vitals.host)}: {machine}", ""))
        for gpu, text in zip(vitals.gpus, gpus, strict=True):
            lines.append((f"  {text}", "failed" if gpu.fault else "reconnecting" if gpu.throttled else ""))
    if len(shown) < len(hosts):
        lines.append((f"The other hosts fare no worse; --json lists {len(hosts):,}", ""))
    return lines


def _table(workers: Iterable[pb.JobStatus.Worker]) -> list[tuple[str, str]]:
    rows: list[tuple[str, ...]] = [("RANK", "ROLE", "TASK", "HOST", "PID", "STATE")]
    for one in workers:
        rank = str(one.rank) if one.HasField("rank") else "-"
        names = (inert(name) or "-" for name in (one.role, one.task_id, one.host))
        rows.append((rank, *names, str(one.pid or "-"), inert(one.state)))
    if all(row[1] == "-" for row in rows[1:]):
        rows = [(row[0], *row[2:]) for row in rows]
    return [(f"  {line}", row[-1]) for line, row in zip(aligned(rows), rows, strict=True)] if rows[1:] else []


def _by_state(workers: Iterable[pb.JobStatus.Worker]) -> list[tuple[str, str]]:
    groups: defaultdict[tuple[str, str], list[pb.JobStatus.Worker]] = defaultdict(list)
    for worker in workers:
        groups[worker.state, worker.role].append(worker)
    lines = []
    for (state, role), alike in sorted(groups.items(), key=lambda group: len(group[1])):
        ranks = [one.rank for one in alike if one.HasField("rank")]
        hosts = some([inert(host) for host in dict.fromkeys(one.host for one in alike)], shown=4)
        who = name_ranks(ranks) if ranks else count(len(alike), "worker")
        if role:
            who += f" ({inert(role)})"
        lines.append((f"  {inert(state)}: {who} on {hosts}", state))
    return lines
