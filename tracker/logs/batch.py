"""A sender's lines as they came over the wire, in columns. Most are only printed, and never need to be records."""

import collections
import copy
import itertools
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from tracker.logs.record import LATEST_TIME, Record, load_object
from tracker_proto import limits
from tracker_proto.v1 import tracker_pb2 as pb
from worker._common.text import LEVEL_NUMBERS, LEVELS, QUIET, STREAMS, cut

TORCHS_TAG = "[rank"
_LONGEST_SENT = limits.LOG_LINE_CHARS + 100  # With the sender's own mark of a cut.
_ORIGINS = (*STREAMS, None, *STREAMS)  # By the byte on the wire.
_LEVEL_BYTES, _STREAM_BYTES = bytes(range(len(LEVELS))), bytes(range(len(_ORIGINS)))
_ORDINARY = bytes(byte for byte in range(32, 127) if byte not in b'"\\')  # Safe on a terminal, and in a JSON string.
_LINE_OVERHEAD = 200  # About what a record takes in memory beside its text.


@dataclass(frozen=True)
class Sender:
    id: str
    ranks: range
    host: str
    generation: int = 0
    role: str = ""


class LineRun(NamedTuple):
    """Adjacent lines of one rank and one stream."""

    rank: int
    first_seq: int
    indexes: range
    stream: str | None
    is_quiet: bool


class Batch:
    def __init__(self, sent: pb.LogBatch, sender: Sender, counts: dict[int, int]) -> None:
        """Numbers the lines on from `counts`, by seat, and updates it. Raises ValueError, before any update."""
        self.host, self.messages, self.times = sender.host, sent.messages[:], sent.times[:]
        self.role = sender.role
        self._levels, streams = sent.levels, sent.streams or bytes(len(self.messages))
        seats = sent.seats[:] or [0] * len(self.messages)
        self._check(seats, streams, sender)
        joined = "".join(self.messages)
        if len(joined) > _LONGEST_SENT:
            self.messages = [cut(message, limits.LOG_LINE_CHARS) for message in self.messages]
        if any(index >= len(seats) or len(text) > limits.LOG_FIELDS_CHARS + 2 for index, text in sent.fields.items()):
            raise ValueError("a log line's fields are too large, or belong to no line")
        self._fields = {index: load_object(text) for index, text in sent.fields.items()}
        self.chars = len(joined) + sum(map(len, sent.fields.values()))

        # One pass over all the text saves the screen and the kept log a look at each line.
        unusual = joined.encode().translate(None, _ORDINARY).decode()
        self.needs_escapes = bool(unusual)
        self.has_only_messages = not self._fields and self._levels.count(LEVEL_NUMBERS["info"]) == len(self._levels)
        """No line has fields, or a level to mention."""
        self.is_plain = self.has_only_messages and unusual.isprintable() and TORCHS_TAG not in joined
        """Each message is shown as it is, with nothing after it."""

        self.runs: list[LineRun] = []
        start = 0
        for seat, of_seat in itertools.groupby(seats):
            for stream, of_stream in itertools.groupby(streams[start : start + len(list(of_seat))]):
                before, indexes = counts.get(seat, 0), range(start, start + len(list(of_stream)))
                self.runs.append(LineRun(sender.ranks[seat], before + 1, indexes, _ORIGINS[stream], stream >= QUIET))
                counts[seat], start = before + len(indexes), indexes.stop

    def __len__(self) -> int:
        return sum(len(run.indexes) for run in self.runs)

    def __iter__(self) -> Iterator[Record]:
        return iter(self._records)

    def only(self, runs: list[LineRun]) -> "Batch":
        """It shares this one's columns."""
        part = copy.copy(self)
        part.runs = runs
        vars(part).pop("_records", None)
        return part

    def last(self, count: int) -> dict[int, list[int]]:
        """For each rank, the indexes of its last lines."""
        indexes: dict[int, list[int]] = {}
        for run in self.runs:
            indexes.setdefault(run.rank, []).extend(run.indexes[-count:])
        return {rank: some[-count:] for rank, some in indexes.items()}

    @cached_property
    def _records(self) -> list[Record]:
        host, times, levels, messages, fields = self.host, self.times, self._levels, self.messages, self._fields
        role = self.role
        return [
            Record(times[n], rank, host, LEVELS[levels[n]], seq, messages[n], fields.get(n) or {}, stream, quiet, role)
            for rank, first_seq, indexes, stream, quiet in self.runs
            for seq, n in enumerate(indexes, first_seq)
        ]

    def _check(self, seats: list[int], streams: bytes, sender: Sender) -> None:
        lengths = {len(column) for column in (self.messages, self.times, seats, self._levels, streams)}
        if len(lengths) > 1 or len(seats) > limits.LOG_BATCH_LINES:
            raise ValueError(f"the columns of a log batch must have one length, of at most {limits.LOG_BATCH_LINES:,}")
        if not seats:
            return
        if max(seats) >= len(sender.ranks) or self._levels.translate(None, _LEVEL_BYTES):
            raise ValueError("a log line names a seat or a level that its sender does not have")
        if streams.translate(None, _STREAM_BYTES):
            raise ValueError("a log line names a stream that does not exist")
        times = sorted(self.times)  # They nearly are already, so this is faster than min and max.
        if not (times[0] >= 0 and times[-1] < LATEST_TIME and sum(times) >= 0):  # The sum finds a nan.
            raise ValueError("a log line has an impossible time")


Lines = Batch | list[Record]
"""A batch, or what a pipeline has made of some."""


def select(lines: Lines, is_wanted: Callable[[str | None, bool], bool]) -> Lines:
    """By their stream, and whether they are to stay off the console."""
    if isinstance(lines, Batch):
        runs = [run for run in lines.runs if is_wanted(run.stream, run.is_quiet)]
        return lines if len(runs) == len(lines.runs) else lines.only(runs)
    return [record for record in lines if is_wanted(record.stream, record._is_quiet)]


def chars_of(lines: Lines) -> int:
    """Roughly the memory that they take."""
    if isinstance(lines, Batch):
        return lines.chars + _LINE_OVERHEAD * len(lines)
    return sum([len(one.message) + (len(repr(one.fields)) if one.fields else 0) + _LINE_OVERHEAD for one in lines])


class RecentLines:
    """The latest lines, numbered from 0. The oldest make room, so a slow reader costs the job nothing."""

    def __init__(self, most_chars: int) -> None:
        self.end = 0
        self._most_chars = most_chars
        self._lock = threading.Lock()
        self._batches: collections.deque[tuple[int, Lines, int]] = collections.deque()
        self._chars = 0

    def add(self, records: Lines) -> None:
        chars = chars_of(records)
        with self._lock:
            self._batches.append((self.end, records, chars))
            self.end += len(records)
            self._chars += chars
            while self._chars > self._most_chars and len(self._batches) > 1:
                self._chars -= self._batches.popleft()[2]

    def take_oldest(self) -> tuple[int, Lines] | None:
        """With the number of their first."""
        with self._lock:
            if not self._batches:
                return None
            number, lines, chars = self._batches.popleft()
            self._chars -= chars
            return number, lines

    def since(self, position: int) -> tuple[list[Record], int]:
        """The records still held from `position` on, and the position after them."""
        with self._lock:
            latest_first = reversed(self._batches)
            recent = list(itertools.takewhile(lambda batch: batch[0] + len(batch[1]) > position, latest_first))
            end = self.end
        unread = (itertools.islice(records, max(position - start, 0), None) for start, records, _ in reversed(recent))
        return list(itertools.chain.from_iterable(unread)), end
