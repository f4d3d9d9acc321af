"""A process's output as lines, and a child's on their way to the outbox."""

import asyncio
import collections
import contextlib
import fcntl
import os
import struct
import termios
import time
from collections.abc import Callable
from functools import partial

from tracker.agent.lines import LineSplitter
from tracker.agent.loop import Loop
from tracker.agent.process import Process
from tracker_proto import limits
from worker._client.outbox import STREAM_SHIFT, Line, Outbox
from worker._common import console
from worker._common.text import LEVEL_NUMBERS, QUIET

_INFO = LEVEL_NUMBERS["info"]
_READ_BYTES = 64 * limits.KIB
_FULL_SECONDS = 0.02
_RECHECK_SECONDS = 0.2


class Lines:
    """Reads one pipe."""

    def __init__(
        self,
        loop: Loop,
        pipe: int,
        put: Callable[[list[str]], None],
        is_full: Callable[[], bool] = lambda: False,
        is_prompt: Callable[[str], bool] = lambda text: False,
    ) -> None:
        self.is_open = True
        self._loop = loop
        self._pipe = pipe
        self._put = put
        self._is_full = is_full
        self._is_prompt = is_prompt
        self._splitter = LineSplitter()
        self._timer: asyncio.TimerHandle | None = None
        os.set_blocking(pipe, False)
        self._listen()

    def catch_up(self) -> None:
        """Takes all that has been written so far, room or not. That is a pipeful at most, whoever goes on writing."""
        if self.is_open:
            (waiting,) = struct.unpack("i", fcntl.ioctl(self._pipe, termios.FIONREAD, bytes(4)))
            if waiting:
                self._feed(os.read(self._pipe, waiting))

    def end_line(self) -> None:
        self._put(self._splitter.finish())

    def close(self) -> None:
        if self.is_open:
            self.catch_up()
            self.end_line()
            self.is_open = False
            self._loop.events.remove_reader(self._pipe)
            os.close(self._pipe)
            self._loop.wake()

    def _listen(self) -> None:
        if self.is_open:
            self._loop.events.add_reader(self._pipe, self._read)

    def _read(self) -> None:
        if self._is_full():
            self._loop.events.remove_reader(self._pipe)  # The pipe fills, and holds the process back.
            self._loop.events.call_later(_FULL_SECONDS, self._listen)
            return
        with contextlib.suppress(BlockingIOError):
            if data := os.read(self._pipe, _READ_BYTES):
                self._feed(data)
            else:
                self.close()

    def _feed(self, data: bytes) -> None:
        lines = self._splitter.feed(data, time.monotonic())
        if data or lines:
            self._put(lines)
        if (self._splitter.holds_frame or self._splitter.unfinished) and not self._timer:
            self._timer = self._loop.events.call_later(_RECHECK_SECONDS, self._recheck)

    def _recheck(self) -> None:
        self._timer = None
        self.catch_up()
        if (text := self._splitter.unfinished) and self._is_prompt(text):
            self.end_line()
        self._feed(b"")


class Output:
    """One child's stdout and stderr."""

    def __init__(
        self,
        loop: Loop,
        process: Process,
        seat: int,
        outbox: Outbox,
        is_quiet: Callable[[int], bool],
        on_data: Callable[[], None],
        is_prompt: Callable[[str], bool],
    ) -> None:
        self.recent: collections.deque[Line] = collections.deque(maxlen=limits.LAST_LINES)
        self._seat = seat
        self._outbox = outbox
        self._on_data = on_data
        self._readers = []
        for stream, pipe in enumerate(process.outputs, 1):
            level = _INFO | (stream | QUIET * is_quiet(stream)) << STREAM_SHIFT
            self._readers.append(Lines(loop, pipe, partial(self._put, level), self._is_full, is_prompt))

    @property
    def is_open(self) -> bool:
        return any(reader.is_open for reader in self._readers)

    def catch_up(self, *, ends_line: bool = False) -> None:
        for reader in self._readers:
            reader.catch_up()
            if ends_line:
                reader.end_line()

    def close(self) -> None:
        for reader in self._readers:
            reader.close()

    def _is_full(self) -> bool:
        return (self._outbox.is_full and not self._outbox.is_stalled) or console.is_full()

    def _put(self, level: int, lines: list[str]) -> None:
        self._on_data()
        now = time.time()
        dated = [(line, now, level, self._seat, "") for line in lines]
        self._outbox.put_all(dated)
        self.recent.extend(dated[-limits.LAST_LINES :])
