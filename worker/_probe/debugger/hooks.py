"""The three ways in which a session begins. Until one does, they cost the script nothing."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _thread
import atexit
import os
import sys

from .. import script, torch_groups
from ..frames import frames_of, listed
from .line import Line
from .session import SIGNAL, Session, start_thread

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType, TracebackType
    from typing import Any

    from ..waits import Frame

_CAUSE_CHARS = 4000


class Hooks:
    """It is `sys.breakpointhook`, and that is how the library finds it."""

    def __init__(self) -> None:
        self._main_thread = _thread.get_ident()
        self._session: Session | None = None
        self._has_held_crash = False
        self._earlier_breakpointhook, self._earlier_excepthook = sys.breakpointhook, sys.excepthook

    def install(self) -> None:
        """On the main thread, before the script."""
        _signal.signal(SIGNAL, self._hear_signal)
        sys.breakpointhook, sys.excepthook = self, self._excepthook
        atexit.register(self._hold_uncaught)  # For a script that has replaced the hook, as rich's tracebacks do.
        os.register_at_fork(after_in_child=self._after_fork)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if os.environ.get("PYTHONBREAKPOINT") and not sys.flags.ignore_environment:
            return self._earlier_breakpointhook(*arguments, **keywords)
        thread, session = _thread.get_ident(), self._session
        if session and not session.line.is_closed and session.is_at_prompt():
            return None  # A command has called a function that has one.
        if not session or session.line.is_closed or session.thread != thread:
            session = self._wait(thread, {"why": "breakpoint", "stack": listed(frames_of(thread))})
        if session:
            session.stop_in(sys._getframe(1))
        return None

    def hold_crash(self, error: BaseException) -> None:
        """Returns when the process may go on to fail."""
        if self._has_held_crash or not (isinstance(error, Exception) and error.__traceback__):
            return
        self._has_held_crash = True
        hello = {"why": "crash", "stack": _stack_of(error.__traceback__), "cause": _cause_of(error)}
        session = self._session
        if not session or session.line.is_closed or session.thread != _thread.get_ident():
            session = self._wait(_thread.get_ident(), hello)
        if session:
            session.post_mortem(error, str(hello["cause"]))

    def attach(self) -> None:
        """On the probe's thread, which must not wait."""
        start_thread(self._attach)

    def _attach(self) -> None:
        if session := self._wait(self._main_thread, {"why": "asked"}):
            session.pause()

    def _wait(self, thread: int, hello: dict[str, Any]) -> Session | None:
        try:
            line = Line({**hello, "torch_timeout": _torch_timeout()})
        except (OSError, KeyError):  # The launcher has gone, or the script has cleared its environment.
            return None
        session = None
        try:
            if line.await_session():
                session = self._begin(line, thread)
        finally:
            if not session:
                line.hang_up()
        return session

    def _begin(self, line: Line, thread: int) -> Session | None:
        try:
            self._session = Session(line, thread, self._main_thread)
        except Exception as error:
            line.write(f"*** pdb cannot start in this process: {error!r}\n")
            return None
        return self._session

    def _hear_signal(self, number: int, frame: FrameType | None) -> None:
        if self._session:
            self._session.hear_signal(frame)

    def _excepthook(self, kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        self._earlier_excepthook(kind, error, trace)
        self._hold_uncaught()

    def _hold_uncaught(self) -> None:
        if (error := script.uncaught(self._main_thread)) is not None:
            self.hold_crash(error)

    def _after_fork(self) -> None:
        self._main_thread, self._session = _thread.get_ident(), None


def _stack_of(trace: TracebackType | None) -> list[Frame]:
    stack = []
    while trace:
        stack.append((trace.tb_frame.f_code.co_filename, trace.tb_lineno or 0, trace.tb_frame.f_code.co_name))
        trace = trace.tb_next
    return stack[:-129:-1]


def _cause_of(error: BaseException) -> str:
    try:
        message = str(error).strip().partition("\n")[0]
    except Exception:
        message = ""
    return f"{type(error).__name__}: {message[:_CAUSE_CHARS]}".removesuffix(": ")


def _torch_timeout() -> float:
    """The shortest of its process groups', or 0. It goes on in the ranks that wait for this one."""
    try:
        backends = [group._get_backend(device) for group, _ in torch_groups.groups() for device in group._device_types]
    except Exception:
        return 0
    timeouts = [getattr(getattr(backend, "options", None), "_timeout", None) for backend in backends]
    return float(min((timeout.total_seconds() for timeout in timeouts if timeout), default=0))
