"""Where --log-file and --log-dir have put a job's lines.

Jobs may share a file, so a record also says how long each file was at the start.
"""

import contextlib
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tracker.records.events import Event
from tracker_proto import limits

KEYS = ("log_file", "log_dir", "log_starts")
Sizes = Mapping[str, int]
"""In bytes, by a rank file's path within the folder. The log file has the empty name."""


@dataclass(frozen=True)
class Share:
    """One job's part of a log file, or of the files in a folder."""

    path: Path
    starts: Sizes
    ends: Sizes | None = None
    """None if no later job has written there."""
    is_mixed: bool = False
    """Another job has written there at the same time."""


def note(log_file: str | os.PathLike[str] | None, log_dir: str | os.PathLike[str] | None) -> dict[str, Any]:
    """The keys of a `started` event. It may block."""
    file, folder = (Path(path).expanduser().absolute() if path else None for path in (log_file, log_dir))
    file = file if file and file.is_file() and not file.is_relative_to("/dev") else None  # A pipe keeps nothing.
    rank_files = list(folder.glob("generation-*/rank-*.log")) if folder else []
    named = {str(path.relative_to(path.parents[1])): path for path in rank_files[: limits.RECORDED_RANK_FILES]}
    starts = {}
    for name, path in (named | ({"": file} if file else {})).items():
        with contextlib.suppress(OSError):
            starts[name] = path.stat().st_size
    return {"log_file": file and str(file), "log_dir": folder and str(folder), "log_starts": starts}


def places(events: Iterable[Event], key: str) -> list[str]:
    """The paths of `log_file` or `log_dir`. Each run of a requeued job may have its own."""
    return list(dict.fromkeys(path for event in events if isinstance(path := event.get(key), str)))


def shares(events: Sequence[Event], key: str, others: Iterable[tuple[Event, Event]]) -> list[Share]:
    """`others` holds the first and the last event of other jobs."""
    others, found = list(others), []
    for path in places(events, key):
        began, ended = next(event for event in events if event.get(key) == path), events[-1]["time"]
        beside = [(first, last) for first, last in others if first.get(key) == path and last["time"] > began["time"]]
        later = [first for first, _ in beside if first["time"] >= ended]
        following = min(later, key=lambda first: first["time"], default=None)
        is_mixed = any(first["time"] < ended for first, _ in beside)
        found.append(Share(Path(path), _sizes(began), following and _sizes(following), is_mixed))
    return found


def _sizes(started: Event) -> Sizes:
    sizes = started.get("log_starts")
    return {name: size for name, size in sizes.items() if type(size) is int} if isinstance(sizes, dict) else {}
