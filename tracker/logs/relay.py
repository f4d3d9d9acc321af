"""Takes batches in, and writes each once. It has its own thread, so a blocked file stalls only the loggers."""

import contextlib
import itertools
import math
import queue
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field

from tracker.core.recovery import under
from tracker.logs.batch import Batch, Lines, RecentLines, Sender
from tracker.logs.pipeline import Flow
from tracker.logs.screen import Screen
from tracker.logs.sinks import LogFile, RankFiles
from tracker.state.journal import Journal, JournalLost, Writes
from tracker_proto import limits
from tracker_proto.errors import ProtocolError, TrackerError
from tracker_proto.v1 import journal_pb2
from tracker_proto.v1 import tracker_pb2 as pb
from worker._common.text import cut
from worker._common.threads import Background

_CURSOR_PREFIX = "cursor/"
_REDO_KEY = "log"
_RECORDS_AT_ONCE = 4096
_FEW_CURSORS = 64
LastLines = dict[int, list[pb.Line]]
_Parcel = tuple[Sender, pb.LogBatch, "Future[LastLines]"]


@dataclass(slots=True)
class _Cursor:
    batch: int = 0
    lines: dict[int, int] = field(default_factory=dict)
    child: str = ""


@dataclass(frozen=True)
class Outlets:
    screen: Screen
    file: LogFile | None = None
    rank_files: RankFiles | None = None
    keep: Callable[[Lines], None] = lambda lines: None


