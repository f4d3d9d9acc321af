"""One job in one zip archive, for a colleague.

bundle.json               the format, and what only the job's own machine knew: its phase, and when it was last seen
record.jsonl, log.jsonl   the record, and the lines as --log-file has them
report.txt, report.html   for a reader who has no tracker. They are never read back

A bundle is anybody's file. So nothing is unpacked, no path or id in it leads to a file of the reader's, every read has
a bound, and the story is told afresh from its events.
"""

import contextlib
import json
import os
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple

from tracker.logs import render, saved
from tracker.logs.record import LATEST_TIME, Record
from tracker.records import events, story, words
from tracker.records.events import Event
from tracker.records.html import as_html
from tracker_proto import limits
from worker._common.files import draft_of
from worker._common.text import count

FORMAT = 1
_MANIFEST, _RECORD, _LOG = "bundle.json", "record.jsonl", "log.jsonl"
_PHASES = ("forming", "running", "finished", "failed", "lost", "unreachable")
_BOUNDED_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)  # The others inflate a whole block, whatever its size.
_BAD_ARCHIVE = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, NotImplementedError, OSError)
_BAD_CONTENT = (TypeError, LookupError, AttributeError, ArithmeticError, ValueError, OSError, RecursionError)


class _Manifest(NamedTuple):
    phase: str
    until: float
    has_times: bool
    left_out: int


def is_one(path: Path) -> bool:
    """Also one that is cut short, so that the reader is told of that."""
    with contextlib.suppress(OSError):
        if path.is_file():  # A pipe would lose what we read.
            with open(path, "rb") as file:
                return file.read(4) == b"PK\x03\x04"
    return False


def write(path: Path, recorded: Sequence[Event], phase: str, until: float, log: saved.Log) -> int:
    """Whole or not at all. Returns the number of lines. Raises ValueError."""
    told, lines = story.tell(recorded, phase, until) | {"bundle": path.name}, 0
    try:
        if path.exists() and not path.is_file():
            raise ValueError(f"--bundle takes the name of a file, as in job.zip, and {path} is none")
        with draft_of(path) as draft:
            with zipfile.ZipFile(draft, "x", zipfile.ZIP_DEFLATED) as archive:
                archive.writestr("report.txt", f"{words.as_text(told)}\n")
                archive.writestr("report.html", as_html(told))
                archive.writestr(_RECORD, "".join(f"{json.dumps(event)}\n" for event in recorded))
                with archive.open(_LOG, "w", force_zip64=True) as file:
                    for page in log.pages:
                        file.write(render.as_json(page).encode(errors="backslashreplace"))
                        lines += len(page)
                manifest = _Manifest(phase, until, log.has_times, sum(log.gaps))
                archive.writestr(_MANIFEST, json.dumps({"format": FORMAT, **manifest._asdict()}))
            os.replace(draft, path)
    except OSError as error:
        raise ValueError(f"Cannot write --bundle {path}: {error.strerror}; choose another path") from None
    return lines


def read_story(path: Path, report: Callable[[str], None]) -> story.Story:
    """It can be put into words. Raises ValueError."""
    manifest = _read_manifest(path)
    with _member(path, _RECORD) as file:
        recorded, damaged = events.read_from(file, path)
    if damaged:
        report(f"warning: skipping {count(damaged, 'damaged line')} of {path}")
    try:
        if any(sum(abs(ranks) for _, _, ranks in one.get("hosts", ())) > limits.WORLD_SIZE for one in recorded):
            raise ValueError
        told = story.tell(recorded, manifest.phase, manifest.until) | {"bundle": str(path), "logs": []}
        words.as_text(told), as_html(told)  # Our own records need no check of every key, so here is the check.
    except _BAD_CONTENT:
        raise ValueError(f"The bundle {path} is damaged: its record holds values that no tracker writes") from None
    return told


def read_log(path: Path, report: Callable[[str], None]) -> saved.Log:
    """Raises ValueError, and so may its pages."""

    def pages() -> Iterator[list[Record]]:
        with _member(path, _LOG) as file:
            yield from saved.read_from(file, f"the log in {path}", report)

    manifest = _read_manifest(path)
    return saved.Log(pages(), manifest.has_times, [manifest.left_out])


def _read_manifest(path: Path) -> _Manifest:
    with _member(path, _MANIFEST) as file:
        data = file.read(limits.MIB)
    with contextlib.suppress(*_BAD_CONTENT):
        stored = json.loads(data)
        if stored["format"] == FORMAT:
            manifest = _Manifest(stored["phase"], stored["until"], bool(stored["has_times"]), int(stored["left_out"]))
            if manifest.phase in _PHASES and 0 <= manifest.until < LATEST_TIME:
                return manifest
    raise ValueError(f"The bundle {path} is damaged, or has a newer format than this tracker's {FORMAT}; upgrade it")


@contextlib.contextmanager
def _member(path: Path, name: str) -> Iterator[IO[bytes]]:
    try:
        with zipfile.ZipFile(path) as archive:
            if name not in archive.namelist() or archive.getinfo(name).compress_type not in _BOUNDED_METHODS:
                raise ValueError(f"{path} is no bundle: it has no {name} as `tracker report --bundle` writes it")
            with archive.open(name) as file:
                yield file
    except _BAD_ARCHIVE as error:
        raise ValueError(f"The bundle {path} is damaged or cut short ({error}); copy it again") from None
