"""What the tracker remembers of the log: a bounded recent history."""

import collections
import itertools
import threading

from tracker.logs.batch import Lines, chars_of
from tracker.logs.record import Record
from tracker_proto import limits


class History:
    """Readers poll it, each with its own position, so a slow one costs the job nothing."""

    def __init__(self) -> None:
        self.end = 0
        self._lock = threading.Lock()
        self._batches: collections.deque[tuple[int, Lines, int]] = collections.deque()
        self._chars = 0

    def add(self, records: Lines) -> None:
        chars = chars_of(records)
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
        unread = (itertools.islice(records, max(position - start, 0), None) for start, records, _ in reversed(recent))
        return list(itertools.chain.from_iterable(unread)), end
