"""Where records go. A sink that fails says so once, and is tried again with the next records."""

import contextlib
import os
import stat
import sys
from collections.abc import Callable, Sequence

from tracker.logs import render
from tracker.logs.record import Record
from tracker_proto.v1 import journal_pb2 as journal

Report = Callable[[str], None]


def once(report: Report) -> Report:
    said = False

    def report_first(text: str) -> None:
        nonlocal said
        if not said:
            said = True
            report(text)

    return report_first


class Stdout:
    def __init__(self, log_format: str, report: Report) -> None:
        self._render = render.renderer(log_format, sys.stdout)
        self._report = once(report)

    def __call__(self, records: Sequence[Record]) -> None:
        text = self._render(records)
        try:
            encoding = sys.stdout.encoding or "utf-8"
            sys.stdout.write(text if text.isascii() else text.encode(encoding, "backslashreplace").decode(encoding))
            sys.stdout.flush()
        except (OSError, ValueError, AttributeError) as error:
            self._report(f"cannot write logs to stdout ({getattr(error, 'strerror', 'it is closed')}); the job goes on")


class Callback:
    def __init__(self, on_log: Callable[[Record], object], report: Report) -> None:
        self._on_log = on_log
        self._report = once(report)

    def __call__(self, records: Sequence[Record]) -> None:
        for record in records:
            try:
                self._on_log(record)
            except Exception as error:
                self._report(f"on_log raised {error!r}; the job goes on")


class LogFile:
    """JSON lines. With a journal, each write is planned, journalled and then made, so that it can be made again."""

    def __init__(self, path: str, durable: bool, report: Report) -> None:
        self._path = path
        self._report = once(report)
        try:
            # A planned write goes to its offset, so that a deposed tracker can only repeat what is there.
            self._fd = os.open(path, os.O_CREAT | (os.O_RDWR if durable else os.O_WRONLY | os.O_APPEND), 0o666)
        except OSError as error:
            raise ValueError(f"Cannot open --log-file {path}: {error.strerror}; choose another path") from None
        self._durable = durable and stat.S_ISREG(os.fstat(self._fd).st_mode)

    def end_torn_line(self) -> None:
        """A writer that was killed may have left half a line, which would spoil the next."""
        if size := os.fstat(self._fd).st_size:
            with contextlib.suppress(OSError), open(self._path, "rb") as file:
                if os.pread(file.fileno(), 1, size - 1) != b"\n":
                    self.write(journal.LogWrite(offset=size, data=b"\n"))

    def plan(self, records: Sequence[Record]) -> journal.LogWrite:
        return journal.LogWrite(offset=os.fstat(self._fd).st_size, data=render.as_json(records).encode())

    def write(self, plan: journal.LogWrite) -> None:
        data, done = memoryview(plan.data), 0
        try:
            while done < len(data):
                rest = data[done:]
                done += os.pwrite(self._fd, rest, plan.offset + done) if self._durable else os.write(self._fd, rest)
            if self._durable:
                os.fsync(self._fd)
        except OSError as error:
            self._report(f"cannot write to --log-file {self._path} ({error.strerror}); the job goes on")
            with contextlib.suppress(OSError):  # Half a line would spoil the next.
                os.ftruncate(self._fd, plan.offset)

    def redo(self, plan: journal.LogWrite) -> None:
        """Completes the last write of an earlier tracker. If this is another file, the lines are added to it."""
        if self._durable:
            size = os.fstat(self._fd).st_size
            same_file = size >= plan.offset and plan.data.startswith(os.pread(self._fd, len(plan.data), plan.offset))
            self.write(plan if same_file else journal.LogWrite(offset=size, data=plan.data))

    def close(self) -> None:
        os.close(self._fd)
