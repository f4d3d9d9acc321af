"""Shows the job's lines. It has threads of its own, so a reader that pauses holds up no file.

What is not shown yet waits here. Once that is much, the tracker asks senders to hold their programs back, as a full
pipe would. They still send what they have read, so every line that was printed is in the files.
"""

import contextlib
import dataclasses
import errno
import math
import os
import queue
import sys
import threading
from collections.abc import Callable
from functools import partial

from tracker.logs import render
from tracker.logs.batch import Batch, Lines, chars_of, select
from tracker.logs.record import Record
from tracker.logs.sinks import Report, once
from tracker_proto import limits
from worker._common import console
from worker._common.output import write_text
from worker._common.threads import Background
from worker._common.tracebacks import ASSERTION_MARK, KernelAssertion, kernel_assertion

_PATIENCE = 0.5
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_COPIES_SECONDS = 10.0  # Later, it is that of a rank which has started again.
_MOST_ASSERTIONS = 100_000
_COPIES_NOTE = "[other threads failed the same assertion; `tracker logs` has their lines]"


class _Printer:
    """Does its work in order, on one thread."""

    def __init__(self, changed: threading.Condition) -> None:
        self.backlog = 0
        self.is_late = False
        """It has once taken too long, and has not caught up since."""
        self.error: BaseException | None = None
        self._changed = changed
        self._work: queue.SimpleQueue[tuple[Callable[[], None], int] | None] = queue.SimpleQueue()
        Background("screen", self._run, self._crashed, carries_logs=True).start()

    def put(self, work: Callable[[], None], chars: int) -> None:
        with self._changed:
            self.backlog += chars
        self._work.put((work, chars))

    def close(self) -> None:
        with contextlib.suppress(queue.Empty):
            while True:
                self._work.get_nowait()
        self._work.put(None)

    def _run(self) -> None:
        for work, chars in iter(self._work.get, None):
            work()
            with self._changed:
                self.backlog -= chars
                if not self.backlog:
                    self.is_late = False
                self._changed.notify_all()

    def _crashed(self, error: BaseException) -> None:
        with self._changed:
            self.error, self.backlog = error, 0
            self._changed.notify_all()


class Screen:
    def __init__(self, printers: int) -> None:
        self.has_lost_lines = False
        """A reader that has left, as `head` does, wanted no more, and does not count."""
        self._changed = threading.Condition()
        self._printers = [_Printer(self._changed) for _ in range(printers)]
        self._is_closed = False

    @property
    def backlog(self) -> int:
        """In characters."""
        return sum(printer.backlog for printer in self._printers)

    def show(self, lines: Lines) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.backlog < limits.LOG_MOST_UNSHOWN_CHARS or self._is_closed)
        if not self._is_closed:
            self._put(lines)

    def catch_up(self) -> None:
        """Waits briefly for a reader that has kept up so far, so that a line is usually shown once it is acknowledged.

        Raises whatever has ended a printer.
        """
        with self._changed:
            self._changed.wait_for(lambda: all(one.is_late or not one.backlog for one in self._printers), _PATIENCE)
            for printer in self._printers:
                printer.is_late = printer.backlog > 0
                if printer.error:
                    raise printer.error

    def close(self) -> None:
        """Drops what is not shown yet."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        for printer in self._printers:
            printer.close()

    def _put(self, lines: Lines) -> None:
        raise NotImplementedError


class _AssertionCopies:
    """Each thread of a GPU that fails an assertion prints it, thousands in all. The console shows a rank's first."""

    def __init__(self) -> None:
        self._first_at: dict[tuple[int, KernelAssertion], float] = {}
        self._noted: set[tuple[int, KernelAssertion]] = set()

    def removed_from(self, lines: Lines) -> Lines:
        messages = lines.messages if isinstance(lines, Batch) else [record.message for record in lines]
        if ASSERTION_MARK not in "".join(messages):
            return lines
        return [shown for record in lines if (shown := self._shown(record))]

    def _shown(self, record: Record) -> Record | None:
        if not (assertion := kernel_assertion(record.message)):
            return record
        if len(self._first_at) >= _MOST_ASSERTIONS:
            self._first_at, self._noted = {}, set()
        key = record.rank, assertion
        if record.time - self._first_at.get(key, -math.inf) > _COPIES_SECONDS:
            self._first_at[key] = record.time
            self._noted.discard(key)
            return record
        if key in self._noted:
            return None
        self._noted.add(key)
        return dataclasses.replace(record, message=_COPIES_NOTE)


class Streams(Screen):
    """This process's stdout and stderr. Where the two lead to one place, one printer keeps the lines in order."""

    def __init__(self, log_format: str, renderer: render.Renderer | None, report: Report) -> None:
        self._are_one = _are_one_place()
        names = ["stdout"] if self._are_one or log_format == "json" else ["stdout", "stderr"]
        super().__init__(len(names))
        self._copies = None if log_format == "json" else _AssertionCopies()  # JSON is for programs.
        self._outputs = [
            (name, renderer or render.renderer(log_format, getattr(sys, name)), once(report)) for name in names
        ]

    def _put(self, lines: Lines) -> None:
        if self._copies:
            lines = self._copies.removed_from(lines)
        for printer, (name, as_text, report) in zip(self._printers, self._outputs, strict=True):
            if text := as_text(select(lines, partial(self._goes_to, name))):
                printer.put(partial(self._write, name, text, report), len(text))

    def _goes_to(self, name: str, stream: str | None, is_quiet: bool) -> bool:
        return not is_quiet and (len(self._outputs) == 1 or (stream or "stdout") == name)

    def _write(self, name: str, text: str, report: Report) -> None:
        try:
            stream = getattr(sys, name)
            with console.exclusively() if self._are_one or name == "stderr" else contextlib.nullcontext():
                with contextlib.suppress(BlockingIOError):
                    stream.flush()  # What the program that hosts the tracker has printed comes first.
                write_text(stream, text)
        except (OSError, ValueError, AttributeError) as error:
            self.has_lost_lines |= getattr(error, "errno", None) in _NO_ROOM
            report(f"cannot write logs to {name} ({getattr(error, 'strerror', 'it is closed')}); the job goes on")


class Callback(Screen):
    def __init__(self, on_log: Callable[[Record], object], report: Report) -> None:
        super().__init__(1)
        self._on_log = on_log
        self._report = once(report)

    def _put(self, lines: Lines) -> None:
        self._printers[0].put(partial(self._call, lines), chars_of(lines))

    def _call(self, lines: Lines) -> None:
        for record in lines:
            try:
                self._on_log(record)
            except Exception as error:
                self._report(f"on_log raised {error!r}; the job goes on")


def _are_one_place() -> bool:
    """Whether stdout and stderr are one terminal, pipe or file."""
    with contextlib.suppress(OSError, ValueError, AttributeError):
        return os.path.sameopenfile(sys.stdout.fileno(), sys.stderr.fileno())
    return False
