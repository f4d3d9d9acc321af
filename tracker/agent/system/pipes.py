"""Reads a process's output, as lines."""

import asyncio
import contextlib
import fcntl
import os
import select
import struct
import termios
from collections.abc import Callable

from tracker.agent.system.lines import LineSplitter
from tracker.agent.system.loop import Loop
from tracker_proto import limits

_READ_BYTES = 64 * limits.KIB
_FULL_SECONDS = 0.02
_RECHECK_SECONDS = 0.2


class PipeReader:
    def __init__(
        self,
        loop: Loop,
        pipe: int,
        put: Callable[[list[str]], None],
        is_full: Callable[[], bool] = lambda: False,
        is_prompt: Callable[[str], bool] = lambda text: False,
        longest_frame_gap: float = 0,
    ) -> None:
        self.is_open = True
        self.is_held_back = False
        self.bytes_read = 0
        self._loop = loop
        self._pipe = pipe
        self._put = put
        self._is_full = is_full
        self._is_prompt = is_prompt
        self._splitter = LineSplitter(longest_frame_gap)
        self._fed_at: float | None = None
        self._timer: asyncio.TimerHandle | None = None
        os.set_blocking(pipe, False)
        self._listen()

    def catch_up(self) -> None:
        """Takes all that has been written so far, room or not. That is a pipeful at most, whoever goes on writing."""
        if self.is_open:
            (waiting,) = struct.unpack("i", fcntl.ioctl(self._pipe, termios.FIONREAD, bytes(4)))
            if waiting:
                self._feed(os.read(self._pipe, waiting))

    def take_frame(self) -> tuple[str, float] | None:
        """The frame that a bar shows and its age, if it has been drawn since the last call."""
        fed_at, self._fed_at = self._fed_at, None
        return (self._splitter.frame, self._loop.clock.now() - fed_at) if fed_at and self._splitter.frame else None

    def hand_over(self) -> int | None:
        """Stops reading. Returns the pipe for another reader to take, unless no writer is left."""
        poll = select.poll()
        poll.register(self._pipe, select.POLLHUP)
        pipe = os.dup(self._pipe) if self.is_open and not poll.poll(0) else None
        self.close()
        if pipe is not None:
            os.set_blocking(pipe, True)
        return pipe

    def end_line(self) -> None:
        self._put(self._splitter.finish())

    def close(self) -> None:
        if self.is_open:
            self.catch_up()
            self.end_line()
            self.is_open = False
            self._loop.events.remove_reader(self._pipe)
            os.close(self._pipe)
            self._loop.changed()

    def _listen(self) -> None:
        if self.is_open:
            self._loop.events.add_reader(self._pipe, self._read)

    def _read(self) -> None:
        self.is_held_back = self._is_full()
        if self.is_held_back:
            self._loop.events.remove_reader(self._pipe)  # The pipe fills, and holds the process back.
            self._loop.events.call_later(_FULL_SECONDS, self._listen)
            return
        with contextlib.suppress(BlockingIOError):
            if data := os.read(self._pipe, _READ_BYTES):
                self._feed(data)
            else:
                self.close()

    def _feed(self, data: bytes) -> None:
        self.bytes_read += len(data)
        lines = self._splitter.feed(data, now := self._loop.clock.now())
        self._fed_at = now if data else self._fed_at
        if data or lines:
            self._put(lines)
        if (self._splitter.holds_frame or self._splitter.unfinished) and not self._timer:
            self._timer = self._loop.events.call_later(_RECHECK_SECONDS, self._recheck)

    def _recheck(self) -> None:
        self._timer = None
        if not self.is_held_back:
            self.catch_up()
        if (text := self._splitter.unfinished) and not self.is_held_back and self._is_prompt(text):
            self.end_line()
        self._feed(b"")
