"""Has faulthandler send the launcher the stacks, at a crash or on SIGURG, and never write them to a script's file.

faulthandler writes to a descriptor's number, whatever that has come to mean. So the number is one that `open` gives out
last, and faulthandler is silenced before `os.dup2` or `os.closerange` can take it. If the script closes it in another
way, the probe's thread silences faulthandler at its next tick, long before thousands of files have been opened.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _weakref
import faulthandler
import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

SIGNAL = _signal.SIGURG  # It is harmless to a process that has no handler.
_NOWHERE = 2**31 - 1  # No system gives out this descriptor.


class _DumpFile:
    """Only faulthandler holds it, so it lives until the script gives faulthandler a file of its own."""

    def __init__(self, descriptor: int) -> None:
        self.fileno = lambda: descriptor


class Dumps:
    def __init__(self, descriptor: int) -> None:
        on_crash, on_signal = _DumpFile(descriptor), _DumpFile(descriptor)
        self._on_crash, self._on_signal = _weakref.ref(on_crash), _weakref.ref(on_signal)
        if not faulthandler.is_enabled():  # Otherwise the user has it write to stderr, which is relayed.
            faulthandler.enable(on_crash, all_threads=True)
        faulthandler.register(SIGNAL, on_signal, all_threads=True)
        self._guard(descriptor)

    @property
    def takes_signal(self) -> bool:
        """False once the script has a use of its own for the signal."""
        return self._on_signal() is not None and _signal.getsignal(SIGNAL) == _signal.SIG_DFL

    def silence(self) -> None:
        """It is not turned off, because that would also remove any handler that a library has installed since."""
        if self._on_crash():
            faulthandler.enable(_NOWHERE)
        if self._on_signal():
            faulthandler.register(SIGNAL, _NOWHERE)

    def _guard(self, descriptor: int) -> None:
        real_dup2, real_closerange = os.dup2, os.closerange

        def dup2(fd: int, fd2: int, inheritable: bool = True) -> int:
            if fd2 == descriptor:
                self.silence()
            return real_dup2(fd, fd2, inheritable)

        def closerange(fd_low: int, fd_high: int, /) -> None:
            if fd_low <= descriptor < fd_high:
                self.silence()
            real_closerange(fd_low, fd_high)

        _replace_in_os(dup2)
        _replace_in_os(closerange)


def _replace_in_os(guard: Callable[..., Any]) -> None:
    name = guard.__name__
    guard.__module__, guard.__qualname__, guard.__doc__ = "os", name, getattr(os, name).__doc__  # So it still pickles.
    setattr(os, name, guard)
