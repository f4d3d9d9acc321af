"""A member's log lines on their way out: numbered batches, one in flight, each resent until it is acknowledged."""

import collections
import math
import queue
import threading
import time

from tracker_proto import limits
from tracker_proto.channel import grpc
from tracker_proto.text import LEVELS, encodable, inert_lines
from tracker_proto.v1 import tracker_pb2 as pb
from worker import _report
from worker._link import Link
from worker._settings import limit, settings

Line = tuple[str, float, int, int, str]  # Message, time, level, seat, fields.
_LINE_OVERHEAD = 64
_MOST_BATCHES = limits.LOG_QUEUE_CHARS // limits.LOG_BATCH_CHARS
_FINAL = (grpc.StatusCode.NOT_FOUND, grpc.StatusCode.INVALID_ARGUMENT)


def write_locally(lines: list[Line], first_rank: int | None) -> None:
    text = []
    for message, _, level, seat, fields in lines:
        tag = "" if first_rank is None else f"[rank {first_rank + seat}] "
        extras = ("" if LEVELS[level] == "info" else f" level={LEVELS[level]}") + (fields and f" {fields}")
        text += [f"{tag}{part}\n" for part in inert_lines(message + extras)]
    _report.write("".join(text))


class Outbox:
    def __init__(self, link: Link, first_rank: int) -> None:
        self._link = link
        self._first_rank = first_rank
        self._lock = threading.RLock()  # A signal handler may log while its thread is logging.
        self._changed = threading.Condition(self._lock)
        self._open: list[Line] = []
        self._room = limits.LOG_BATCH_CHARS
        self._sealed: collections.deque[list[Line]] = collections.deque()
        self._done = 0
        self._spilled = self._closed = False
        self._progress_at = time.monotonic()
        self._wake: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._idle = True
        self._sender: threading.Thread | None = None

    @property
    def is_full(self) -> bool:
        return len(self._sealed) >= _MOST_BATCHES - 1 and not self._spilled

    def put(self, message: str, level: int, fields: str, seat: int = 0) -> None:
        line = (message, time.time(), level, seat, fields)
        with self._lock:
            if (self._room <= 0 and not self._make_room()) or self._closed:
                write_locally([line], self._first_rank)
                return
            self._open.append(line)
            self._room -= len(message) + len(fields) + _LINE_OVERHEAD
            if self._idle:
                self._start_sending()

    def flush(self, timeout: float = math.inf, stall: float = math.inf) -> bool:
        """Waits for the lines so far. False if it ran out of time, or if any line has gone to stderr instead."""
        deadline = time.monotonic() + timeout
        with self._lock:
            goal = self._done + len(self._sealed) + bool(self._open)
            while self._done < goal and (left := min(deadline, self._progress_at + stall) - time.monotonic()) > 0:
                self._changed.wait(min(left, 60))
            return self._done >= goal and not self._spilled

    def close(self, timeout: float = math.inf) -> None:
        """Waits while the tracker makes progress. What it has not taken by then goes to stderr."""
        try:
            self.flush(timeout, stall=self._patience())
        finally:
            with self._lock:
                self._closed = True
                self._seal()
                while self._sealed:
                    self._finish(self._sealed[0], delivered=False)
                self._wake.put(False)

    def _patience(self) -> float:
        durable = self._link.welcome and self._link.welcome.durable
        return limit(settings.heartbeat_timeout) + (limit(settings.reconnect_timeout) if durable else 0)

    def _make_room(self) -> bool:
        while self._room <= 0 and len(self._sealed) >= _MOST_BATCHES:
            if (left := self._progress_at + self._patience() - time.monotonic()) <= 0:
                self._spilled = True
                return False
            self._changed.wait(min(left, 60))
        self._seal()
        return True

    def _seal(self) -> None:
        if self._open:
            self._sealed.append(self._open)
            self._open, self._room = [], limits.LOG_BATCH_CHARS

    def _start_sending(self) -> None:
        self._idle, self._progress_at = False, time.monotonic()
        self._wake.put(True)
        if self._sender is None:
            self._sender = threading.Thread(target=self._send_forever, name="tracker-logs", daemon=True)
            try:
                self._sender.start()
            except RuntimeError:  # From Python 3.12 on, no thread starts at interpreter exit.
                self._sender = None
                self._send_all()

    def _send_forever(self) -> None:
        while self._wake.get():
            self._send_all()

    def _send_all(self) -> None:
        while True:
            with self._lock:
                if not self._sealed:
                    self._seal()
                if not self._sealed:
                    self._idle = True
                    return
                lines = self._sealed[0]
            delivered = self._send(self._batch(lines))
            with self._lock:
                self._finish(lines, delivered)

    def _finish(self, lines: list[Line], delivered: bool) -> None:
        if self._sealed and self._sealed[0] is lines:
            self._sealed.popleft()
            if not delivered:
                self._spilled = True
                write_locally(lines, self._first_rank)
            self._done += 1
            self._progress_at = time.monotonic()
            self._changed.notify_all()

    def _batch(self, lines: list[Line]) -> pb.LogBatch:
        messages, times, levels, seats, fields = zip(*lines, strict=True)
        batch = pb.LogBatch(incarnation=self._link.join.incarnation, number=self._done + 1, levels=bytes(levels))
        batch.times.extend(times)
        batch.seats.extend(seats if any(seats) else ())
        try:
            batch.messages.extend(messages)
        except ValueError:
            batch.messages[:] = [encodable(message) for message in messages]
        if any(fields):
            batch.fields.update({index: text for index, text in enumerate(fields) if text})
        return batch

    def _send(self, batch: pb.LogBatch) -> bool:
        link = self._link
        while link.connection and not (link.closed.is_set() or link.lost):
            try:
                link.connection.call("Log", batch, pb.Empty)
                return True
            except grpc.RpcError as error:
                if error.code() in _FINAL:
                    break
            except ValueError:  # The link has just replaced this channel.
                pass
            link.closed.wait(0.02)
        return False
