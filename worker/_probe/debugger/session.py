"""One operator's time with this process. Whichever thread has the turn sits at pdb's prompt.

That is the debugged thread itself, once it has stopped. While it is blocked in native code, a thread of ours walks its
frames instead. It is still stopped at its next line, should the call return, and a step hands the turn over to it.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _thread
import sys
from time import monotonic, sleep

from ..frames import frames_of
from ..waits import is_users
from .commands import debugger_class
from .line import POLL_SECONDS, Closed, LauncherLine

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType
    from typing import Any

SIGNAL = _signal.SIGRTMAX - 3 if hasattr(_signal, "SIGRTMAX") else _signal.SIGINFO
"""Its handler is how we get to run on the main thread. SIGINT stays the script's."""
_OWN_LINE_SECONDS = 1.0  # Then a library's line will do. Stopping there is worse: the library may hold a lock.
_BLOCKED_SECONDS = 1.5
_STREAMS = ("stdin", "stdout", "stderr")
# `interact` sets these, and they would make the script pass for a shell, or change the exception that has ended it.
_MARKS = ("ps1", "ps2", "last_exc", "last_type", "last_value", "last_traceback")
_NEVER = float("inf")
_BLOCKED = (
    "The rank is blocked in native code, so it cannot stop. Its frames can be walked and read, and a step waits for "
    "the call to return.\n"
)


class _ScriptsSignals:
    """A stopped rank runs no handlers until it goes on. pdb would swallow what they raise, KeyboardInterrupt too."""

    def __init__(self) -> None:
        self._handlers: dict[int, Any] = {}
        self._due: dict[int, Any] = {}

    def put_off(self) -> None:
        for number in _signal.valid_signals() - {SIGNAL}:
            if callable(_signal.getsignal(number)):
                self._handlers[number] = _signal.signal(number, self._note)

    def restore(self) -> None:
        for number in list(self._handlers):
            if _signal.getsignal(number) == self._note:
                _signal.signal(number, self._handlers[number])
            del self._handlers[number]

    def deliver(self, frame: FrameType | None) -> None:
        while self._due:
            number, handler = self._due.popitem()
            handler(number, frame)

    def _note(self, number: int, frame: FrameType | None) -> None:
        self._due[number] = self._handlers.get(number, lambda number, frame: None)


