"""Which of some files are read on this machine, by inotify. It needs nothing of the reader, and cannot slow it."""

import contextlib
import ctypes
import os
import struct
from collections.abc import Iterable

_ACCESSED, _MODIFIED, _CLOSED_UNWRITTEN, _ONCE = 0x1, 0x2, 0x10, 0x80000000
_READ = _ACCESSED | _CLOSED_UNWRITTEN  # A file that is mapped is never accessed.
_EVENT = struct.Struct("iIII")  # Its watch, its mask, a cookie, and the length of a name, which only folders give.


class Reads:
    def __init__(self, paths: Iterable[str]) -> None:
        """It may block on a dead mount. Raises OSError."""
        libc = ctypes.CDLL(None, use_errno=True)
        if not hasattr(libc, "inotify_init1"):
            raise OSError("this system has no inotify")
        self.descriptor: int = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        if self.descriptor < 0:
            raise OSError(ctypes.get_errno(), "inotify cannot be opened")
        # Only the first event counts: what is written and then read back is not what was there before.
        mask = ctypes.c_uint32(_READ | _MODIFIED | _ONCE)
        self._paths = {libc.inotify_add_watch(self.descriptor, os.fsencode(path), mask): path for path in paths}
        self._paths.pop(-1, None)

    def take(self) -> list[str]:
        """Those that have been read since the last call."""
        data = b""
        with contextlib.suppress(BlockingIOError):
            while more := os.read(self.descriptor, 256 * _EVENT.size):
                data += more
        return [self._paths[watch] for watch, mask, _, _ in _EVENT.iter_unpack(data) if mask & _READ]

    def close(self) -> None:
        os.close(self.descriptor)
