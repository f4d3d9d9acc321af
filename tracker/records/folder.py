"""This user's records, and which of their trackers still live.

ID.jsonl    the record. While its tracker lives, it is touched every few seconds
ID.live     there for as long as the tracker is, and locked by it. It says how to reach that tracker
ID.now      the progress of a job that runs
ID.N.log    the parts of its kept log
"""

import contextlib
import fcntl
import json
import os
import re
import socket
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from tracker.records import events
from tracker.records.events import ENDED, Damaged, Event
from tracker_proto.addresses import is_loopback, parse_address
from worker._common import machine
from worker._common.threads import Background
from worker._common.variables import read

LOST, UNREACHABLE = "lost", "unreachable"
COPIES = ("record-*.jsonl", "job-*/record-*.jsonl")
TOUCH_SECONDS = 5.0
_SILENT_SECONDS = 90.0  # NFS shows a file's time up to a minute late.
_KNOCK_SECONDS = 0.3
_MOST_KNOCKS = 256


@dataclass
class RecordedJob:
    path: Path
    first: Event
    last: Event
    phase: str
    """The record's, or LOST if its tracker died before the end, or UNREACHABLE if that cannot be known."""
    live: dict[str, Any] = field(default_factory=dict, repr=False)
    """Empty unless its tracker may still answer."""

    @property
    def is_running(self) -> bool:
        return self.phase not in (*ENDED, LOST)

    @property
    def progress(self) -> dict[str, Any] | None:
        """As in `tracker status --json`, a few seconds ago or at the job's end."""
        with contextlib.suppress(OSError, ValueError):
            if self.last["phase"] not in ENDED:
                return events.as_progress(json.loads(self.path.with_suffix(".now").read_bytes()))
        return events.as_progress(self.last if self.last["event"] == "progress" else self.last.get("progress"))


def of_user() -> Path:
    state = read("XDG_STATE_HOME")
    return Path(state if os.path.isabs(state) else os.path.expanduser("~/.local/state"), "cluster-tracker")


def record_of(job_id: str) -> Path:
    """The id may come from anybody's file, so it cannot lead out of the folder."""
    return of_user() / f"{Path(job_id).name}.jsonl"


def entries(report: Callable[[str], None] = lambda damage: None, *, only_live: bool = False) -> list[RecordedJob]:
    """The latest first. Those that cannot be read are reported and skipped."""
    paths = of_user().glob("*.live" if only_live else "*.jsonl")
    return _read_all([path.with_suffix(".jsonl") for path in paths], report)


def copies_in(log_dir: Path, report: Callable[[str], None]) -> list[RecordedJob]:
    """Those of jobs that found the folder in use are one level down."""
    return _read_all([path for pattern in COPIES for path in log_dir.glob(pattern)], report)


def _read_all(paths: Iterable[Path], report: Callable[[str], None]) -> list[RecordedJob]:
    found = []
    for path in paths:
        try:
            found.append(entry(path))
        except Damaged as error:
            report(f"skipping a job: {error}")
        except FileNotFoundError:  # Another tracker has pruned it.
            pass
        except OSError as error:
            report(f"skipping a job: the record {path} cannot be read ({error.strerror})")
    _knock([one for one in found if one.phase == UNREACHABLE][:_MOST_KNOCKS])
    return sorted(found, key=lambda one: one.first["time"], reverse=True)


def entry(path: Path) -> RecordedJob:
    """Raises Damaged or OSError."""
    first, last = events.read_ends(path)
    own = path if path.parent == of_user() else record_of(first["id"])
    live, is_sure = _live(own)
    if not os.path.exists(own):  # Of another user's job, we see only that its tracker touches the copy.
        is_sure = time.time() - _touched_at(path) < _SILENT_SECONDS
    if not live and last["phase"] not in ENDED:  # It may have ended in this very moment.
        _, last = events.read_ends(path)
    if is_sure or last["phase"] in ENDED:
        return RecordedJob(path, first, last, last["phase"], live)
    return RecordedJob(path, first, last, UNREACHABLE if live else LOST, live)


def matching(name: str, some: Sequence[RecordedJob]) -> list[RecordedJob]:
    """By its id, Slurm's id for it or its name, or else by the start of its id."""
    name = name.strip()
    exact = [one for one in some if one.first["id"] == name.lower()]
    slurms = re.compile(rf"{re.escape(name)}(-r[0-9]+)?-step[0-9]+")
    exact = exact or [one for one in some if one.first.get("slurm_job") == name or slurms.fullmatch(one.first["job"])]
    exact = exact or [one for one in some if one.first["job"] == name]
    return exact or [one for one in some if name and one.first["id"].startswith(name.lower())]


def prune(folder: Path, kept: int) -> None:
    """Removes the oldest of those whose tracker has gone, and the way in to any such tracker."""
    for path in folder.glob("*.live"):
        _live(path.with_suffix(".jsonl"))
    paths = list(folder.glob("*.jsonl"))
    if len(paths) > kept:
        for path in sorted(paths, key=_touched_at)[:-kept]:
            if not path.with_suffix(".live").exists():
                path.unlink(missing_ok=True)
                for companion in folder.glob(f"{path.stem}.*"):
                    companion.unlink(missing_ok=True)


def _live(record: Path) -> tuple[dict[str, Any], bool]:
    """How to reach its tracker, unless that has gone; and whether it is sure to be there."""
    path = record.with_suffix(".live")
    try:
        with open(path, "rb") as file:
            live = json.load(file)
            addresses = [parse_address(text) for text in live["addresses"]]
            if live["boot"] == machine.boot_id() and live["is_locked"]:
                try:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:
                    return live, True
                if os.path.samestat(os.fstat(file.fileno()), path.stat()):  # Not that of a tracker that has resumed it.
                    path.unlink()
            elif (silence := time.time() - _touched_at(record)) < _SILENT_SECONDS:
                is_hidden = all(is_loopback(address.host) for address in addresses)
                return live, is_hidden and silence < 3 * TOUCH_SECONDS
            elif silence > 24 * 3600:  # Clocks may differ, and a tracker may only be paused.
                path.unlink()
    except (OSError, ValueError, TypeError, LookupError, AttributeError):
        pass
    return {}, False


def _knock(others: Sequence[RecordedJob]) -> None:
    """At the ports of other machines' trackers, all at once. One that does not answer soon stays in doubt."""
    answers: dict[int, bool] = {}

    def knock(index: int) -> None:
        if not is_loopback((address := parse_address(others[index].live["addresses"][0])).host):
            try:
                socket.create_connection(address, _KNOCK_SECONDS).close()
                answers[index] = True
            except ConnectionRefusedError:
                answers[index] = False

    threads = [Background("knock", partial(knock, index), lambda error: None) for index in range(len(others))]
    deadline = time.monotonic() + _KNOCK_SECONDS
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(deadline - time.monotonic(), 0))
    for index, is_open in answers.copy().items():
        others[index].phase = others[index].last["phase"] if is_open else LOST


def _touched_at(path: Path) -> float:
    with contextlib.suppress(OSError):
        return path.stat().st_mtime
    return 0
