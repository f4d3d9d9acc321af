"""Shortens Python's teardown, which takes a second with PyTorch and is most of a warm restart.

Nearly all of that time goes into collecting the cycles that modules, classes and functions form. If that could only
free memory, it is left to the kernel. All else takes its course: what the modules hold is released, files are flushed,
native exit handlers run, and the status is the script's. Every doubt counts as a write.
"""

from __future__ import annotations

import _io
import gc
import os
import stat
import sys

from .. import channel

_MOST_BLOCKS = 5_000_000  # Looking through a larger heap takes about as long as tearing it down.
_OWN_FROZEN_OBJECTS = 5000  # Python 3.12 freezes a few hundred by itself.
_FILES = (_io.FileIO, _io.BufferedReader, _io.BufferedWriter, _io.BufferedRandom, _io.TextIOWrapper)
_GENERATOR = type(letter for letter in "")


def shorten() -> None:
    """Call it after the last exit handler."""
    is_out_of_sight = gc.get_freeze_count() > _OWN_FROZEN_OBJECTS or sys.getallocatedblocks() > _MOST_BLOCKS
    if is_out_of_sight or _writes_a_file() or _has_finalizers():
        return
    # Python empties a module that outlives sys.modules. It leaves the variables of any other to the collector.
    kept: list[object] = [*sys.modules.values()]
    kept.append(kept)
    gc.freeze()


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
    return type(one).__module__ in ("socket", "_socket", channel.__name__)  # They have no buffer.


def _is_standard(file: object) -> bool:
    layers = [stream for stream in (sys.__stdout__, sys.__stderr__) if stream]
    for name in ("buffer", "raw"):
        layers += [getattr(layer, name) for layer in layers if hasattr(layer, name)]
    return any(file is layer for layer in layers)
