"""The operator's end of a debugger's session: the prompt, with line editing and Ctrl-C."""

import contextlib
import queue
import re
import signal
import sys
import threading
import time
from types import FrameType
from typing import Any

from tracker.signals import Signalled
from tracker_proto import limits
from tracker_proto.errors import TrackerError
from tracker_proto.v1.debug_pb2 import Shown, Typed
from worker._client.transport import CallError, Stream
from worker._common import console
from worker._common.reports import rejected
from worker._common.text import encodable, inert
from worker._common.threads import Background, take
from worker._probe.debugger.commands import BETWEEN_WORDS

_WAKE = signal.SIGUSR1
_WAKE_SECONDS = 0.2
_WITH_OTHERS = re.compile(r"\s*c(?:ont(?:inue)?)?\s+(all|others)\s*", re.IGNORECASE)


class _Over(BaseException):
    """The session has ended while we waited for the operator."""


def converse(stream: Stream) -> None:
    """Returns when the session has ended. Raises TrackerError or CallError."""
    with contextlib.closing(stream):
        _Prompt(stream).run()


class _Prompt:
    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._turns: queue.SimpleQueue[Shown | BaseException] = queue.SimpleQueue()
        self._unsent: queue.SimpleQueue[Typed] = queue.SimpleQueue()
        self._is_terminal = bool(sys.stdin and sys.stdin.isatty())
        self._readline: Any = None
        self._prompt: str | None = None
        """The one at which the operator is typing."""
        self._is_open = self._is_over = False
        self._interrupts = 0
        self._matches: list[str] = []
        self._printing = threading.Lock()

    def run(self) -> None:
        signal.signal(_WAKE, self._hear_wake)
        if self._is_terminal:
            signal.signal(signal.SIGINT, self._hear_ctrl_c)
            self._edit_lines()
        Background("debug", self._read, self._end).start()
        Background("debug", self._write, self._end).start()
        while isinstance(turn := take(self._turns), Shown) and turn.HasField("prompt"):
            self._is_open, self._interrupts = True, 0
            with contextlib.suppress(_Over):
                self._send(self._reply_to(inert(turn.prompt)))
        if isinstance(turn, CallError) and turn.refusal:
            raise rejected(turn.refusal, str(turn))
        if isinstance(turn, BaseException):
            raise turn
        if turn.HasField("refusal"):
            raise TrackerError(inert(turn.refusal))
        console.say(inert(turn.ended))

    def _reply_to(self, prompt: str) -> Typed:
        while True:
            try:
                line = self._input(prompt)
            except KeyboardInterrupt:
                print()
                return Typed(cancel=True)
            except EOFError:
                if not self._is_terminal:
                    return Typed(leave=True)
                print()
                return Typed(end_of_input=True)
            if len(line.encode()) > limits.DEBUG_LINE_BYTES:
                self._print(f"*** A command may have {limits.DEBUG_LINE_BYTES:,} bytes")
            elif with_others := _WITH_OTHERS.fullmatch(line):
                self._send(Typed(release=Typed.Release()))
                if with_others[1].lower() == "all":
                    return Typed(line="continue")
            else:
                return Typed(line=line)

    def _input(self, prompt: str) -> str:
        """What comes from a file is echoed, so that the output reads as a terminal's would."""
        try:
            self._prompt = prompt
            if self._is_terminal:
                return encodable(input(prompt))
            data = sys.stdin.buffer.readline() if sys.stdin else b""
        finally:
            self._prompt = None
        if not data:
            raise EOFError
        line = data.decode("utf-8-sig", "replace").rstrip("\r\n")
        self._print(prompt + line)
        return line

    def _send(self, typed: Typed) -> None:
        """A signal's handler may call it, and the stream takes a lock."""
        self._unsent.put(typed)

    def _edit_lines(self) -> None:
        with contextlib.suppress(ImportError):
            import readline

            self._readline = readline
            readline.set_completer(self._complete)
            readline.set_completer_delims(BETWEEN_WORDS)
            readline.parse_and_bind("bind ^I rl_complete" if "libedit" in (readline.__doc__ or "") else "tab: complete")

    def _complete(self, word: str, index: int) -> str | None:
        if index == 0:
            line = encodable(self._readline.get_line_buffer()[: self._readline.get_endidx()])
            self._matches = [] if line.strip() else ["    "]
            if line.strip() and len(line.encode()) <= limits.DEBUG_LINE_BYTES:
                self._matches = self._ask_for_completions(line)
        return self._matches[index] if index < len(self._matches) else None

    def _ask_for_completions(self, line: str) -> list[str]:
        prompt, self._prompt = self._prompt, None  # readline would swallow what a signal's handler raises here.
        self._send(Typed(complete=line))
        answer, self._prompt = take(self._turns), prompt
        if isinstance(answer, Shown) and answer.HasField("completions"):
            return [inert(word) for word in answer.completions.splitlines()]
        self._turns.put(answer)
        return []

    def _hear_ctrl_c(self, number: int, frame: FrameType | None) -> None:
        if self._prompt is not None or not self._is_open:
            raise KeyboardInterrupt if self._is_open else Signalled(number)
        self._send(Typed(interrupt=True))
        self._interrupts += 1
        if self._interrupts == 2:
            console.say("native code cannot be interrupted; Ctrl-\\ ends the session")

    def _hear_wake(self, number: int, frame: FrameType | None) -> None:
        if self._is_over and self._prompt is not None:
            self._prompt = None
            if self._is_terminal:
                print()
            raise _Over

    # ---- On the other threads ----

    def _write(self) -> None:
        while True:
            self._stream.send(self._unsent.get().SerializeToString())

    def _read(self) -> None:
        for shown in map(Shown.FromString, self._stream.replies):
            match shown.WhichOneof("kind"):
                case "output":
                    self._print(shown.output.removesuffix("\n"))
                case "note":
                    self._print(f"tracker: {shown.note}", is_ours=True)
                case "prompt" | "completions":
                    self._turns.put(shown)
                case _:
                    self._end(shown)
        self._end(CallError("UNAVAILABLE", "it has ended the session"))

    def _print(self, text: str, is_ours: bool = False) -> None:
        """Above whatever the operator is typing."""
        prompt = self._prompt if self._readline and sys.stdout.isatty() else None
        lines = "".join(f"{inert(line)}\n" for line in text.replace("\r\n", "\n").split("\n"))
        with self._printing:
            if prompt is None:
                print(lines, end="", file=sys.stderr if is_ours else sys.stdout, flush=True)
            else:
                print(f"\r\x1b[K{lines}{prompt}{self._readline.get_line_buffer()}", end="", flush=True)

    def _end(self, last: Shown | BaseException) -> None:
        """It never returns. Only a signal ends the main thread's wait for a line, and one may come too soon."""
        self._turns.put(last)
        self._is_over = True
        while True:
            time.sleep(_WAKE_SECONDS)
            signal.pthread_kill(threading.main_thread().ident or 0, _WAKE)
