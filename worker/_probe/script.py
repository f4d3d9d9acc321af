"""Whether the main script has ended, and with which exception."""

from __future__ import annotations

import os
import sys

from .frames import frames_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType


def has_ended(main_thread: int) -> bool:
    """False wherever that is in doubt. The stack alone cannot tell, because each greenlet has one of its own."""
    if uncaught(main_thread) is not None:
        return True
    if threading := sys.modules.get("threading"):  # Python tells it first of all that the interpreter exits.
        return bool(getattr(threading, "_SHUTTING_DOWN", False))
    if "greenlet" in sys.modules or hasattr(sys, "ps1") or not sys.orig_argv:  # The last is an embedded Python.
        return False
    has_begun = any(not name.startswith("__") for name in list(vars(sys.modules["__main__"])))
    return has_begun and not any(map(_is_outermost, frames_of(main_thread)[-1:]))


def uncaught(main_thread: int) -> BaseException | None:
    """Returns the exception that has ended the script. The process may still exit with any status.

    Shells, test runners and Cython set `sys.last_value` too, for exceptions that the script survives.
    """
    error = getattr(sys, "last_value", None)
    if not isinstance(error, BaseException) or not error.__traceback__ or hasattr(sys, "ps1"):
        return None
    frame = error.__traceback__.tb_frame
    return error if _is_outermost(frame) and frame not in frames_of(main_thread) else None


def cause_of(error: BaseException, most_chars: int) -> str:
    """Its type and the first line of its message. That runs the user's `__str__`, which may raise."""
    message = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {message[:most_chars]}".removesuffix(": ")


def shadowed_modules() -> set[str]:
    """The standard library's names under which an import would find a file of the user's."""
    names: set[str] = set()
    for folder in list(sys.path):
        if folder == os.path.dirname(os.__file__):
            break
        names.update(os.listdir(folder or ".") if os.path.isdir(folder or ".") else ())
    return {name.removesuffix(".py") for name in names} & sys.stdlib_module_names


def _is_outermost(frame: FrameType) -> bool:
    place = frame.f_globals.get("__name__"), frame.f_code.co_name
    return frame.f_back is None and place in (("__main__", "<module>"), ("runpy", "_run_module_as_main"))
