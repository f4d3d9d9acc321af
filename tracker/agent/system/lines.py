"""From bytes to lines, with no I/O and no clock. Nothing is dropped but the frames of a bar that redraws itself.

A frame is the text between two carriage returns. A bar shows itself in two ways: its line begins with a return, as
tqdm's do, and its frames have the same words. One sign is enough only in a line of many frames. Of a bar's frames,
one a second is kept at most, and the last.
"""

import codecs
import math
import re

from tracker_proto import limits

_FRAME_SECONDS = 1.0
_LONGEST_FRAME = 64 * limits.KIB
_FEW_FRAMES = 3
_UP = "\x1b[A"
_BACK_DOWN = re.compile(r"(?<=\x1b\[A)\n+")  # tqdm goes down a line for each frame of an inner bar, and up again.
_WORDS = re.compile(r"[^\W\d_]{3,}|%|(?<=\d)/(?=\d)")  # Units, such as s and ms, come and go.
_COUNTER = re.compile(r"[\d.]+(%|/\d+)")


class LineSplitter:
    def __init__(self, longest_frame_gap: float = 0) -> None:
        """The gaps between frames double up to `longest_frame_gap`."""
        self._frame_gap, self._longest_frame_gap = _FRAME_SECONDS, max(longest_frame_gap, _FRAME_SECONDS)
        self._decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
        self._next_frame_at = -math.inf
        self._is_bar = False
        self._returned_at = math.inf  # When the unfinished line was first seen to have a return.
        self._frames = 0
        self._kept: list[tuple[str, bool]] = []  # Its earlier frames, each with whether it may yet prove a bar's.
        self._last = ""  # Its latest whole frame.
        self._parts: list[str] = []  # What has come since.
        self._kept_chars = self._part_chars = 0
        self._shown: str | None = None

    @property
    def holds_frame(self) -> bool:
        """The unfinished line has a frame that has not been given out."""
        return bool((frame := self.frame).replace(_UP, "").strip()) and frame != self._shown

    @property
    def frame(self) -> str:
        """What a terminal would show of an unfinished line that has had a return."""
        has_frames = (self._is_bar or self._last) and self._part_chars <= _LONGEST_FRAME
        return "".join(self._parts) or self._last if has_frames else ""

    @property
    def unfinished(self) -> str:
        """The latest text of a line that has had none."""
        return self._parts[-1] if self._parts and not (self._is_bar or self._last) else ""

    def feed(self, data: bytes, now: float) -> list[str]:
        decoded = _escaped(self._decoder.decode(data))
        if decoded.startswith("\n") and "".join(self._parts[-len(_UP) :]).endswith(_UP):
            decoded = "\r" + decoded.lstrip("\n")
        if _UP in decoded:
            decoded = _BACK_DOWN.sub("\r", decoded)
        *whole, rest = decoded.split("\n")
        drawn = len(whole) if "\r" in decoded else 1  # The first may end a line that began earlier.
        lines = []
        for text in whole[:drawn]:
            self._draw(text)
            lines += self._take_line()
        lines += whole[drawn:]
        self._draw(rest)
        if self._kept_chars + len(self._last) + self._part_chars >= limits.LOG_LINE_CHARS:
            return lines + self._take_line()
        return lines + self._take_frame(now) if self.holds_frame else lines

    def finish(self) -> list[str]:
        self._draw(_escaped(self._decoder.decode(b"", final=True)))
        return self._take_line() if self._parts or self._last else []

    def _draw(self, text: str) -> None:
        *ended, rest = text.split("\r")
        for part in ended:
            self._end_frame(part)
        if rest:
            self._parts.append(rest)
            self._part_chars += len(rest)

    def _end_frame(self, part: str) -> None:
        frame, last = "".join([*self._parts, part]), self._last
        self._parts, self._part_chars = [], 0
        if not frame:
            self._is_bar |= not last
            return
        self._last, self._frames = frame, self._frames + 1
        if self._frames == _FEW_FRAMES + 1:
            self._kept = [(text, False) for text, is_in_doubt in self._kept if not is_in_doubt]
        if last in ("", self._shown):
            return
        is_long = self._frames > _FEW_FRAMES
        signs = [self._is_bar, _is_like(last, frame)]
        if not (all(signs) or (any(signs) and is_long)):
            self._kept.append((last, any(signs)))
            self._kept_chars += len(last) + 1

    def _take_frame(self, now: float) -> list[str]:
        """A line that may be no bar first gets time to end."""
        self._returned_at = min(self._returned_at, now)
        if now < self._next_frame_at or not (self._is_bar or now - self._returned_at >= _FRAME_SECONDS):
            return []
        self._next_frame_at = now + self._frame_gap
        self._frame_gap = min(2 * self._frame_gap, self._longest_frame_gap)
        lines = ["\r".join(text for text, _ in self._kept)] if self._kept else []
        if self._parts and self._last not in ("", self._shown) and not self._is_bar:
            lines.append(self._last)  # It is not known yet whether the next frame redraws it.
            self._last = ""
        else:
            lines.append(self.frame)
        self._kept, self._kept_chars, self._shown = [], 0, self.frame or None
        return lines

    def _take_line(self) -> list[str]:
        if self._parts:
            self._end_frame("")
        frames = [*(text for text, _ in self._kept), *([] if self._last == self._shown else [self._last])]
        self._kept, self._last, self._kept_chars, self._shown = [], "", 0, None
        self._is_bar, self._returned_at, self._frames = False, math.inf, 0
        line, longest = "\r".join(frames), limits.LOG_LINE_CHARS
        return [line[start : start + longest] for start in range(0, len(line) or len(frames), longest)]


def _is_like(frame: str, following: str) -> bool:
    """Rows of a table can have the same words too, but are not written for people, with spaces."""
    if max(len(frame), len(following)) > _LONGEST_FRAME or not (" " in frame or _COUNTER.fullmatch(frame)):
        return False
    return _WORDS.findall(frame) == _WORDS.findall(following) != []


def _escaped(text: str) -> str:
    r"""Shows each byte that was not UTF-8 as `\xff`. Decoding with `backslashreplace` is the same, and far slower."""
    if text.isascii():
        return text
    parts = (part.encode(errors="backslashreplace").replace(rb"\udc", rb"\x").decode() for part in text.split(r"\udc"))
    return r"\udc".join(parts)
