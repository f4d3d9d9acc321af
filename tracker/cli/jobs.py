"""Naming and listing recorded jobs."""

from collections.abc import Sequence
from typing import Any

from tracker.records.folder import Entry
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
    }


def table(entries: Sequence[Entry]) -> str:
    rows = [["ID", "JOB", "PHASE", "RANKS", "STARTED", "HOST", "COMMAND"]]
    for job in map(as_json, entries):
        command = (
            job["command"] if len(job["command"]) <= _COMMAND_CHARS else f"{job['command'][: _COMMAND_CHARS - 1]}…"
        )
        cells = (
            job["id"],
            job["job"] or "-",
            job["phase"],
            f"{job['world_size']:,}",
            date(job["started"]),
            job["host"],
            command,
        )
        rows.append([inert(cell) for cell in cells])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def several(what: str, entries: Sequence[Entry]) -> ValueError:
    """Lists them, and gives the error to raise."""
    console.quote(table(entries))
    return ValueError(f"These {len(entries)} jobs {what}; name one by its id")
