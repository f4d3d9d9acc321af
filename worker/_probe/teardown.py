"""With --warm: whether a process that has run its last exit handler can still write anything.

What remains is Python's teardown, which takes a second with PyTorch, and is most of a warm restart. If it can only free
memory, the launcher need not wait for it. Every doubt counts as a write. Native code's exit handlers cannot be seen:
one that opens a file of its own is cut off, as it is by SIGTERM.
"""

from __future__ import annotations

import _io
import gc
import os
import stat
import sys

_MOST_BLOCKS = 5_000_000  # Looking through a larger heap takes about as long as tearing it down.
_OWN_FROZEN_OBJECTS = 5000  # Python 3.12 freezes a few hundred by itself.
_FILES = (_io.FileIO, _io.BufferedReader, _io.BufferedWriter, _io.BufferedRandom, _io.TextIOWrapper)
_GENERATOR = type(letter for letter in "")


def only_frees_memory() -> bool:
    """It flushes the output, as the teardown would."""
    ctypes = sys.modules.get("ctypes")
    is_out_of_sight = gc.get_freeze_count() > _OWN_FROZEN_OBJECTS or os.environ.get("LD_PRELOAD")
    if (
        not ctypes
        or is_out_of_sight
        or sys.getallocatedblocks() > _MOST_BLOCKS
        or _writes_a_file()
        or _has_finalizers()
    ):
        return False
    for stream in filter(None, (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)):
        stream.flush()
    return bool(ctypes.CDLL(None).fflush(None) == 0)


def _writes_a_file() -> bool:
    """Native code, such as HDF5's, has buffers that Python does not know of."""
    with os.scandir("/proc/self/fd") as links:
        return any(
            link.stat(follow_symlinks=False).st_mode & stat.S_IWUSR and stat.S_ISREG(link.stat().st_mode)
            for link in links
        )


def _has_finalizers() -> bool:
    objects = gc.get_objects()
    finalized = {kind for kind in set(map(type, objects)) if any("__del__" in vars(base) for base in kind.__mro__)}
    return not all(_is_harmless(one) for one in objects if type(one) in finalized)


def _is_harmless(one: object) -> bool:
    if type(one) is _GENERATOR:
        return one.gi_frame is None  # type: ignore[attr-defined]
    if type(one) in _FILES:
        return bool(one.closed or not one.writable() or _is_standard(one))  # type: ignore[attr-defined]
    return type(one).__module__ in ("socket", "_socket", f"{__package__}.channel")  # They have no buffer.


def _is_standard(file: object) -> bool:
    layers = [stream for stream in (sys.__stdout__, sys.__stderr__) if stream]
    for name in ("buffer", "raw"):
        layers += [getattr(layer, name) for layer in layers if hasattr(layer, name)]
    return any(file is layer for layer in layers)
