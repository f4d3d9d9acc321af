"""A process's output as lines. Of a progress bar drawn with carriage returns, one frame a second is kept at most."""

import asyncio
import codecs
import contextlib
import fcntl
import math
import os
import re
import struct
import termios
from collections.abc import Callable

from tracker.agent.system.loop import Loop
from tracker_proto import limits

_FRAME_SECONDS = 1.0
_UP = "\x1b[A"
_BACK_DOWN = re.compile(r"(?<=\x1b\[A)\n+")  # tqdm goes down a line for each frame of an inner bar, and up again.
_READ_BYTES = 64 * limits.KIB
_FULL_SECONDS = 0.02
_RECHECK_SECONDS = 0.2


class LineSplitter:
    def __init__(self, longest_frame_gap: float = 0) -> None:
        """The gaps between frames double up to `longest_frame_gap`. A bar's last frame is always kept."""
        self._frame_gap, self._longest_frame_gap = _FRAME_SECONDS, max(longest_frame_gap, _FRAME_SECONDS)
        self._decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
        self._text = ""  # What a terminal would show of the unfinished line.
        self._cut = 0
        self._returned = False  # A carriage return came last, so any text starts a new frame.
        self._is_bar = False
        self._shown: str | None = None
        self._next_frame_at = -math.inf

    @property
    def holds_frame(self) -> bool:
        """A progress bar has a frame that has not been given out."""
        return self._is_bar and bool(self._text.replace(_UP, "").strip()) and self._line() != self._shown

    @property
    def frame(self) -> str:
        return self._text if self._is_bar else ""

    @property
    def unfinished(self) -> str:
        """The start of a line that is no progress bar."""
        return "" if self._is_bar else self._text

    def feed(self, data: bytes, now: float) -> list[str]:
        decoded = _escaped(self._decoder.decode(data))
        if self._text.endswith(_UP) and decoded.startswith("\n"):
            decoded = "\r" + decoded.lstrip("\n")
        if _UP in decoded:
            decoded = _BACK_DOWN.sub("\r", decoded)
        *whole, rest = decoded.split("\n")
        is_plain = "\r" not in decoded and len(decoded) <= limits.LOG_LINE_CHARS
        drawn = 1 if is_plain else len(whole)  # The first may end a line that began earlier.
        lines = []
        for text in whole[:drawn]:
            self._draw(text)
            lines += self._take_line()
        lines += whole[drawn:]
        self._draw(rest)
        if now >= self._next_frame_at and self.holds_frame:
            self._next_frame_at, self._shown = now + self._frame_gap, self._line()
            self._frame_gap = min(2 * self._frame_gap, self._longest_frame_gap)
            lines.append(self._shown)
        return lines

    def finish(self) -> list[str]:
        self._draw(_escaped(self._decoder.decode(b"", final=True)))
        return self._take_line() if self._text else []

    def _draw(self, text: str) -> None:
        _, mark, frame = text.rstrip("\r").rpartition("\r")
        if frame and (mark or self._returned):
            self._text, self._cut = "", 0
        room = limits.LOG_LINE_CHARS - len(self._text)
        self._text += frame[:room]
        self._cut += max(len(frame) - room, 0)
        if text:
            self._returned = text.endswith("\r")
            self._is_bar |= bool(mark) or self._returned

    def _line(self) -> str:
        return f"{self._text}… [{self._cut:,} characters cut]" if self._cut else self._text

    def _take_line(self) -> list[str]:
        line, shown = self._line(), self._shown
        self._text, self._cut, self._returned, self._is_bar, self._shown = "", 0, False, False, None
        return [] if line == shown else [line]


def _escaped(text: str) -> str:
    r"""Shows each byte that was not UTF-8 as `\xff`. Decoding with `backslashreplace` is the same, and far slower."""
    if text.isascii():
        return text
    parts = (part.encode(errors="backslashreplace").replace(rb"\udc", rb"\x").decode() for part in text.split(r"\udc"))
    return r"\udc".join(parts)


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
        self.catch_up()
        if (text := self._splitter.unfinished) and self._is_prompt(text):
            self.end_line()
        self._feed(b"")
