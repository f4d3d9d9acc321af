"""The files that records go to. One that fails says so once, and is tried again with the next records."""

import collections
import contextlib
import copy
import errno
import fcntl
import mmap
import os
import pathlib
import stat
from collections.abc import Callable, Iterable

from tracker.logs import render
from tracker.logs.record import Record
from tracker_proto.v1 import journal_pb2 as journal
from worker._common.output import write_bytes

Report = Callable[[str], None]


def once(report: Report) -> Report:
    said = False

    def report_first(text: str) -> None:
        nonlocal said
        if not said:
            said = True
            report(text)

    return report_first


class RankFiles:
    """A plain file for each rank of each generation. None is kept open, since there may be a million."""

    def __init__(self, folder: pathlib.Path, report: Report) -> None:
        self.has_failed = False
        self._folder = folder
        self._report = once(report)

    def write(self, generation: int, records: Iterable[Record]) -> None:
        by_rank: collections.defaultdict[int, list[str]] = collections.defaultdict(list)
        for record in records:
            by_rank[record.rank] += render.body(record)
        folder = self._folder / f"generation-{generation}"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            for rank, lines in by_rank.items():
                with open(folder / f"rank-{rank}.log", "a", encoding="utf-8") as file:
                    file.write("\n".join([*lines, ""]))
        except OSError as error:
            self.has_failed = True
            self._report(f"cannot write to --log-dir {self._folder} ({error.strerror}); the job goes on")


class NoReader(ValueError):
    pass


class LogFile:
    """JSON lines, only ever appended, so that several jobs may share the file.

    With a journal, each write is planned, journalled and then made, so that the next tracker can complete it.
    """

    def __init__(self, path: str, durable: bool, report: Report) -> None:
        self._path = path
        self._report = once(report)
        try:  # Without O_NONBLOCK, opening a FIFO waits for its reader.
            self._fd = os.open(path, os.O_CREAT | os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK, 0o666)
        except OSError as error:
            if error.errno == errno.ENXIO and pathlib.Path(path).is_fifo():
                raise NoReader(f"--log-file {path} is a FIFO that nothing reads; start its reader") from None
            raise ValueError(f"Cannot open --log-file {path}: {error.strerror}; choose another path") from None
        self._is_regular = stat.S_ISREG(os.fstat(self._fd).st_mode)
        self._durable = durable and self._is_regular
        self._may_be_torn = False
        self._errors: set[int | None] = set()  # Its duplicates share it.

    @property
    def has_failed(self) -> bool:
        return bool(self._errors)

    def end_torn_line(self) -> None:
        """A writer that was killed, or met a full disk, may have left half a line, which would spoil the next."""
        self._may_be_torn = False
        with self._content() as content:
            if content[-1:] not in (b"", b"\n"):
                self.append(b"\n")

    def plan(self, records: Iterable[Record]) -> journal.LogWrite:
        if self._may_be_torn:
            self.end_torn_line()
        return journal.LogWrite(offset=os.fstat(self._fd).st_size, data=render.as_json(records).encode())

    def append(self, data: bytes) -> None:
        try:
            write_bytes(self._fd, data)
            if self._durable:
                os.fsync(self._fd)
        except OSError as error:
            self._report(f"cannot write to --log-file {self._path} ({error.strerror}); the job goes on")
            self._may_be_torn = True
            self._errors.add(error.errno)

    def write(self, plan: journal.LogWrite, has_standbys: bool) -> None:
        """A leader that wakes here, after a standby has completed the plan, changes nothing."""
        if not (self._durable and has_standbys):
            self.append(plan.data)
        elif os.fstat(self._fd).st_size != plan.offset:
            self.redo(plan)
        else:
            flags = fcntl.fcntl(self._fd, fcntl.F_GETFL)
            fcntl.fcntl(self._fd, fcntl.F_SETFL, flags & ~os.O_APPEND)
            os.lseek(self._fd, plan.offset, os.SEEK_SET)
            self.append(plan.data)
            fcntl.fcntl(self._fd, fcntl.F_SETFL, flags)

    def redo(self, plan: journal.LogWrite) -> None:
        """Completes the last write of an earlier tracker. If this is another file, the lines are added to it."""
        if not self._durable:
            return
        with self._content() as content:
            written = content[plan.offset : plan.offset + len(plan.data)]
            if len(content) >= plan.offset and plan.data.startswith(written):
                self.append(plan.data[len(written) :])
                return
            # Another job has written since. Each line holds its time and number, so it can be looked for.
            lines, position = collections.deque(plan.data.splitlines(keepends=True)), plan.offset
            while lines and (position := content.find(lines[0], position)) >= 0:
                lines.popleft()
        self.end_torn_line()
        self.append(b"".join(lines))

    def duplicate(self) -> "LogFile":
        """For a thread that may outlive the tracker. By then, this descriptor's number could be another file's."""
        twin = copy.copy(self)
        twin._fd = os.dup(self._fd)
        return twin

    def close(self) -> None:
        os.close(self._fd)

    def _content(self) -> contextlib.AbstractContextManager[mmap.mmap | bytes]:
        with contextlib.suppress(OSError, ValueError):  # It is empty, or we may only write it.
            if self._is_regular:
                with open(self._path, "rb") as file:
                    return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return contextlib.nullcontext(b"")
