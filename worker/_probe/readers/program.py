"""The program as a whole: its frameworks, its variables, its exception, and its end."""

from __future__ import annotations

import sys
from time import monotonic

from .. import script, variables
from ..frames import is_standard, traceback_stack, without_gc
from .base import Reader, View

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_FRAMEWORKS = ("torch", "jax", "xgboost", "worker")
_TEXT_CHARS = 64 * 1024


class Frameworks(Reader):
    """Whether a framework is loaded. If so, the process is the script, and not a wrapper or a tool."""

    subject = "which frameworks are loaded"

    def report(self, sample: dict[str, Any]) -> None:
        sample["has_framework"] = any(name in sys.modules for name in _FRAMEWORKS)


class Locals(Reader):
    subject = "variables"

    def report(self, sample: dict[str, Any]) -> None:
        if self.view.wants_locals:
            sample["locals"] = without_gc(variables.of_threads, self.view.thread)


class Exceptions(Reader):
    """The exception that the thread is handling or has ended with, and since when.

    It installs no hook, which libraries would notice, and keeps no exception, which would keep its tensors.
    """

    subject = "exceptions"

    def __init__(self, view: View) -> None:
        super().__init__(view)
        self._identity: tuple[int, type] | None = None
        self._since = 0.0
        self._locals: list[variables.Scope] | None = None

    def tick(self) -> None:
        self._current()

    def report(self, sample: dict[str, Any]) -> None:
        error, is_uncaught = self._current()
        if error is None:
            return
        raised = {"age": monotonic() - self._since, "is_uncaught": is_uncaught, "cause": type(error).__name__}
        sample["raised"] = raised
        # The text runs the user's own code, so a process that may be healthy is asked for it only after a failure.
        if self.view.wants_blame or is_uncaught:
            try:
                raised["cause"] = cause = script.cause_of(error, _TEXT_CHARS)
                text, half = _traceback(error, cause), _TEXT_CHARS // 2
                raised["traceback"] = text if len(text) < _TEXT_CHARS else text[:half] + text[-half:]
            except BaseException:  # The user's `__str__` has raised. The exception's type must do.
                pass
        if is_uncaught:  # Once, since before Python 3.13 a reading undoes what a debugger has assigned.
            raised["locals"] = self._locals = self._locals or variables.of_traceback(error)

    def _current(self) -> tuple[BaseException | None, bool]:
        """Only the exception in flight is remembered, so one that was handled earlier never dates a later one."""
        error = uncaught = script.uncaught(self.view.thread)
        if error is None:
            handled: Any = without_gc(sys._current_exceptions).get(self.view.thread)
            handled = handled[1] if isinstance(handled, tuple) else handled  # It is a tuple before Python 3.12.
            error = handled if isinstance(handled, Exception) and not _is_routine(handled) else None
        identity = (id(error), type(error)) if error is not None else None
        if identity != self._identity:
            self._identity, self._since = identity, monotonic()
        return error, uncaught is not None


def _is_routine(error: Exception) -> bool:
    """The standard library has caught it where it arose. `Pool.imap` waits for each result in such a handler."""
    trace = error.__traceback__
    return trace is not None and trace.tb_next is None and is_standard(trace.tb_frame)


def _traceback(error: BaseException, cause: str) -> str:
    """Python's own formatter imports many modules, so it is not used if one might be the user's `tokenize.py`."""
    if not script.shadowed_modules() - sys.modules.keys():
        return "".join(__import__("traceback").format_exception(error))
    lines = [f'  File "{file}", line {line}, in {function}' for file, line, function in traceback_stack(error)[::-1]]
    return "\n".join(["Traceback (most recent call last):", *lines, cause, ""])


class ScriptEnd(Reader):
    """Whether the interpreter has begun to exit, and whether the program's work is over."""

    subject = "whether the script has ended"

    def __init__(self, view: View) -> None:
        super().__init__(view)
        self._is_exiting = False

    def tick(self) -> None:
        if not self._is_exiting and script.has_ended(self.view.thread):
            self._is_exiting = self.view.is_urgent = True

    def report(self, sample: dict[str, Any]) -> None:
        sample["is_exiting"] = self._is_exiting
        # A script may start a thread and end at once. That thread is then the program, and may train for days.
        if self._is_exiting and not _has_threads_to_join():
            sample["is_leaving"] = True


def _has_threads_to_join() -> bool:
    if not (threading := sys.modules.get("threading")):
        return False
    threads = [*threading._limbo.values(), *threading._active.values()]  # `enumerate()` would wait for a lock.
    return any(not thread.daemon and thread is not threading.main_thread() for thread in threads)
