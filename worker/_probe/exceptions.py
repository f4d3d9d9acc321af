"""The exception that a thread is handling or has ended with, and since when."""

from __future__ import annotations

import sys

from .frames import without_gc

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_TEXT_CHARS = 64 * 1024


class Exceptions:
    """It installs no hook, which libraries would notice, and keeps no exception, which would keep its tensors."""

    def __init__(self, thread: int) -> None:
        self._thread = thread
        self._identity: tuple[int, type] | None = None
        self._since = 0.0

    def note(self, now: float) -> None:
        """Only the one that is in flight is remembered, so one that was handled earlier never dates a later one."""
        error = self._current()
        identity = (id(error), type(error)) if error is not None else None
        if identity != self._identity:
            self._identity, self._since = identity, now

    def describe(self, now: float, in_full: bool) -> dict[str, Any] | None:
        """The text runs the user's own code, so a process that may be healthy is asked for it only after a failure."""
        self.note(now)
        if (error := self._current()) is None:
            return None
        is_uncaught = error is _uncaught()
        described = {"age": now - self._since, "is_uncaught": is_uncaught, "cause": type(error).__name__}
        if in_full or is_uncaught:
            try:
                message = str(error).strip().partition("\n")[0][:_TEXT_CHARS]
                described["cause"] = f"{type(error).__name__}: {message}".removesuffix(": ")
                text = "".join(__import__("traceback").format_exception(error))
                described["traceback"] = (
                    text if len(text) < _TEXT_CHARS else text[: _TEXT_CHARS // 2] + text[-_TEXT_CHARS // 2 :]
                )
            except Exception:
                pass
        return described

    def _current(self) -> BaseException | None:
        if (error := _uncaught()) is not None:
            return error
        handled: Any = without_gc(sys._current_exceptions).get(self._thread)
        error = handled[1] if isinstance(handled, tuple) else handled  # A tuple before Python 3.12.
        return error if isinstance(error, Exception) else None


def _uncaught() -> BaseException | None:
    """Shells and test runners set `last_value` too, for exceptions that never reach the outermost frame."""
    error = getattr(sys, "last_value", None)
    trace = error.__traceback__ if isinstance(error, BaseException) else None
    return error if trace and trace.tb_frame.f_back is None and not hasattr(sys, "ps1") else None
