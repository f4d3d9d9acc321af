"""What the tracker remembers of the log: a bounded recent history."""

import collections
import itertools
import threading

from tracker.logs.record import Record
from tracker_proto import limits

_RECORD_OVERHEAD = 200


class History:
    """Readers poll it, each with its own position, so a slow one costs the job nothing."""

    def __init__(self) -> None:
        self.end = 0
        self._lock = threading.Lock()
        self._batches: collections.deque[tuple[int, list[Record], int]] = collections.deque()
        self._chars = 0

    def add(self, records: list[Record]) -> None:
        chars = sum([len(r.message) + (len(repr(r.fields)) if r.fields else 0) + _RECORD_OVERHEAD for r in records])
        with self._lock:
            self._batches.append((self.end, records, chars))
            self.end += len(records)
            self._chars += chars
            while self._chars > limits.LOG_HISTORY_CHARS and len(self._batches) > 1:
                self._chars -= self._batches.popleft()[2]

    def since(self, position: int) -> tuple[list[Record], int]:
        """The records still held from `position` on, and the position after them."""
        with self._lock:
            recent = list(
                itertools.takewhile(lambda batch: batch[0] + len(batch[1]) > position, reversed(self._batches))
            )
            end = self.end
        return [record for start, records, _ in reversed(recent) for record in records[max(position - start, 0) :]], end
