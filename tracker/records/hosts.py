"""What the records of many jobs say of each host. This is `tracker hosts --json`."""

import collections
import contextlib
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tracker.records import events, story
from tracker.records.events import Event
from tracker.records.story import Story

_RECENT_SECONDS, _RECENT_RECORDS, _RECENT_BYTES = 7 * 86400, 50, 8 * 1024 * 1024
_LATEST_JOBS, _SEVERAL = 5, 3
_BUGS = ("exception", "exit", None)


@dataclass
class Totals:
    host: str
    jobs: int = 0
    failures: int = 0
    stalls: int = 0
    lost_seconds: float = 0
    kinds: collections.Counter[str] = field(default_factory=collections.Counter)
    last_failure: float | None = None

    def as_json(self) -> dict[str, Any]:
        return {**vars(self), "lost_seconds": round(self.lost_seconds, 1), "kinds": dict(self.kinds.most_common())}


def totals(stories: Iterable[Story]) -> list[Totals]:
    """The worst first."""
    by_host: dict[str, Totals] = {}
    for told in stories:
        failures = against_hosts(told)
        # A stall that has ended by itself may have been a checkpoint.
        blamed = {(failure["generation"], failure["host"]) for failure in failures}
        stalls = [
            one for one in told["stalls"] if one["outcome"] == "failure" and (one["generation"], one["host"]) in blamed
        ]
        cut_short = ("restart",) if told["phase"] == "finished" else ("restart", "ended")
        stalls += [one for one in told["stalls"] if one["host"] and one["outcome"] in cut_short]
        for host in _hosts_of(told) | {one["host"] for one in (*failures, *stalls)}:
            by_host.setdefault(host, Totals(host)).jobs += 1
        for failure in failures:
            own = by_host[failure["host"]]
            own.failures += 1
            own.kinds[failure["kind"] or "unknown"] += 1
            own.lost_seconds += failure["lost_seconds"] or 0
            own.last_failure = max(own.last_failure or 0, failure["time"])
        for stall in stalls:
            by_host[stall["host"]].stalls += 1
            by_host[stall["host"]].lost_seconds += stall["seconds"]
    return sorted(by_host.values(), key=lambda one: (-one.failures, -one.lost_seconds, one.host))


def against_hosts(told: Story) -> list[dict[str, Any]]:
    """The job's failures, without those that are the program's, or that say nothing of their host."""
    counted: list[dict[str, Any]] = []
    for failure in told["failures"]:
        while counted and counted[-1]["host"] == failure["cleared_host"]:
            counted.pop()
        if failure["counts_against_host"] and failure["host"] and not failure["is_programs"]:
            counted.append(failure)
    return counted


def repeat_offenders(recent: Sequence[Story], hosts: Collection[str]) -> Iterator[tuple[str, str]]:
    """Those of a group's `hosts` that were blamed in several of their latest jobs, with the words to say so."""
    jobs: collections.defaultdict[str, list[dict[str, Any] | None]] = collections.defaultdict(list)
    for told in recent:
        used = _hosts_of(told)
        # With one host and no other to compare, an exception is far likelier to be a bug that is being worked on.
        is_alone = len(used) == 1 and len(hosts) == 1
        failures = {one["host"]: one for one in against_hosts(told) if not (is_alone and one["kind"] in _BUGS)}
        for host in used.intersection(hosts):
            jobs[host].append(failures.get(host))
    for host, outcomes in sorted(jobs.items()):
        latest = outcomes[:_LATEST_JOBS]
        if len(blamed := [failure for failure in latest if failure]) >= _SEVERAL:
            kinds = ", ".join(dict.fromkeys(failure["kind"] or "unknown" for failure in blamed))
            yield (
                host,
                f"{host} was blamed in {len(blamed)} of its last {len(latest)} jobs ({kinds}); see `tracker hosts`",
            )


def recent_stories(folder: Path, apart_from: str) -> list[Story]:
    """The latest first. It is read as a job starts, so little is read, and nothing is worked out without need."""
    paths: list[tuple[float, int, Path]] = []
    for path in folder.glob("*.jsonl"):
        with contextlib.suppress(OSError):
            if path.stem != apart_from and time.time() - (facts := path.stat()).st_mtime < _RECENT_SECONDS:
                paths.append((facts.st_mtime, facts.st_size, path))
    if len(paths) < _SEVERAL:
        return []
    records: list[list[Event]] = []
    room = _RECENT_BYTES
    for _, size, path in sorted(paths, reverse=True)[:_RECENT_RECORDS]:
        if size <= room:
            room -= size
            with contextlib.suppress(OSError, ValueError):
                records.append(events.read(path)[0])
    if sum(any(event["event"] == "failure" for event in record) for record in records) < _SEVERAL:
        return []
    return [story.tell(record, record[-1]["phase"], 0) for record in records]


def _hosts_of(told: Story) -> set[str]:
    return {row["host"] for generation in told["generations"] for row in generation["hosts"]}
