"""A child's output as log lines. Of a progress bar drawn with carriage returns, one frame a second is kept."""

import codecs
import math

from tracker_proto import limits

_FRAME_SECONDS = 1.0


class LineSplitter:
    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
        self._text = ""  # What a terminal would show of the unfinished line.
        self._cut = 0
        self._returned = False  # A carriage return came last, so any text starts a new frame.
        self._is_bar = False
        self._shown: str | None = None
        self._next_frame_at = -math.inf

    @property
    def holds_frame(self) -> bool:
        """A progress bar has a frame that has not been given out."""
        return self._is_bar and bool(self._text.strip()) and self._line() != self._shown

    @property
    def unfinished(self) -> str:
        """The start of a line that is no progress bar."""
        return "" if self._is_bar else self._text

    def feed(self, data: bytes, now: float) -> list[str]:
        decoded = self._decoder.decode(data)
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
            self._next_frame_at, self._shown = now + _FRAME_SECONDS, self._line()
            lines.append(self._shown)
        return lines

    def finish(self) -> list[str]:
        self._draw(self._decoder.decode(b"", final=True))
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
