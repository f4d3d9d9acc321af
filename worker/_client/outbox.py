"""A member's log lines on their way out: numbered batches, one in flight, each resent until it is acknowledged.

Callers take no lock, because a signal handler may log or flush while its own thread is doing so. They only append to a
deque. Taking from it is left to background threads, which no handler runs on.
"""

import collections
import contextlib
import math
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from tracker_proto import limits
from tracker_proto.v1 import tracker_pb2 as pb
from worker._client.privacy import Privacy
from worker._common import console
from worker._common.text import LEVELS, encodable, inert_lines, quotable
from worker._common.threads import Background, Latch, current_background

Line = tuple[str, float, int, int, str]  # Message, time, level, seat, fields.
STREAM_SHIFT = 4  # A launcher puts the line's stream into the upper bits of its level.
_LEVEL_OF = bytes(both % 16 for both in range(256))
_STREAM_OF = bytes(both >> STREAM_SHIFT for both in range(256))
_LINE_OVERHEAD = 64
_PRINTED_LINES = 1024
_POLL_SECONDS = 0.01
_FIRST_HELD_SECONDS, _LONGEST_HELD_SECONDS = 0.02, 1.0


class Printed:
    """Lines that a launcher has read at once. They stay together, so that a flood costs little for each."""

    def __init__(self, messages: list[str], at: float, level: int, seat: int) -> None:
        self.messages, self.at, self.level, self.seat = messages, at, level, seat
        self.chars = sum(map(len, messages)) + _LINE_OVERHEAD * len(messages)

    def __iter__(self) -> Iterator[Line]:
        return ((message, self.at, self.level, self.seat, "") for message in self.messages)


def as_local_text(lines: Iterable[Line], first_rank: int | None) -> str:
    text = []
    for message, _, level, seat, fields in lines:
        tag = "" if first_rank is None else f"[rank {first_rank + seat}] "
        name = LEVELS[_LEVEL_OF[level]]
        extras = ("" if name == "info" else f" level={name}") + (fields and f" {fields}")
        text += [f"{tag}{part}\n" for part in inert_lines(message + extras)]
    return "".join(text)


def as_last_lines(lines: Iterable[Line]) -> list[pb.Line]:
    return [pb.Line(time=line[1], text=quotable(line[0])) for line in lines]