class _PromptStream:
    """Stands in for stdin, stdout or stderr at the prompt. The script's other threads still get the real one."""

    def __init__(self, real: Any, session: PdbSession) -> None:
        self.real = real
        self._session = session

    def write(self, text: str) -> Any:
        if not self._session.is_at_prompt():
            return self.real.write(text)
        self._session.line.write(text)
        return len(text)

    def readline(self, *size: int) -> Any:
        return self._session.read_command() if self._session.is_at_prompt() else self.real.readline(*size)

    def fileno(self) -> Any:
        if self._session.is_at_prompt():  # Or `input` would turn to the rank's own terminal.
            raise OSError("the debugger's streams have no descriptor")
        return self.real.fileno()

    def isatty(self) -> Any:
        return not self._session.is_at_prompt() and self.real.isatty()

    def flush(self) -> None:
        if not self._session.is_at_prompt():
            self.real.flush()

    def close(self) -> None:
        """`exit()` closes stdin."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)


class PdbSession:
    def __init__(self, line: LauncherLine, thread: int, main_thread: int) -> None:
        """`thread` is the one to debug."""
        self.line = line
        self.thread = thread
        self._main_thread = main_thread
        self._turn = _thread.allocate_lock()
        self._prompter = 0
        self._signals = _ScriptsSignals()
        self._streams = [_PromptStream(getattr(sys, name), self) for name in _STREAMS]
        stdin, stdout, _ = self._streams
        self._debugger = debugger = debugger_class()(stdin, stdout, line.close, self._evaluate)
        self._dispatch, self._interact = debugger.trace_dispatch, debugger.interaction
        vars(debugger).update(trace_dispatch=self._trace, interaction=self._prompt)
        self._earlier_trace: Any = None
        self._is_tracing = self._is_wanted = self._is_pausing = self._runs_on = False
        self._any_line_from = _NEVER
        self._evaluating = _thread.allocate_lock()  # Around `_commands`, so that an interrupt ends nothing else.
        self._commands = 0
        self._is_interrupted = False
        start_thread(self._listen)

    # ---- The ways in ----

    def stop_in(self, frame: FrameType) -> None:
        """As `pdb.set_trace` does. The caller must return at once, or pdb would stop in what it calls next."""
        self._note_earlier_trace()
        if not self._is_wanted:
            self._debugger.set_trace(frame)

    def post_mortem(self, error: BaseException, cause: str) -> None:
        self._note_earlier_trace()
        sys.settrace(None)
        with self._turn:
            self._debugger.reset()
            self._debugger.begins_in_users_frame = True
            self.line.write(f"{cause}\nThe rank has raised this, and fails when the session ends.\n")
            self._prompt(None, error if sys.version_info >= (3, 13) else error.__traceback__)
        self.line.close()
        self._untrace(sys._getframe())
        self._signals.deliver(None)

    def pause(self) -> None:
        """On a thread of ours."""
        self._is_pausing, self._runs_on, self._any_line_from = True, False, monotonic() + _OWN_LINE_SECONDS
        self._is_wanted, deadline = True, monotonic() + _BLOCKED_SECONDS
        if self._is_tracing:
            self._trace_frames(frames_of(self.thread))
        else:
            _thread.interrupt_main(SIGNAL)  # No real signal, which would break into a native call.
        while self._is_wanted and not self.line.is_closed and monotonic() < deadline:
            sleep(POLL_SECONDS)
        is_blocked, self._is_pausing = self._is_wanted and not self.line.is_closed, False
        if is_blocked and self._turn.acquire(False):
            try:
                self._walk()
            finally:
                self._turn.release()

    def hear_signal(self, frame: FrameType | None) -> None:
        """On the main thread, between any two of its instructions."""
        if self._prompter == _thread.get_ident():
            if self._is_interrupted and self._commands and frame and not _is_ours(frame):
                self._is_interrupted = False
                raise KeyboardInterrupt
        elif self._is_wanted and not (self._is_tracing or self.line.is_closed):
            self._note_earlier_trace()
            self._trace_frames(frames_of(self.thread))
            sys.settrace(self._trace)

    # ---- On the debugged thread ----

    def _note_earlier_trace(self) -> None:
        if not self._is_tracing:
            earlier = sys.gettrace()
            session = getattr(earlier, "__self__", None)
            if isinstance(session, PdbSession):  # It has not run since it was cut.
                earlier = session._earlier_trace
            self._earlier_trace, self._is_tracing = earlier, True

    def _trace_frames(self, frames: list[FrameType]) -> None:
        for frame in frames:
            frame.f_trace, frame.f_trace_lines = self._trace, True

    def _trace(self, frame: FrameType, event: str, argument: Any) -> Any:
        """What a trace function raises is raised in the script. That is right only for the script's own handlers."""
        if _is_ours(frame):
            return None
        following = None
        try:
            try:
                following = None if self.line.is_closed else self._follow(frame, event, argument)
            except Exception as error:
                self.line.write(f"*** The debugger has failed: {error!r}\n")
                self.line.close()
            self._signals.deliver(frame)
        except BaseException:
            self.line.close()
            raise
        finally:
            if self.line.is_closed:
                self._untrace(frame)
        return None if self.line.is_closed else following

    def _follow(self, frame: FrameType, event: str, argument: Any) -> Any:
        may_stop = event == "line" and (is_users(frame.f_code.co_filename) or monotonic() >= self._any_line_from)
        if self._is_wanted and not may_stop:
            return self._trace
        while not self._turn.acquire(True, POLL_SECONDS):
            if self.line.is_closed:
                return None
        try:
            if self.line.is_closed:
                return None
            if self._is_wanted and may_stop:
                self._is_wanted, self._debugger.begins_in_users_frame = False, not self._runs_on
                self._debugger.set_trace(frame)
                if self._runs_on:
                    self._debugger.set_continue()
            return self._dispatch(frame, event, argument)
        finally:
            self._turn.release()

    def _untrace(self, frame: FrameType | None) -> None:
        while frame:
            if frame.f_trace == self._trace:
                frame.f_trace, frame.f_trace_opcodes = None, False
            frame = frame.f_back
        if sys.gettrace() in (None, self._trace):  # Otherwise a later session has begun.
            self._forget()
            sys.settrace(self._earlier_trace)

    def _forget(self) -> None:
        """pdb keeps breakpoints and its latest instance in classes. Its frames would keep their tensors alive."""
        debugger = self._debugger
        debugger.clear_all_breaks()
        debugger.reset()
        vars(debugger).update(
            displaying={}, enterframe=None, cmdframe=None, curframe_locals={}, frame_trace_lines_opcodes={}
        )
        standard: Any = type(debugger).__bases__[1]
        if getattr(standard, "_last_pdb_instance", None) is debugger:
            standard._last_pdb_instance = None

    # ---- At the prompt ----

    def _walk(self) -> None:
        self._any_line_from, debugger = _NEVER, self._debugger
        debugger.reset()
        debugger.begins_in_users_frame = True
        if frames := frames_of(self.thread):
            self.line.write(_BLOCKED)
            self._prompt(frames[0], None)
        else:
            self.line.close()
        self._runs_on, self._any_line_from = debugger.has_continued, monotonic() + _OWN_LINE_SECONDS
        if self.line.is_closed and not self._is_tracing:
            self._forget()

    def _prompt(self, frame: FrameType | None, raised: Any) -> None:
        self._prompter, self._is_wanted = _thread.get_ident(), self._is_wanted and self.thread != _thread.get_ident()
        for name, stream in zip(_STREAMS, self._streams, strict=True):
            stream.real = getattr(sys, name)
            setattr(sys, name, stream)
        marks = {name: getattr(sys, name) for name in _MARKS if hasattr(sys, name)}
        if self._prompter == self._main_thread:
            self._signals.put_off()
        try:
            self._interact(frame, raised)
        except Closed:
            pass
        finally:
            self._prompter = self._commands = 0
            self._signals.restore()
            for name, stream in zip(_STREAMS, self._streams, strict=True):
                if getattr(sys, name) is stream:
                    setattr(sys, name, stream.real)
            for name in _MARKS:
                vars(sys).pop(name, None)
            vars(sys).update(marks)
        if self._debugger.has_continued and not self._debugger.breaks:
            self.line.close()

    def is_at_prompt(self) -> bool:
        return self._prompter == _thread.get_ident()

    def read_command(self) -> str:
        return self.line.readline(self._debugger.completions)

    def _evaluate(self, command: Callable[[], Any]) -> Any:
        earlier, self._is_interrupted = self._commands, False
        try:
            self._commands += 1
            return command()
        finally:
            with self._evaluating:
                self._commands = earlier

    # ---- On the thread that listens ----

    def _listen(self) -> None:
        self.line.listen(self._hear_interrupt, self._interrupt_command)
        while self._commands:  # Nobody is left to read its result, and it holds the rank.
            self._is_interrupted = True
            self._interrupt_command()
            sleep(10 * POLL_SECONDS)

    def _hear_interrupt(self) -> None:
        if self._prompter:
            self._is_interrupted = True
        elif not self._is_pausing:
            self._is_pausing = True
            start_thread(self.pause)

    def _interrupt_command(self) -> None:
        """It is repeated until it has taken effect. Only on the main thread can that end a sleep or a wait."""
        with self._evaluating:
            if not (self._is_interrupted and self._commands) or self.line.is_prompting:
                return
            if self._prompter == self._main_thread:
                if callable(_signal.getsignal(SIGNAL)):  # If the script has reset it, it would kill the process.
                    _signal.pthread_kill(self._main_thread, SIGNAL)
            else:
                ctypes, self._is_interrupted = __import__("ctypes"), False
                thread, error = ctypes.c_ulong(self._prompter), ctypes.py_object(KeyboardInterrupt)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, error)


def start_thread(work: Callable[[], None]) -> None:
    """`threading` does not list it, it takes none of the script's signals, and it prints nothing if it fails."""

    def run() -> None:
        try:
            _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals() - {_signal.SIGSEGV})
            work()
        except BaseException:
            pass

    _thread.start_new_thread(run, ())


def _is_ours(frame: FrameType) -> bool:
    return "/worker/_probe/" in frame.f_code.co_filename
