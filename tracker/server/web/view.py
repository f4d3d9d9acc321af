"""What the page shows, worked out here so that its script only has to draw."""

from collections import Counter, defaultdict
from collections.abc import Collection
from typing import Any

from tracker.logs import render
from tracker.logs.history import History
from tracker_proto.v1 import tracker_pb2 as pb
from worker._common.ranks import name_ranks
from worker._common.reports import describe_failure, describe_progress, describe_stall
from worker._common.text import count, cut, inert, some

LATE = "late"  # Others wait for it.
_TROUBLE = ("failed", "reconnecting", LATE)
_MOST_RANKS = 16_384
_FEW_HOSTS = 48
_TAIL_RECORDS = 200
_TAIL_CHARS = 2000

_Seats = list[tuple[int | None, str]]


def job_view(status: pb.JobStatus) -> dict[str, Any]:
    by_host: defaultdict[str, _Seats] = defaultdict(list)
    absent = set(status.waiting.missing)  # Only the first thousand.
    stalled = set(status.stall.ranks)
    for worker in status.workers:
        is_late = (absent and worker.state == "running") or (worker.state == "waiting" and worker.rank in absent)
        state = LATE if is_late or worker.rank in stalled else worker.state
        by_host[inert(worker.host)].append((worker.rank if worker.HasField("rank") else None, state))
    hosts = _shown(by_host)
    return {
        "job": status.job,
        "phase": status.phase,
        "generation": status.generation,
        "headline": _headline(status, by_host),
        "joined": status.progress.joined,
        "world_size": status.progress.world_size,
        "missing": [f"{status.progress.missing_kind} {inert(name)}" for name in status.progress.missing[:100]],
        "missing_count": status.progress.missing_count,
        "failure": describe_failure(status.failure) if status.HasField("failure") else None,
        "stall": describe_stall(status.stall) if status.HasField("stall") else None,
        "states": Counter(state for seats in by_host.values() for _, state in seats),
        "hosts": hosts,
        "hidden": len(status.workers) - sum(len(seats) for _, seats in hosts),
    }


def log_view(history: History, after: int, ranks: Collection[int]) -> dict[str, Any]:
    records, end = history.since(after)
    tail = [record for record in records if not ranks or record.rank in ranks][-_TAIL_RECORDS:]
    lines = [
        [record.time, record.rank, inert(record.host), record.level, cut("\n".join(render.body(record)), _TAIL_CHARS)]
        for record in tail
    ]
    return {"lines": lines, "end": end}


def _shown(by_host: dict[str, _Seats]) -> list[tuple[str, _Seats]]:
    hosts = list(by_host.items())
    if len(hosts) > _FEW_HOSTS:
        hosts.sort(key=lambda host: not any(state in _TROUBLE for _, state in host[1]))
    shown, room = [], _MOST_RANKS
    for host, seats in hosts:
        if room > 0:
            shown.append((host, seats[:room]))
            room -= len(seats)
    return shown


def _headline(status: pb.JobStatus, by_host: dict[str, _Seats]) -> str:
    def those(wanted: str) -> str:
        found = [(rank or 0, host) for host, seats in by_host.items() for rank, state in seats if state == wanted]
        hosts = list(dict.fromkeys(host for _, host in found))
        return f"{name_ranks(rank for rank, _ in found)} on {some(hosts, shown=3)}" if found else ""

    progress, failure = status.progress, status.failure
    if status.phase == "forming":
        return (
            f"Waiting for {count(progress.world_size - progress.joined, 'more worker')}: {describe_progress(progress)}"
        )
    if status.phase == "finished":
        return "Every rank has finished"
    if status.stopped:
        return f"The job was stopped {inert(status.stopped)}"
    if status.phase == "failed" and status.HasField("failure") and not failure.restarting:
        if failure.no_culprit:
            return "The job has failed, with no rank known to be the cause"
        return f"Rank {failure.rank} on {inert(failure.host)} failed first"
    if status.phase == "failed":
        return f"The group never formed: {describe_progress(progress)}"
    if who := those("reconnecting"):
        return f"Waiting for {who} to reconnect"
    if status.HasField("stall"):
        return f"Stalled by {who}" if (who := those(LATE)) else "Stalled, with no rank known to be at fault"
    if who := those(LATE):
        return f"Waiting for {who}: {inert(status.waiting.what)}, {status.waiting.waited:.0f} s so far"
    if who := those("waiting"):
        return f"Waiting in a collective, or for a key of the store: {who}"
    if status.stragglers:
        return f"Running, but held back by {name_ranks(status.stragglers)}"
    return "Running, and waiting for nobody"