class Relay:
    def __init__(self, flow: Flow, outlets: Outlets, journal: Journal | None, records: Mapping[str, bytes]) -> None:
        self.history = RecentLines(limits.LOG_HISTORY_CHARS)
        self.flow = flow
        self.lines = 0
        self.busy_since = math.inf
        self.finished: Future[None] = Future()
        self.screen = outlets.screen
        self._file = outlets.file and outlets.file.duplicate()
        self._rank_files = outlets.rank_files
        self._keep = outlets.keep
        self._journal = journal
        self._parcels: queue.SimpleQueue[_Parcel | set[str] | None] = queue.SimpleQueue()
        self._unanswered: set[Future[LastLines]] = set()
        self._closed = self._abandoned = False
        saved = {id_: journal_pb2.LogCursor.FromString(data) for id_, data in under(_CURSOR_PREFIX, records).items()}
        self._cursors = {id_: _Cursor(cursor.batch, dict(cursor.lines), cursor.child) for id_, cursor in saved.items()}
        self._most_cursors = _FEW_CURSORS
        self._redo = journal_pb2.LogWrite.FromString(records.get(_REDO_KEY, b""))
        self.finished.set_running_or_notify_cancel()
        Background("relay", self._run, self._crashed, carries_logs=True).start()

    def submit(self, sender: Sender, batch: pb.LogBatch) -> "Future[LastLines]":
        """The future is done once the lines are written. Callers bound how many they have open."""
        written: Future[LastLines] = Future()
        written.set_running_or_notify_cancel()
        self._unanswered.add(written)
        written.add_done_callback(self._unanswered.discard)
        self._parcels.put((sender, batch, written))
        if self._closed:
            _fail(written, JournalLost("the tracker is closing"))
        return written

    @property
    def has_many_cursors(self) -> bool:
        return len(self._cursors) > self._most_cursors

    def keep_cursors_of(self, members: set[str]) -> None:
        """No other member can send again. It waits its turn, behind whatever they have sent already."""
        self._most_cursors = 2 * len(self._cursors) + _FEW_CURSORS
        self._parcels.put(members)

    def close(self) -> None:
        """Writes what it has, and then sets `finished`. The screen may still be behind."""
        self._closed = True
        self._parcels.put(None)

    def abandon(self) -> None:
        """Its term is over. If it wakes from a blocked sink, the journal may be a later term's."""
        self._abandoned = True
        self.screen.close()
        self.close()

    def _run(self) -> None:
        try:
            self._relay_all()
        finally:
            if self._file:
                self._file.close()
        self.finished.set_result(None)

    def _relay_all(self) -> None:
        if self._file and self._redo.data:
            self._file.redo(self._redo)
        if self._file:
            self._file.end_torn_line()
        while self._relay_some():
            self.busy_since = math.inf
        with contextlib.suppress(JournalLost):
            self._write([self.flow.push([], math.inf)], {})
            if self._journal and self._redo.data:  # The file is whole, and may now be moved or deleted.
                self._journal.commit({_REDO_KEY: None})

    def _crashed(self, error: BaseException) -> None:
        self._closed = True
        for written in list(self._unanswered):
            _fail(written, JournalLost("the tracker cannot relay logs"))
        # Never `error` itself: a SystemExit from on_log would stop the loop that awaits this, and every job on it.
        failure = TrackerError(f"Relaying logs has failed with {error!r}")
        failure.__cause__ = error
        self.finished.set_exception(failure)

    def _relay_some(self) -> bool:
        """False once closed."""
        batches: list[Lines] = []
        taken: list[tuple[str, Future[LastLines], LastLines]] = []
        is_open, members, count = True, None, 0
        with contextlib.suppress(queue.Empty):
            while is_open and count < _RECORDS_AT_ONCE:
                # Not timeout=0, with which Python 3.10 can wait for ever.
                if isinstance(parcel := self._parcels.get(block=not taken, timeout=0.1), set):
                    members = parcel
                    break
                if parcel:
                    sender, batch, written = parcel
                    self.busy_since = min(self.busy_since, time.monotonic())
                    try:
                        batches.append(fresh := self._unpack(sender, batch))
                        count += len(fresh)
                        if self._rank_files and fresh:
                            self._rank_files.write(sender.generation, self.flow.redact(list(fresh)))
                        taken.append((sender.id, written, self._last_lines(fresh)))
                    except ValueError as error:
                        _fail(written, ProtocolError(str(error)))
                is_open = parcel is not None
        self.busy_since = min(self.busy_since, time.monotonic())
        self.lines += count
        try:
            cursors: Writes = {}
            if self._journal:
                cursors = {_CURSOR_PREFIX + id_: self._encode_cursor(id_) for id_, _, _ in taken}
            if members is not None:
                cursors |= self._drop_cursors_except(members)
            if not self.flow.is_empty:
                batches = [self.flow.push(list(itertools.chain(*batches)), time.monotonic())]
            self._write(batches, cursors)
            for _, written, last_lines in taken:
                with contextlib.suppress(InvalidStateError):
                    written.set_result(last_lines)
        except JournalLost as error:
            for _, written, _ in taken:
                _fail(written, error)
        return is_open

    def _drop_cursors_except(self, members: set[str]) -> Writes:
        gone = [id_ for id_ in self._cursors if id_.partition("/")[0] not in members]
        for id_ in gone:
            del self._cursors[id_]
        if gone:
            self._most_cursors = 2 * len(self._cursors) + _FEW_CURSORS
        return {_CURSOR_PREFIX + id_: None for id_ in gone}

    def _last_lines(self, batch: Batch) -> LastLines:
        """From before the pipeline, since a filter must not hide why a rank failed."""
        return {
            rank: [
                pb.Line(time=batch.times[n], text=cut(self.flow.hide(batch.messages[n]), limits.LAST_LINE_CHARS))
                for n in indexes
            ]
            for rank, indexes in batch.last(limits.LAST_LINES).items()
        }

    def _unpack(self, sender: Sender, batch: pb.LogBatch) -> Batch:
        cursor = self._cursors.get(sender.id)
        if cursor is None or cursor.child != batch.child:  # A seat's next child numbers its batches afresh.
            cursor = self._cursors[sender.id] = _Cursor(child=batch.child)
        if 0 < batch.number <= cursor.batch:
            return Batch(pb.LogBatch(), sender, cursor.lines)
        fresh = Batch(batch, sender, cursor.lines)
        cursor.batch = max(batch.number, cursor.batch)
        return fresh

    def _encode_cursor(self, sender_id: str) -> bytes:
        cursor = self._cursors[sender_id]
        return journal_pb2.LogCursor(batch=cursor.batch, lines=cursor.lines, child=cursor.child).SerializeToString()

    def _write(self, batches: Sequence[Lines], changes: Writes) -> None:
        """In this order, a crash can repeat lines on the screen, but can neither lose nor repeat one in the file."""
        if self._journal:
            self._journal.check()
        for lines in filter(None, batches):
            self.history.add(lines)
            self.screen.show(lines)
        if self._journal:
            self.screen.catch_up()
        if self._journal and self._abandoned:
            raise JournalLost("this tracker has stepped down")
        plan = self._file.plan(itertools.chain(*batches)) if self._file and any(batches) else None
        if self._journal and plan:
            self._redo, changes[_REDO_KEY] = plan, plan.SerializeToString()
        if self._journal and changes:
            self._journal.commit(changes)
        for lines in filter(None, batches):
            self._keep(lines)
        if self._file and plan:
            if self._journal:  # If another tracker has taken over during the commit, it has made this write itself.
                self._journal.check()
            self._file.write(plan, has_standbys=bool(self._journal and self._journal.shared))
        self.screen.catch_up()


def _fail(written: "Future[LastLines]", error: Exception) -> None:
    with contextlib.suppress(InvalidStateError):
        written.set_exception(error)
