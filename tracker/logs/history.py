"""What the tracker remembers of the log: a bounded recent history, and each rank's last lines."""

import collections
import itertools
import operator
import threading
from collections.abc import Callable

from tracker.logs.record import Record
from tracker_proto import limits
from tracker_proto.text import cut

_RECORD_OVERHEAD = 200
_LAST_LINES = 20
_LAST_LINE_CHARS = 500


class History:
    """Readers poll it, each with its own position, so a slow one costs the job nothing."""

    def __init__(self) -> None:
        self.end = 0
        self._lock = threading.Lock()
        self._batches: collections.deque[tuple[int, list[Record], int]] = collections.deque()
        self._chars = 0
        self._last_lines: dict[int, list[str]] = {}

    def add(self, records: list[Record]) -> None:
        chars = sum([len(r.message) + (len(repr(r.fields)) if r.fields else 0) + _RECORD_OVERHEAD for r in records])
        with self._lock:
            self._batches.append((self.end, records, chars))
            self.end += len(records)
            self._chars += chars
            while self._chars > limits.LOG_HISTORY_CHARS and len(self._batches) > 1:
                self._chars -= self._batches.popleft()[2]

    def note_last_lines(self, records: list[Record], hide: Callable[[str], str]) -> None:
        """From before the pipeline, since a filter must not hide why a rank failed."""
        for rank, run in itertools.groupby(records, operator.attrgetter("rank")):
            lines = [cut(hide(record.message), _LAST_LINE_CHARS) for record in list(run)[-_LAST_LINES:]]
            self._last_lines[rank] = (self._last_lines.get(rank, []) + lines)[-_LAST_LINES:]

    def since(self, position: int) -> tuple[list[Record], int]:
        """The records still held from `position` on, and the position after them."""
        with self._lock:
            recent = list(
                itertools.takewhile(lambda batch: batch[0] + len(batch[1]) > position, reversed(self._batches))
            )
            end = self.end
        return [record for start, records, _ in reversed(recent) for record in records[max(position - start, 0) :]], end

    def last_lines(self, rank: int) -> list[str]:
        return self._last_lines.get(rank, [])

    def new_generation(self) -> None:
        self._last_lines = {}