class Outbox:
    def __init__(
        self,
        first_rank: int,
        stall_timeout: float,
        send: Callable[[pb.LogBatch, float], pb.LogReceipt | None],
        in_background: Callable[[Callable[[], None]], None],
        privacy: Privacy,
        is_lost: Callable[[], bool],
    ) -> None:
        """`send` takes a timeout, and gives None unless the tracker has the batch. `in_background` must not block."""
        self.is_held = False
        """The tracker's console is far behind, so the program should wait, as it would for a full pipe."""
        self.recent: collections.deque[Line] = collections.deque(maxlen=limits.LAST_LINES)
        self.privacy = privacy
        self._first_rank = first_rank
        self._stall_timeout = stall_timeout
        self._send = send
        self._in_background = in_background
        self._queue: collections.deque[Line | Printed | Latch] = collections.deque()
        self._chars = 0
        self._taking = threading.Lock()
        self._in_flight: list[Line | Printed] = []
        self._is_lost = is_lost
        self._missed: collections.deque[pb.LogBatch] = collections.deque()  # For a lost tracker, should it return.
        self._missed_bytes = 0
        self._batches = 0
        self._progress_at = time.monotonic()
        self._wakes: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._idle = True
        self._has_sender = self._spilled = self._closed = False

    @property
    def is_full(self) -> bool:
        return self._chars >= limits.LOG_QUEUE_CHARS and not self._closed

    @property
    def is_stalled(self) -> bool:
        return self.seconds_stalled > self._stall_timeout

    @property
    def seconds_stalled(self) -> float:
        return 0 if self._idle else time.monotonic() - self._progress_at

    def put(self, message: str, level: int, fields: str) -> None:
        """Waits for room while the tracker makes progress."""
        line = (message, time.time(), level, 0, fields)
        self.recent.append(line)
        while self.is_held and not (self._closed or current_background()):  # That may be the console's own thread.
            time.sleep(_POLL_SECONDS)
        if self._chars >= limits.LOG_QUEUE_CHARS and not self._await_room():
            self._spilled = True
            console.write_now(self._as_text([line]))
            return
        self._chars += len(message) + len(fields) + _LINE_OVERHEAD
        self._queue.append(line)
        if self._idle or self._closed:
            self._wake()

    def put_printed(self, messages: list[str], at: float, level: int, seat: int) -> None:
        """Never waits. It is the caller that must hold back. An outbox takes either these, or lines from `put`."""
        for start in range(0, len(messages), _PRINTED_LINES):
            printed = Printed(messages[start : start + _PRINTED_LINES], at, level, seat)
            if self.is_full and self.is_stalled:
                self._spill([printed])
                continue
            self._chars += printed.chars
            self._queue.append(printed)
            if self._idle or self._closed:
                self._wake()

    def mark(self) -> Latch:
        """Set once every line so far is written by the tracker, or has gone to stderr instead."""
        reached = Latch()
        if not (self._queue or self._missed) and self._idle:
            reached.set()
        else:
            self._queue.append(reached)
            self._wake()
        return reached

    def flush(self, timeout: float = math.inf) -> bool:
        """False if it ran out of time, or if any line has gone to stderr."""
        return self.mark().wait(timeout) and not self._spilled

    def close(self) -> None:
        """On a background thread. What the tracker has not acknowledged goes to stderr, and so do later lines."""
        with self._taking:
            self._spill(self._in_flight)
            self._in_flight, self._closed, self.is_held = [], True, False
            self._spill_queue()
        self._wakes.put(False)

    def _await_room(self) -> bool:
        while self.is_full and not self.is_stalled:
            time.sleep(_POLL_SECONDS)
        return not (self.is_full and self.is_stalled)

    def _wake(self) -> None:
        if self._closed:
            self._spill_queue()
            return
        if self._idle:
            self._progress_at = time.monotonic()
        if self._has_sender:
            self._idle = False
            self._wakes.put(True)
        else:
            self._in_background(self._start_sender)
            time.sleep(0)  # Otherwise a burst of lines would ask many times before the link's thread gets the GIL.

    def _start_sender(self) -> None:
        if self._has_sender or self._closed:
            return
        self._wakes.put(True)
        self._has_sender = True
        if not Background("logs", self._send_forever, self._crashed, carries_logs=True).try_start():
            self._has_sender = False
            self._send_all(self._stall_timeout)

    def _crashed(self, error: BaseException) -> None:
        console.report_crash(error)
        self.close()

    def _send_forever(self) -> None:
        pause = _FIRST_HELD_SECONDS
        while True:
            try:
                if not self._wakes.get(timeout=pause if self.is_held or self._missed else None):
                    return
                pause = _FIRST_HELD_SECONDS
            except queue.Empty:
                pause = min(2 * pause, _LONGEST_HELD_SECONDS)
                self._deliver(pb.LogBatch(), math.inf)
            self._send_all(math.inf)

    def _deliver(self, batch: pb.LogBatch, timeout: float) -> bool:
        receipt = self._send(batch, timeout) if self._send_missed(timeout) else None
        self.is_held = receipt is not None and receipt.hold and self._has_sender
        if receipt is None and batch.number and self._is_lost():
            self._missed.append(batch)
            self._missed_bytes += batch.ByteSize()
            while self._missed_bytes > limits.LOG_QUEUE_CHARS:
                self._missed_bytes -= self._missed.popleft().ByteSize()
        return receipt is not None

    def _send_missed(self, timeout: float) -> bool:
        """They go first, since the tracker takes no batch after a later one. False if it is still lost."""
        while self._missed:
            if self._send(self._missed[0], timeout) is None and self._is_lost():
                return False
            self._missed_bytes -= self._missed.popleft().ByteSize()
        return True

    def _send_all(self, timeout: float) -> None:
        self._idle = True  # Always before the queue is looked at, so that a line that comes later wakes us.
        while self._queue and not self._closed:
            self._idle = False
            self._send_missed(timeout)
            items, chars = self._take_batch()
            delivered = not items or self._deliver(self._encode(items), timeout)
            while not delivered and console.is_full() and not self._closed:
                time.sleep(_POLL_SECONDS)
            with self._taking:
                if not delivered:
                    self._spill(self._in_flight)
                self._in_flight = []
            self._chars = self._chars - chars if self._queue else 0  # So that no miscount can last.
            self._progress_at, self._idle = time.monotonic(), True

    def _take_batch(self) -> tuple[list[Line | Printed], int]:
        items: list[Line | Printed] = []
        chars, waiting = 0, self._queue
        with self._taking:
            while waiting and chars < limits.LOG_BATCH_CHARS and not self._closed:
                item = waiting.popleft()
                if isinstance(item, tuple):
                    items.append(item)
                    chars += len(item[0]) + len(item[4]) + _LINE_OVERHEAD
                elif items and (isinstance(item, Latch) or chars + item.chars > limits.LOG_BATCH_CHARS):
                    waiting.appendleft(item)
                    break
                elif isinstance(item, Printed):
                    items.append(item)
                    chars += item.chars
                else:
                    item.set()
            self._in_flight = items
        return items, chars

    def _encode(self, items: list[Any]) -> pb.LogBatch:
        columns = _columns(items) if isinstance(items[0], Printed) else zip(*items, strict=True)
        messages, times, levels, seats, fields = columns
        self._batches += 1
        both = bytes(levels)
        batch = pb.LogBatch(number=self._batches, levels=both.translate(_LEVEL_OF))
        if batch.levels != both:
            batch.streams = both.translate(_STREAM_OF)
        batch.times.extend(times)
        if any(seats):
            batch.seats.extend(seats)
        try:
            batch.messages.extend(messages)
        except ValueError:
            batch.messages[:] = [encodable(message) for message in messages]
        if any(fields):
            batch.fields.update({index: text for index, text in enumerate(fields) if text})
        return batch

    def _spill_queue(self) -> None:
        items = []
        with contextlib.suppress(IndexError):
            while True:
                items.append(self._queue.popleft())
        self._spill([item for item in items if not isinstance(item, Latch)])
        for item in items:
            if isinstance(item, Latch):
                item.set()

    def _spill(self, items: Sequence[Line | Printed]) -> None:
        if items:
            self._spilled = True
            lines = (line for item in items for line in (item if isinstance(item, Printed) else [item]))
            console.keep(self._as_text(lines))

    def _as_text(self, lines: Iterable[Line]) -> str:
        """For stderr, which a scheduler keeps in a file that others can read."""
        return self.privacy.hider().text(as_local_text(lines, self._first_rank))


def _columns(items: list[Printed]) -> list[list[Any]]:
    columns: list[list[Any]] = [[], [], [], [], []]
    messages, times, levels, seats, _ = columns
    for item in items:
        messages += item.messages
        for column, value in ((times, item.at), (levels, item.level), (seats, item.seat)):
            column += [value] * len(item.messages)
    return columns
