"""Naming and listing recorded jobs."""

from collections.abc import Sequence
from typing import Any

from tracker.records.folder import Entry
from tracker.records.words import duration
from worker._common import console
from worker._common.dates import date
from worker._common.text import inert

_COMMAND_CHARS = 80


def as_json(entry: Entry) -> dict[str, Any]:
    first = entry.first
    return {
        "id": first["id"],
        "job": first["job"] or None,
        "phase": entry.phase,
        "world_size": entry.last["world_size"],
        "started": first["time"],
        "command": first["command"],
        "host": first["host"],
        "progress": entry.progress,
    }


def table(entries: Sequence[Entry]) -> str:
    rows = [["ID", "JOB", "PHASE", "RANKS", "STEP", "LEFT", "STARTED", "HOST", "COMMAND"]]
    for job in map(as_json, entries):
        command = (
            job["command"] if len(job["command"]) <= _COMMAND_CHARS else f"{job['command'][: _COMMAND_CHARS - 1]}…"
        )
        cells = (
            job["id"],
            job["job"] or "-",
            job["phase"],
            f"{job['world_size']:,}",
            *_step_and_left(job),
            date(job["started"]),
            job["host"],
            command,
        )
        rows.append([inert(cell) for cell in cells])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _step_and_left(job: dict[str, Any]) -> tuple[str, str]:
    if not (progress := job["progress"]) or progress["step"] is None:
        return "-", "-"
    step = f"{progress['step']:,}" + (f"/{progress['total']:,}" if progress["total"] else "")
    epoch = "" if progress["epoch"] is None else f" in epoch {progress['epoch']:,}"
    left = progress["eta_seconds"] if job["phase"] == "running" else None
    return step + epoch, "-" if left is None else duration(left)


def several(what: str, entries: Sequence[Entry]) -> ValueError:
    """Lists them, and gives the error to raise."""
    console.quote(table(entries))
    return ValueError(f"These {len(entries)} jobs {what}; name one by its id")
