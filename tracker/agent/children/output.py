"""A child's lines on their way to the outbox, which gets them without secrets. Watchers get them as they were."""

import collections
import contextlib
import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from tracker.agent.children.postmortem import NativeErrors
from tracker.agent.system.loop import Loop
from tracker.agent.system.pipes import PipeReader
from tracker.agent.system.process import Process
from tracker_proto import limits
from worker._client.outbox import STREAM_SHIFT, Line, Outbox
from worker._common import console
from worker._common.text import LEVEL_NUMBERS, QUIET, cut

_INFO = LEVEL_NUMBERS["info"]
_UNREAD_LINES = 1000
_WATCHED_CHARS = 64 * limits.KIB
_LONGEST_FRAME_GAP = 30.0  # In a file, a frame a second from every rank would bury all else.


class ChildOutput:
    """One child's stdout and stderr."""

    def __init__(
        self,
        loop: Loop,
        process: Process,
        seat: int,
        outbox: Outbox,
        is_quiet: Callable[[int], bool],
        on_data: Callable[[int, str], None],
        is_prompt: Callable[[str], bool],
    ) -> None:
        """`on_data` gets the number of new bytes, and the last whole line among them."""
        self.recent: collections.deque[Line] = collections.deque(maxlen=limits.LAST_LINES)
        self.native = NativeErrors()
        self._unread: collections.deque[str] = collections.deque(maxlen=_UNREAD_LINES)
        self._unread_times: collections.deque[float] = collections.deque(maxlen=_UNREAD_LINES)
        self._bytes_told = 0
        self._may_be_held = True
        self._in_long_line: set[int] = set()  # The streams whose latest line goes on.
        self._seat = seat
        self._outbox = outbox
        self._on_data = on_data
        self._readers = []
        frame_gap = 0 if os.isatty(1) else _LONGEST_FRAME_GAP
        for stream, pipe in enumerate(process.outputs, 1):
            flags = stream | QUIET if is_quiet(stream) else stream
            level = _INFO | flags << STREAM_SHIFT
            self._readers.append(
                PipeReader(loop, pipe, partial(self._put, stream, level), self._is_full, is_prompt, frame_gap)
            )

    def take_lines(self) -> list[tuple[str, float]]:
        """The latest lines since the last call, and then any new frame of a bar. Each comes with its age."""
        now = time.time()
        lines = [(line, now - at) for line, at in zip(self._unread, self._unread_times, strict=True)]
        self._unread.clear()
        self._unread_times.clear()
        return lines + [frame for reader in self._readers if (frame := reader.take_frame())]

    def catch_up(self, *, ends_line: bool = False) -> None:
        for reader in self._readers:
            reader.catch_up()
            if ends_line:
                reader.end_line()

    def learn_secrets(self, pid: int) -> None:
        """A wrapper may give its script variables and arguments that the launcher has never seen."""
        with contextlib.suppress(OSError):
            command, entries = (
                os.fsdecode(Path(f"/proc/{pid}/{name}").read_bytes()).split("\0") for name in ("cmdline", "environ")
            )
            self._outbox.privacy.add_program(self._seat, command, dict(entry.partition("=")[::2] for entry in entries))

    def ignore_holds(self) -> None:
        """A rank that has only its grace to save in must not spend it waiting for the console."""
        self._may_be_held = False

    def hand_over(self) -> dict[int, int]:
        """Stops reading. Returns the pipes that something still writes to, by their streams."""
        pipes = {stream: reader.hand_over() for stream, reader in enumerate(self._readers, 1)}
        return {stream: pipe for stream, pipe in pipes.items() if pipe is not None}

    def close(self) -> None:
        for reader in self._readers:
            reader.close()

    def _is_full(self) -> bool:
        outbox = self._outbox
        return (outbox.is_held and self._may_be_held) or (outbox.is_full and not outbox.is_stalled) or console.is_full()

    def _put(self, stream: int, level: int, lines: list[str]) -> None:
        if stream > 1 and self._readers[0].is_held_back:
            self._readers[0].catch_up()  # An error must not overtake the output that was waiting for room before it.
        now = time.time()
        self._outbox.put_printed(self._hidden(stream, lines) if lines else lines, now, level, self._seat)
        if lines and len(lines[0]) > _WATCHED_CHARS:  # Any other has come within one read.
            lines = [cut(line, _WATCHED_CHARS) for line in lines]
        telling = self.native.read(lines) if stream == len(self._readers) else lines
        earlier, self._bytes_told = self._bytes_told, sum(reader.bytes_read for reader in self._readers)
        self._on_data(self._bytes_told - earlier, lines[-1] if lines else "")
        self._unread.extend(latest := lines[-_UNREAD_LINES:])
        self._unread_times.extend([now] * len(latest))
        self.recent.extend([(line, now, level, self._seat, "") for line in telling[-limits.LAST_LINES :]])

    def _hidden(self, stream: int, lines: list[str]) -> list[str]:
        """A line that is too long comes in pieces, which may part a secret. Only a read's first line can be so long."""
        hider = self._outbox.privacy.hider(self._seat)
        goes_on, is_long = stream in self._in_long_line, len(lines[0]) >= limits.LOG_LINE_CHARS
        if not (goes_on or is_long):
            return hider.lines(lines)
        if is_long:
            self._in_long_line.add(stream)
            pieces, rest = lines[:2], lines[2:]
        else:
            self._in_long_line.discard(stream)
            pieces, rest = lines[:1], lines[1:]
        return [hider.piece(piece, follows_cut=True, ends_in_cut=is_long) for piece in pieces] + hider.lines(rest)
