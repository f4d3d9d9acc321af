"""The three ways in which a session begins. Until one does, they cost the script nothing."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _thread
import atexit
import os
import sys

from .. import script, torch_groups
from ..frames import stack_of, traceback_stack
from .line import LauncherLine
from .session import SIGNAL, PdbSession, start_thread

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType, TracebackType
    from typing import Any

_CAUSE_CHARS, _CRASH_FRAMES = 4000, 128


class DebugHooks:
    """It is `sys.breakpointhook`, and that is how the library finds it."""

    def __init__(self) -> None:
        self._main_thread = _thread.get_ident()
        self._session: PdbSession | None = None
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
        hello = {"why": "breakpoint", "stack": stack_of(thread)}
        if session := self._open_session(thread) or self._wait(thread, hello):
            session.stop_in(sys._getframe(1))
        return None

    def hold_crash(self, error: BaseException) -> None:
        """Returns when the process may go on to fail."""
        if self._has_held_crash or not (isinstance(error, Exception) and error.__traceback__):
            return
        self._has_held_crash = True
        try:
            cause = script.cause_of(error, _CAUSE_CHARS)
        except Exception:
            cause = type(error).__name__
        thread = _thread.get_ident()
        hello = {"why": "crash", "stack": traceback_stack(error)[:_CRASH_FRAMES], "cause": cause}
        if session := self._open_session(thread) or self._wait(thread, hello):
            session.post_mortem(error, cause)

    def attach(self) -> None:
        """On the probe's thread, which must not wait."""
        start_thread(self._attach)

    def _attach(self) -> None:
        if session := self._wait(self._main_thread, {"why": "asked"}):
            session.pause()

    def _open_session(self, thread: int) -> PdbSession | None:
        session = self._session
        return session if session and not session.line.is_closed and session.thread == thread else None

    def _wait(self, thread: int, hello: dict[str, Any]) -> PdbSession | None:
        try:
            line = LauncherLine({**hello, "torch_timeout": _torch_timeout()})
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

    def _begin(self, line: LauncherLine, thread: int) -> PdbSession | None:
        try:
            self._session = PdbSession(line, thread, self._main_thread)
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


def _torch_timeout() -> float:
    """The shortest of its process groups', or 0. It goes on in the ranks that wait for this one."""
    try:
        backends = [group._get_backend(device) for group, _ in torch_groups.groups() for device in group._device_types]
    except Exception:
        return 0
    timeouts = [getattr(getattr(backend, "options", None), "_timeout", None) for backend in backends]
    return float(min((timeout.total_seconds() for timeout in timeouts if timeout), default=0))
