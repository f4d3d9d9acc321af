"""Naming and listing recorded jobs."""

import contextlib
import time
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

from tracker.cli.columns import aligned
from tracker.dates import date, duration
from tracker.records import events
from tracker.records.events import ENDED, Event, Outcome, outcome_of
from tracker.records.folder import LOST, RecordedJob
from tracker.records.headline import recorded_headline
from worker._common import console
from worker._common.ranks import name_rank
from worker._common.text import count, inert, short

_TEXT_CHARS = 80
_TITLES = ("RANKS", "STEP", "LOSS", "LEFT", "STARTED", "LENGTH", "TRACKER ON", "WARNINGS", "CAUSE", "COMMAND")


def as_json(entry: RecordedJob) -> dict[str, Any]:
    first, outcome, progress = entry.first, outcome_of(entry.last), entry.progress
    return {
        "id": first["id"],
        "job": first["job"] or None,
        "phase": entry.phase,
        "state": outcome or _state(entry),
        "outcome": outcome,
        "cause": _cause(entry, outcome),
        "warnings": events.faults_of([entry.last]),
        "world_size": entry.last["world_size"],
        "started": first["time"],
        "seconds": max(last_seen(entry) - first["time"], 0),
        "command": first["command"],
        "host": first["host"],
        "progress": progress,
        "loss": progress and progress["loss"],
    }


def is_pattern(name: str) -> bool:
    return any(mark in name for mark in "*?[")


def named_like(patterns: Sequence[str], entries: Sequence[RecordedJob]) -> list[RecordedJob]:
    """With the wildcards of a shell, and in any letter case. A name such as `lr[0]` also matches itself."""
    wanted = [pattern.strip().lower() for pattern in patterns]
    names = ((entry, entry.first["job"].lower()) for entry in entries)
    return [entry for entry, name in names if any(name == one or fnmatchcase(name, one) for one in wanted)]


def last_seen(entry: RecordedJob) -> float:
    """A tracker touches its record for as long as it lives."""
    if entry.is_running:
        return time.time()
    with contextlib.suppress(OSError):
        if entry.last["phase"] not in ENDED:
            return entry.path.stat().st_mtime
    return float(entry.last["time"])


def events_of(entry: RecordedJob) -> list[Event]:
    """Raises ValueError."""
    try:
        recorded, damaged = events.read(entry.path)
    except OSError as error:
        raise ValueError(f"Cannot read {error.filename}: {error.strerror}") from None
    if damaged:
        console.say(f"warning: skipping {count(damaged, 'damaged line')} of {entry.path}")
    return recorded


def _state(entry: RecordedJob) -> str:
    """Of a job with no outcome. Its last event cannot tell of a stall, since others may follow that one."""
    with contextlib.suppress(OSError, ValueError):
        if entry.phase == "running":
            return recorded_headline(events.read(entry.path)[0], entry.phase).state
    return entry.phase


def _cause(entry: RecordedJob, outcome: str | None) -> str | None:
    """Why it has not finished, if it is over."""
    if entry.phase == LOST:
        return f"its tracker on {entry.first['host']} has died"
    if outcome in (None, Outcome.FINISHED):
        return None
    with contextlib.suppress(OSError, ValueError):
        recorded = events.read(entry.path)[0] if outcome in (Outcome.FAILED, Outcome.TIMED_OUT) else []
        latest = next((one for one in reversed(recorded) if one["event"] in ("failure", "formed")), None)
        if latest and latest["event"] == "failure":
            cause: str = latest["cause"]
            if latest["rank"] is not None:
                cause = f"{name_rank(latest['rank'], latest.get('role') or '', latest['host'])}: {cause}"
            return f"no restart formed after {cause}" if outcome == Outcome.TIMED_OUT else cause
    return str(entry.last.get("text", "")).removeprefix("The job was ") or None


def table(entries: Sequence[RecordedJob]) -> str:
    """A column that says nothing of any of these jobs is left out."""
    state = "STATE" if all(entry.is_running for entry in entries) else "OUTCOME"
    rows = [["ID", "JOB", state, *_TITLES]]
    for job in map(as_json, entries):
        step, left = _step_and_left(job)
        cells = (
            job["id"],
            job["job"] or "-",
            job["state"],
            f"{job['world_size']:,}",
            step,
            "-" if job["loss"] is None else f"{float(job['loss']):.5g}",
            left,
            date(job["started"]),
            duration(job["seconds"]),
            job["host"],
            ",".join(job["warnings"]) or "-",
            short(job["cause"] or "-", _TEXT_CHARS),
            short(job["command"], _TEXT_CHARS),
        )
        rows.append([inert(cell) for cell in cells])
    columns = [
        column
        for column in zip(*rows, strict=True)
        if column[0] not in ("LOSS", "LEFT", "WARNINGS", "CAUSE") or set(column[1:]) != {"-"}
    ]
    return "\n".join(aligned(list(zip(*columns, strict=True))))


def _step_and_left(job: dict[str, Any]) -> tuple[str, str]:
    if not (progress := job["progress"]) or progress["step"] is None:
        return "-", "-"
    step = f"{progress['step']:,}" + (f"/{progress['total']:,}" if progress["total"] else "")
    epoch = "" if progress["epoch"] is None else f" in epoch {progress['epoch']:,}"
    left = progress["eta_seconds"] if job["state"] == "running" else None
    return step + epoch, "-" if left is None else duration(left)


def several(what: str, entries: Sequence[RecordedJob]) -> ValueError:
    """Lists them, and gives the error to raise."""
    console.quote(table(entries))
    return ValueError(f"These {len(entries)} jobs {what}; name one by its id")


def latest_of(name: str, found: Sequence[RecordedJob]) -> RecordedJob:
    """Of the jobs that match. Those that share a name mean the latest, but the beginning of several ids means none."""
    if found[1:] and any(one.first["job"] != name.strip() for one in found):
        raise several(f"match {name!r}", found)
    return found[0]
