"""A trace on disk: lines of JSON, compressed. The first is the header, and each of the rest an event of tracer.py's.

It is for our tests, and is no public format.
"""

import json
import lzma
import re
import socket
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.hang_model import ROOT, marks_of

FOLDER = ROOT / "tests/fixtures/traces"
SUFFIX = ".jsonl.xz"
_UNREAD = ("glances", "imports", "arguments", "loaded", "takes_signal")
_PRIVATE = (
    (r"/[^\s\"'(]*/(?:site|dist)-packages/", "/env/site-packages/"),
    (r"/[^\s\"'(]*/lib/python3\.(\d+)/", r"/usr/lib/python3.\1/"),
    (re.escape(str(ROOT)), "/project"),
    (r"/tmp/[\w.-]+", "/run"),
    (rf"\b{re.escape(socket.gethostname())}\b", "node"),
)


class Span(NamedTuple):
    """When a case was played."""

    case: str
    culprit: int
    began: float
    until: float


class Trace(NamedTuple):
    spans: list[Span]
    marks: dict[str, int]
    """The script's marked lines, as they were numbered then."""
    events: list[list[Any]]


def pack(raw: Path, path: Path, script: Path, spans: Sequence[Span]) -> None:
    """Merges the launchers' files, without this machine's paths or name."""
    events = sorted((json.loads(line) for file in raw.glob("*.jsonl") for line in file.open()), key=lambda one: one[0])
    start, end = events[0][0], spans[-1].until if spans else events[-1][0]
    for event in events:
        event[0] -= start
        if event[1] == "message":
            event[4] = {key: value for key, value in event[4].items() if key not in _UNREAD}
    header = {
        "spans": [span._replace(began=span.began - start, until=span.until - start) for span in spans],
        "marks": marks_of(script),
    }
    rows = [header, *(event for event in events if event[0] <= end - start)]
    text = "\n".join(json.dumps(json.loads(json.dumps(row), parse_float=_rounded), separators=",:") for row in rows)
    for pattern, public in (*_PRIVATE[:2], (re.escape(str(script.parent)), "/job"), *_PRIVATE[2:]):
        text = re.sub(pattern, public, text)
    path.parent.mkdir(parents=True, exist_ok=True)
    Path(f"{path}{SUFFIX}").write_bytes(lzma.compress(text.encode()))


def load(path: Path) -> Trace:
    header, *events = map(json.loads, lzma.decompress(path.read_bytes()).splitlines())
    return Trace([Span(*span) for span in header["spans"]], header["marks"], events)


def _rounded(text: str) -> float:
    return round(float(text), 2)
