"""Reads the stack of another thread, or of an exception."""

from __future__ import annotations

import gc
import sys

from .waits import is_users

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType
    from typing import Any, TypeVar

    from .waits import Frame

    _T = TypeVar("_T")

_DEEPEST = 128


def stack_of(thread: int) -> list[Frame]:
    return listed(frames_of(thread))


def frames_of(thread: int) -> list[FrameType]:
    """Returns them innermost first. Do not keep them: they keep their variables alive."""
    frames = without_gc(_walk, thread)
    return frames if len(frames) <= _DEEPEST else frames[: _DEEPEST // 2] + frames[-_DEEPEST // 2 :]


def listed(frames: list[FrameType]) -> list[Frame]:
    return [(frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name) for frame in frames]


def unwound(error: BaseException) -> list[tuple[FrameType, int]]:
    """The frames of its traceback, innermost first, each with its line. It runs no property of the user's class."""
    frames, trace = [], vars(BaseException)["__traceback__"].__get__(error)
    while trace:
        frames.append((trace.tb_frame, trace.tb_lineno or 0))
        trace = trace.tb_next
    return frames[::-1]


def traceback_stack(error: BaseException) -> list[Frame]:
    return [(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in unwound(error)]


def users_line(frames: list[FrameType]) -> Frame | None:
    """The innermost that is the user's own."""
    return next((frame for frame in listed(frames) if is_users(frame[0])), None)


def is_standard(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] in sys.stdlib_module_names


def _walk(thread: int) -> list[FrameType]:
    frames, frame = [], sys._current_frames().get(thread)
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    return frames


def mark(frame: FrameType) -> bool:
    """Returns True once for each call. Keeping the frame, to compare it, would keep its tensors alive.

    The flag means something only to a debugger that steps through this very frame, so then it is left alone.
    """
    is_new = frame.f_trace_lines
    if frame.f_trace is None:
        frame.f_trace_lines = False
    return is_new


def without_gc(read: Callable[..., _T], *arguments: Any) -> _T:
    """Before Python 3.12, a collection that starts while other threads' frames are read can deadlock the process."""
    if sys.version_info >= (3, 12) or not gc.isenabled():
        return read(*arguments)
    gc.disable()
    try:
        return read(*arguments)
    finally:
        gc.enable()
