"""One connection to the launcher, for one wait and the session that may follow it.

We send JSON, as on any channel. The launcher sends lines, whose first byte says what they are.
"""

from __future__ import annotations

import _thread
import os
from _queue import Empty, SimpleQueue

from ..channel import Channel

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

OPEN, INTERRUPT, LINE, CANCEL, END_OF_INPUT, COMPLETE = b"o", b"i", b"l", b"c", b"e", b"t"
POLL_SECONDS = 0.02
OUTPUT_CHARS = 1024 * 1024
"""Between two prompts. That also bounds what can queue up on the way to the operator."""
_PIECE_CHARS, _PROMPT_CHARS = 32 * 1024, 16
_dialling: dict[int, _thread.LockType] = {}  # By pid. Two threads must not choose the same descriptor.


class Closed(BaseException):
    """It ends pdb's loop wherever that is. A mere end of input would not, as in the middle of `commands`."""


class LauncherLine:
    def __init__(self, hello: dict[str, Any]) -> None:
        """Raises OSError."""
        with _dialling.setdefault(os.getpid(), _thread.allocate_lock()):
            self._channel = Channel(os.environ["TRACKER_DEBUGGER"])
        self.is_prompting = False
        self._pid = os.getpid()
        self._is_closed = False
        self._unread = b""
        self._replies: SimpleQueue[bytes] = SimpleQueue()
        self._room = OUTPUT_CHARS
        self._last_write = ""
        self._channel.send({"seat": os.environ.get("TRACKER_SEAT"), "pid": self._pid, **hello})

    @property
    def is_closed(self) -> bool:
        """A forked child has no part in its parent's session."""
        return self._is_closed or self._pid != os.getpid()

    def await_session(self) -> bool:
        """False if the launcher lets the thread go on without one."""
        while (lines := self._receive(None)) is not None:
            if lines:
                return lines == [OPEN]
        return False

    def listen(self, on_interrupt: Callable[[], None], on_idle: Callable[[], None]) -> None:
        """Until it is closed. It needs a thread of its own, since Ctrl-C comes while a command runs."""
        try:
            while not self._is_closed and (lines := self._receive(POLL_SECONDS)) is not None:
                for line in lines:
                    if line != INTERRUPT:
                        self._replies.put(line)
                    elif not self.is_prompting:
                        on_interrupt()
                on_idle()
        finally:
            self.hang_up()

    def close(self) -> None:
        """From any thread. The one that listens then hangs up."""
        self._is_closed = True

    def hang_up(self) -> None:
        self._is_closed = True
        self._channel.close()

    def write(self, text: str) -> None:
        shown, had_room = text[: max(self._room, 0)], self._room >= 0
        self._room, self._last_write = self._room - len(text), text[-_PROMPT_CHARS - 1 :]
        for start in range(0, len(shown), _PIECE_CHARS):
            self._send({"output": shown[start : start + _PIECE_CHARS]})
        if had_room and self._room < 0:
            self._send({"is_cut": True})

    def readline(self, complete: Callable[[str], list[str]]) -> str:
        """Whatever has been written since the last line's end is the prompt. Raises Closed or KeyboardInterrupt."""
        if self._room < 0 and len(self._last_write) <= _PROMPT_CHARS:
            self._send({"output": self._last_write})
        self._room, self.is_prompting = OUTPUT_CHARS, True
        try:
            self._send({"asks": True})
            while (reply := self._next_reply())[:1] == COMPLETE:
                self._send({"completions": complete(reply[1:].decode())})
        finally:
            self.is_prompting = False
        if reply == CANCEL:
            raise KeyboardInterrupt
        return "" if reply == END_OF_INPUT else reply[1:].decode() + "\n"

    def _next_reply(self) -> bytes:
        while not self.is_closed:
            try:
                return self._replies.get(timeout=POLL_SECONDS)
            except Empty:
                pass
        raise Closed

    def _send(self, message: dict[str, Any]) -> None:
        if not self.is_closed:
            self._channel.send(message)

    def _receive(self, seconds: float | None) -> list[bytes] | None:
        if (data := self._channel.receive(seconds)) is None or not self._channel.is_ours:
            return None
        *lines, self._unread = (self._unread + data).split(b"\n")
        return lines
