"""One child's stdout and stderr, on their way to the outbox."""

import asyncio
import collections
import contextlib
import fcntl
import os
import struct
import termios
import time
from collections.abc import Callable

from tracker.agent.lines import LineSplitter
from tracker.agent.loop import Loop
from tracker_proto import limits
from worker._client.outbox import Line, Outbox
from worker._common import console
from worker._common.text import LEVEL_NUMBERS

_INFO = LEVEL_NUMBERS["info"]
_READ_BYTES = 64 * limits.KIB
_FULL_SECONDS = 0.02
_FRAME_SECONDS = 0.2


class Output:
    def __init__(self, loop: Loop, pipe: int, seat: int, outbox: Outbox, on_data: Callable[[], None]) -> None:
        self._on_data = on_data
        self.is_open = True
        self.recent: collections.deque[Line] = collections.deque(maxlen=limits.LAST_LINES)
        self._loop = loop
        self._pipe = pipe
        self._seat = seat
        self._outbox = outbox
        self._splitter = LineSplitter()
        self._frame_timer: asyncio.TimerHandle | None = None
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
        if (self._outbox.is_full and not self._outbox.is_stalled) or console.is_full():
            self._loop.events.remove_reader(self._pipe)  # The pipe fills, and holds the child back.
            self._loop.events.call_later(_FULL_SECONDS, self._listen)
            return
        with contextlib.suppress(BlockingIOError):
            if data := os.read(self._pipe, _READ_BYTES):
                self._on_data()
                self._feed(data)
            else:
                self.close()

    def _feed(self, data: bytes) -> None:
        self._put(self._splitter.feed(data, time.monotonic()))
        if self._splitter.holds_frame and not self._frame_timer:
            self._frame_timer = self._loop.events.call_later(_FRAME_SECONDS, self._show_frame)

    def _show_frame(self) -> None:
        self._frame_timer = None
        self._feed(b"")

    def _put(self, lines: list[str]) -> None:
        for line in lines:
            self._outbox.put(line, _INFO, "", self._seat, wait=False)
        now = time.time()
        self.recent.extend((line, now, _INFO, self._seat, "") for line in lines[-limits.LAST_LINES :])
