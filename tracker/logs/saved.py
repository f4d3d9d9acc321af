"""Reads what --log-file and --log-dir saved."""

import io
import math
import os
import re
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, NamedTuple

from tracker.logs.record import Record, from_json
from tracker_proto import limits
from worker._common.text import inert

_PAGE_CHARS = 256 * limits.KIB
_POLL_SECONDS = 0.1
_RANK_FILE = re.compile(r"generation-([0-9]{1,10})/rank-([0-9]{1,10})\.log")
_LEVEL = re.compile(r" level=(debug|warning|error|critical)(?= |$)")


class Log(NamedTuple):
    """A job's lines, from wherever they were kept."""

    pages: Iterable[list[Record]]
    """An empty page only says that time has passed."""
    has_times: bool = True
    gaps: Sequence[int] = ()
    """The numbers of lines that the job did not keep. They are known once the pages have been read."""


def read(
    path: str, follow: bool, report: Callable[[str], None], start: int = 0, end: float = math.inf
) -> Iterator[list[Record]]:
    """Pages of records, and empty pages while it waits for more. A damaged line is reported and skipped.

    `start` and `end` are in bytes.
    """
    try:
        with open(os.path.expanduser(path), "rb") as file:
            if start:
                file.seek(start)
            yield from _pages(_lines(file, follow, end - start), path, report)
    except OSError as error:
        raise ValueError(f"Cannot read --file {path}: {error.strerror}") from None


def read_from(file: IO[bytes], name: str, report: Callable[[str], None]) -> Iterator[list[Record]]:
    """The same, of all that an open file holds."""
    return _pages(_lines(file, False, math.inf), name, report)


def _pages(lines: Iterator[str], path: str, report: Callable[[str], None]) -> Iterator[list[Record]]:
    page: list[Record] = []
    number = chars = sound = damaged = 0
    for line in lines:
        if line:
            number, chars = number + 1, chars + len(line)
        try:
            if line.strip():
                page.append(from_json(line))
                sound += 1
        except ValueError:
            if (damaged := damaged + 1) > 10 and not sound:
                break
            report(f"skipped line {number} of {path}, which is not a log record")
        if chars >= _PAGE_CHARS or not line:
            yield page
            page, chars = [], 0
    if damaged and not sound:
        raise ValueError(f"{path} is not a saved log: expected JSON lines in UTF-8, as --log-file writes them")
    if page:
        yield page


def _lines(file: IO[bytes], follow: bool, length: float) -> Iterator[str]:
    """Whole lines. When following, an empty string says that there is nothing new."""
    line = b""
    while length > 0 and ((more := file.readline(limits.SAVED_LINE_BYTES)) or follow):
        line, length = line + more, length - len(more)
        if line.endswith(b"\n") or len(line) >= limits.SAVED_LINE_BYTES or not follow:
            yield from io.StringIO(line.decode("utf-8-sig", "replace"), newline=None)  # Any line end will do.
            line = b""
        elif not more:
            yield ""
            time.sleep(_POLL_SECONDS)


class SavedRanks:
    """The files of --log-dir are plain text, so a line has its rank and generation, but no time."""

    def __init__(self, folder: Path, ranks: Collection[int], host_of: Callable[[int, int], str]) -> None:
        """No `ranks` means all. `host_of` takes a generation and a rank."""
        self._folder = folder
        self._ranks = ranks
        self._host_of = host_of
        self._positions: dict[str, int] = {}
        self._numbers: dict[str, int] = {}

    def files(self) -> list[tuple[int, int, str]]:
        """Each one's generation, rank and name, in that order."""
        names = (str(path.relative_to(self._folder)) for path in self._folder.glob("generation-*/rank-*.log"))
        return sorted((int(match[1]), int(match[2]), match[0]) for match in map(_RANK_FILE.fullmatch, names) if match)

    def read(
        self, follow: bool, starts: Mapping[str, int] | None = None, ends: Mapping[str, int] | None = None
    ) -> Iterator[list[Record]]:
        """Pages, as `read` gives them. `starts` and `ends` are in bytes, by a file's name."""
        self._positions = dict(starts or {})
        while True:
            for generation, rank, name in self.files():
                if not self._ranks or rank in self._ranks:
                    end = math.inf if ends is None else ends.get(name, 0)
                    for lines in self._new_lines(name, end, follow):
                        yield self._records(generation, rank, name, lines)
            if not follow:
                return
            yield []
            time.sleep(5 * _POLL_SECONDS)

    def _new_lines(self, name: str, end: float, follow: bool) -> Iterator[list[str]]:
        try:
            with open(self._folder / name, "rb") as file:
                position = file.seek(self._positions.get(name, 0))
                while data := file.read(int(max(min(_PAGE_CHARS, end - position), 0))):
                    data += b"" if data.endswith(b"\n") else file.readline(limits.SAVED_LINE_BYTES)
                    if follow and len(data) < limits.SAVED_LINE_BYTES:  # The last line may still be on its way.
                        data = data[: data.rfind(b"\n") + 1]
                    if not data:
                        return
                    position = self._positions[name] = file.seek(position + len(data))
                    yield re.split(r"\r?\n", data.decode("utf-8-sig", "replace").removesuffix("\n").removesuffix("\r"))
        except OSError as error:
            raise ValueError(f"Cannot read {self._folder / name}: {error.strerror}") from None

    def _records(self, generation: int, rank: int, name: str, lines: list[str]) -> list[Record]:
        host, first = self._host_of(generation, rank), self._numbers.get(name, 1)
        self._numbers[name] = first + len(lines)
        return [timeless(generation, rank, host, seq, line) for seq, line in enumerate(lines, first)]


def timeless(generation: int, rank: int, host: str, seq: int, line: str) -> Record:
    level = _LEVEL.search(line)
    return Record(0, rank, host, level[1] if level else "info", seq, line, {"generation": generation})


def timeless_text(records: Iterable[Record]) -> str:
    """The generation stands where the time would."""
    lines = []
    for record in records:
        fields = dict(record.fields)
        tag = f"generation-{fields.pop('generation', '?')} [{f'rank {record.rank} {record.host}'.rstrip()}]"
        lines.append(inert(" ".join([tag, record.message, *(f"{key}={value}" for key, value in fields.items())])))
    return "".join(f"{line}\n" for line in lines)
