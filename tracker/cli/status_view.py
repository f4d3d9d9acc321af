"""A job's status for people: plain lines, or a live view on a terminal."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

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
_STYLES = {"failed": "bold red", "alarm": "bold red", "reconnecting": "yellow", "watch": "yellow", "waiting": "cyan"}


def as_text(status: pb.JobStatus) -> str:
    return "\n".join(text for text, _ in _lines(status))


def show_live(statuses: Iterable[pb.JobStatus]) -> None:
    from rich.live import Live
    from rich.text import Text

    with Live(auto_refresh=False) as live:
        for status in statuses:
            lines = (Text(text, _STYLES.get(state, "")) for text, state in _lines(status))
            live.update(Text("\n").join(lines), refresh=True)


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
