"""A sender's lines as they came over the wire, in columns. Most are only printed, and never need to be records."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from tracker.logs.record import LATEST_TIME, Record, load_object
from tracker_proto import limits
from tracker_proto.v1 import tracker_pb2 as pb
from worker._common.text import LEVEL_NUMBERS, LEVELS, QUIET, STREAMS, cut

_LONGEST_SENT = limits.LOG_LINE_CHARS + 100  # With the sender's own mark of a cut.
_ORIGINS = (*STREAMS, None, *STREAMS)  # By the byte on the wire.
_PRINTABLE_ASCII = bytes(range(32, 127))


@dataclass(frozen=True)
class Sender:
    id: str
    ranks: range
    host: str
    generation: int = 0


class Run(NamedTuple):
    """Adjacent lines of one rank."""

    rank: int
    first_seq: int
    indexes: range


class Batch:
    def __init__(self, sent: pb.LogBatch, sender: Sender, counts: dict[int, int]) -> None:
        """Numbers the lines on from `counts`, by seat, and updates it. Raises ValueError, before any update."""
        self.host, self.messages, self.times = sender.host, sent.messages[:], sent.times[:]
        self._levels, self._streams = sent.levels, sent.streams or bytes(len(self))
        seats = sent.seats[:] or [0] * len(self)
        self._check(seats, sender)
        if max(map(len, self.messages), default=0) > _LONGEST_SENT:
            self.messages = [cut(message, limits.LOG_LINE_CHARS) for message in self.messages]
        if any(index >= len(self) or len(text) > limits.LOG_FIELDS_CHARS + 2 for index, text in sent.fields.items()):
            raise ValueError("a log line's fields are too large, or belong to no line")
        self._fields = {index: load_object(text) for index, text in sent.fields.items()}
        self.chars = sum(map(len, self.messages)) + sum(map(len, sent.fields.values()))
        self.runs: list[Run] = []
        start = 0
        for seat, run in itertools.groupby(seats):
            before, length = counts.get(seat, 0), len(list(run))
            self.runs.append(Run(sender.ranks[seat], before + 1, range(start, start + length)))
            counts[seat], start = before + length, start + length

    def __len__(self) -> int:
        return len(self.messages)

    def __iter__(self) -> Iterator[Record]:
        return iter(self._records)

    @property
    def has_quiet(self) -> bool:
        return max(self._streams, default=0) >= QUIET

    @property
    def is_plain(self) -> bool:
        """Whether each message is shown as it is, with nothing after it."""
        if self._fields or self._levels.count(LEVEL_NUMBERS["info"]) < len(self):
            return False
        text = "".join(self.messages)
        return not text.encode().translate(None, _PRINTABLE_ASCII) or text.isprintable()  # The first is far faster.

    def last(self, count: int) -> dict[int, list[int]]:
        """For each rank, the indexes of its last lines."""
        indexes: dict[int, list[int]] = {}
        for run in self.runs:
            indexes.setdefault(run.rank, []).extend(run.indexes[-count:])
        return {rank: some[-count:] for rank, some in indexes.items()}

    @cached_property
    def _records(self) -> list[Record]:
        places = [(rank, seq) for rank, first, indexes in self.runs for seq in range(first, first + len(indexes))]
        records = [
            Record(time, rank, self.host, LEVELS[level], seq, message, {}, _ORIGINS[stream], stream >= QUIET)
            for (rank, seq), time, level, message, stream in zip(
                places, self.times, self._levels, self.messages, self._streams, strict=True
            )
        ]
        for index, values in self._fields.items():
            records[index].fields = values
        return records

    def _check(self, seats: list[int], sender: Sender) -> None:
        times = self.times
        lengths = {len(column) for column in (self.messages, times, seats, self._levels, self._streams)}
        if len(lengths) > 1 or len(self) > limits.LOG_BATCH_LINES:
            raise ValueError(f"the columns of a log batch must have one length, of at most {limits.LOG_BATCH_LINES:,}")
        if not self:
            return
        if max(seats) >= len(sender.ranks) or max(self._levels) >= len(LEVELS):
            raise ValueError("a log line names a seat or a level that its sender does not have")
        if max(self._streams) >= len(_ORIGINS):
            raise ValueError("a log line names a stream that does not exist")
        if not (min(times) >= 0 and max(times) < LATEST_TIME and sum(times) >= 0):  # The sum finds a nan.
            raise ValueError("a log line has an impossible time")


Lines = Batch | list[Record]
"""A batch, or what a pipeline has made of some."""
