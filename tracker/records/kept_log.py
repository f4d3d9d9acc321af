"""The log that every job keeps beside its record: all of a short one, and the start and the end of a long one.

It is a series of parts, `ID.N.log`, where N counts the job's lines before the part's first. So whatever is missing,
because it was removed or never written, shows as a gap between two parts. Each line of a part is a record, as in
--log-file. One may also stand for the lines that follow it from the same rank: `more` has their messages, and `after`
their times in microseconds after its own, unless those are all 0.
"""

import collections
import contextlib
import json
import os
import re
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from tracker.logs.batch import Batch, Lines, RecentLines
from tracker.logs.record import Record, from_json
from tracker.logs.render import json_line
from tracker.logs.sinks import once
from tracker_proto import limits
from worker._common.output import write_bytes
from worker._common.text import cut
from worker._common.threads import Background, Latch

_NAME = re.compile(r"(\w+)\.([0-9]{1,18})\.log")
_OUTRANKS = ".files-failed"
_PARTS = 16
_START_SHARE = 4  # The start gets a quarter of the size, and so does the longest line.
_PAGE_LINES = 4096


@dataclass
class LogPart:
    path: Path
    first: int
    size: int = 0
    written_at: float = 0


class KeptLog:
    """It has a thread of its own. If the disk cannot keep up, lines are left out, and the job never waits."""

    def __init__(self, folder: Path, job_id: str, size: int, report: Callable[[str], None]) -> None:
        self.closed = Latch()
        self._folder = folder
        self._job_id = job_id
        self._size = size
        self._report = once(lambda why: report(f"cannot keep the job's log in {folder} ({why}); the job goes on"))
        self._waiting = RecentLines(limits.LOG_UNKEPT_CHARS)
        self._news = threading.Event()
        self._is_closing = False
        self._parts: list[LogPart] = []
        self._fd = -1
        self._next = -1  # The number of the line that may follow in the open part.
        Background("kept-log", self._run, self._crashed, carries_logs=True).start()

    def add(self, lines: Lines) -> None:
        self._waiting.add(lines)
        self._news.set()

    def outrank_files(self) -> None:
        """--log-file or --log-dir has lost lines, so this log may have more. It may block."""
        with contextlib.suppress(OSError):
            (self._folder / f"{self._job_id}{_OUTRANKS}").touch(0o600)

    def close(self) -> None:
        self._is_closing = True
        self._news.set()

    def wait(self, seconds: float) -> None:
        """Until it is closed, or has written nothing for this long."""
        position = None
        while position != self._next:
            position = self._next
            if self.closed.wait(seconds):
                return

    def _run(self) -> None:
        earlier = 0  # The lines of this job's earlier trackers.
        with self._trying():
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            self._parts = by_job(self._folder).get(self._job_id, [])
            earlier = self._parts[-1].first + sum(map(len, _pages(self._parts[-1]))) if self._parts else 0
            self._open_part(earlier)
        for number, lines in self._until_closed():
            with self._trying():
                self._write(earlier + number, lines)
        with self._trying():
            end = earlier + self._waiting.end
            if self._next != end:  # An empty part shows how many of the last lines are missing.
                self._open_part(end)
            self._make_room_in_all()
        self._close_part()
        self.closed.set()

    def _until_closed(self) -> Iterator[tuple[int, Lines]]:
        is_last = False
        while not is_last:
            self._news.wait()
            self._news.clear()
            is_last = self._is_closing
            yield from iter(self._waiting.take_oldest, None)

    def _write(self, number: int, lines: Lines) -> None:
        for data, count in _pieces(_entries(lines, self._size), self._size // _PARTS):
            if number != self._next or self._parts[-1].size >= self._size // _PARTS:
                self._open_part(number)
                self._make_room_in_all()
            self._make_room(len(data))
            self._parts[-1].size += len(data)
            write_bytes(self._fd, data)
            self._next = number = number + count

    def _open_part(self, first: int) -> None:
        self._close_part()
        if self._parts and not self._parts[-1].path.stat().st_size:  # A full disk must not fill with empty files.
            self._parts.pop().path.unlink()
        path = self._folder / f"{self._job_id}.{first}.log"
        self._fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        if size := os.fstat(self._fd).st_size:  # It holds a torn line.
            write_bytes(self._fd, b"\n")
        self._parts = [*(part for part in self._parts if part.path != path), LogPart(path, first, size)]
        self._next = first

    def _close_part(self) -> None:
        fd, self._fd, self._next = self._fd, -1, -1
        with contextlib.suppress(OSError):
            os.close(fd)

    def _make_room(self, needed: int) -> None:
        """Removes the oldest parts after the start."""
        excess, before = sum(part.size for part in self._parts) + needed - self._size, 0
        for part in self._parts[:-1]:
            if excess > 0 and before >= self._size // _START_SHARE:
                part.path.unlink(missing_ok=True)
                self._parts.remove(part)
                excess -= part.size
            before += part.size

    def _make_room_in_all(self) -> None:
        """Removes the logs of the jobs that ended longest ago."""
        logs = by_job(self._folder)
        excess = sum(part.size for parts in logs.values() for part in parts) - max(limits.KEPT_LOGS_BYTES, self._size)
        for job_id in sorted(logs, key=lambda job_id: logs[job_id][-1].written_at):
            if excess > 0 and job_id != self._job_id and not (self._folder / f"{job_id}.live").exists():
                for part in logs[job_id]:
                    part.path.unlink(missing_ok=True)
                    excess -= part.size

    @contextlib.contextmanager
    def _trying(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._close_part()
            self._parts = [part for part in self._parts if os.path.exists(part.path)]
            self._report(str(error.strerror))

    def _crashed(self, error: BaseException) -> None:
        self._report(repr(error))
        self.closed.set()


def by_job(folder: Path) -> dict[str, list[LogPart]]:
    """Each job's parts, in order."""
    logs = collections.defaultdict(list)
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            with contextlib.suppress(FileNotFoundError):
                if name := _NAME.fullmatch(entry.name):
                    stat = entry.stat()
                    logs[name[1]].append(LogPart(Path(entry.path), int(name[2]), stat.st_size, stat.st_mtime))
    return {job_id: sorted(parts, key=lambda part: part.first) for job_id, parts in logs.items()}


def outranks_files(folder: Path, job_id: str) -> bool:
    return os.path.exists(folder / f"{job_id}{_OUTRANKS}")


def read(parts: list[LogPart]) -> Iterator[list[Record] | int]:
    """Pages of records, and between them the number of lines that are missing there. Raises OSError."""
    position = 0
    for part in parts:
        with contextlib.suppress(FileNotFoundError):  # The job has removed it meanwhile.
            if part.first > position:
                yield part.first - position
            position = part.first
            for page in _pages(part):
                position += len(page)
                yield page


def _pages(part: LogPart) -> Iterator[list[Record]]:
    page: list[Record] = []
    with open(part.path, encoding="utf-8", errors="replace", newline="\n") as file:
        for line in file:
            with contextlib.suppress(ValueError, TypeError):  # A kill or a full disk has torn it.
                page += _records(line)
            if len(page) >= _PAGE_LINES:
                yield page
                page = []
    if page:
        yield page


def _records(line: str) -> list[Record]:
    first, entry = from_json(line), json.loads(line)
    more = entry.get("more", [])
    following = zip(more, entry.get("after") or [0] * len(more), strict=True)
    return [first] + [
        replace(first, message=str(message), time=first.time + after / 1e6, seq=first.seq + index)
        for index, (message, after) in enumerate(following, 1)
    ]


def _entries(lines: Lines, size: int) -> Iterator[tuple[bytes, int]]:
    """Each comes with the number of lines that it stands for."""
    if isinstance(lines, Batch) and lines.has_only_messages:
        for run in lines.runs:
            span = slice(run.indexes.start, run.indexes.stop)
            first = Record(0, run.rank, lines.host, "info", run.first_seq, "", {}, run.stream, role=lines.role)
            yield from _entries_of(first, lines.messages[span], lines.times[span], size, lines.needs_escapes)
    else:
        for record in lines:
            yield from _entries_of(record, [record.message], [record.time], size, needs_escapes=True)


def _entries_of(
    first: Record, messages: list[str], times: list[float], size: int, needs_escapes: bool
) -> Iterator[tuple[bytes, int]]:
    text = json_line(first := replace(first, message=messages[0], time=times[0]))
    if len(messages) > 1:
        after = [] if times.count(times[0]) == len(times) else [round((at - times[0]) * 1e6) for at in times[1:]]
        more = json.dumps(messages[1:]) if needs_escapes else _as_json_unescaped(messages[1:])
        text = f'{text[:-1]}, "more": {more}, "after": {after}}}'
    data, half = f"{text}\n".encode(), len(messages) // 2
    if half and len(data) > size // _PARTS:
        yield from _entries_of(first, messages[:half], times[:half], size, needs_escapes)
        yield from _entries_of(replace(first, seq=first.seq + half), messages[half:], times[half:], size, needs_escapes)
    elif len(data) > size // _START_SHARE:  # One character can take twelve bytes.
        yield f"{json_line(replace(first, message=cut(first.message, size // 64), fields={}))}\n".encode(), 1
    else:
        yield data, len(messages)


def _as_json_unescaped(messages: list[str]) -> str:
    """It is many times as fast as json.dumps, which would be the dearest step of a printed line."""
    inner = '", "'.join(messages)
    return f'["{inner}"]'


def _pieces(entries: Iterator[tuple[bytes, int]], most: int) -> Iterator[tuple[bytes, int]]:
    """Joins entries into writes of at most this many bytes, as far as they are smaller."""
    piece: list[bytes] = []
    size = lines = 0
    for data, count in entries:
        if piece and size + len(data) > most:
            yield b"".join(piece), lines
            piece, size, lines = [], 0, 0
        piece.append(data)
        size += len(data)
        lines += count
    if piece:
        yield b"".join(piece), lines
