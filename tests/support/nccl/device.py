"""The GPU: streams, events, a bounded launch queue and graphs.

Whatever may block is a generator that yields a `Wait`, and `frameless` turns it into a function.
"""

import contextlib
import ctypes
import functools
import math
from typing import NamedTuple

import torch

from support.nccl.compiled import native

SET, AWAIT, PAUSE = range(3)
QUEUE_DEPTH = 1024
CYCLES_PER_MICROSECOND = 1500


class Wait(NamedTuple):
    address: int
    value: int
    seconds: float = math.inf
    spins: bool = True
    holds_gil: bool = False


class Event(NamedTuple):
    """It has happened once a counter has reached a value."""

    cell: ctypes.c_long
    value: int

    @property
    def has_happened(self):
        return self.cell.value >= self.value

    def wait(self, **how):
        return Wait(ctypes.addressof(self.cell), self.value, **how)

    def instruction(self, operation):
        return operation, ctypes.addressof(self.cell), self.value


NEVER = Event(ctypes.c_long(), 1)


def pause(microseconds):
    return PAUSE, 0, microseconds


def frameless(function):
    return functools.partial(native.drive, function)


def frameless_method(function):
    return native.as_method(frameless(function))


class Stream:
    def __init__(self):
        self._thread = native.new_stream()
        self._started, self._ended = ctypes.c_long(), ctypes.c_long()
        self._launched = 0
        _streams.append(self)

    def launch(self, instructions, holds_gil=False):
        """Returns the kernel's start and end, once there is room for it in the queue."""
        yield Event(self._ended, self._launched + 1 - QUEUE_DEPTH).wait(holds_gil=holds_gil)
        return self._append(instructions)

    def wait_for(self, event):
        """Holds up later kernels, and not the caller."""
        self._append([event.instruction(AWAIT)])

    def record(self):
        return Event(self._ended, self._launched)

    def _append(self, instructions):
        self._launched += 1
        start, end = Event(self._started, self._launched), self.record()
        for instruction in (start.instruction(SET), *instructions, end.instruction(SET)):
            native.push(self._thread, *instruction)
        return start, end


class Graph:
    being_captured = None

    def __init__(self):
        self.kernels = []
        """Functions, each of which gives a kernel's instructions for one replay."""

    @frameless_method
    def replay(self):
        yield from current.launch([instruction for kernel in self.kernels for instruction in kernel()])


@contextlib.contextmanager
def capture(graph):
    synchronize()
    Graph.being_captured = graph
    try:
        yield
    finally:
        Graph.being_captured = None


@frameless
def sleep(cycles):
    instructions = [pause(cycles // CYCLES_PER_MICROSECOND)]
    if Graph.being_captured:
        Graph.being_captured.kernels.append(lambda: instructions)
    else:
        yield from current.launch(instructions)


@frameless
def launch_holding_gil():
    """Launches an empty kernel as an extension may, which keeps the GIL while the queue is full."""
    yield from current.launch([], holds_gil=True)


@frameless
def synchronize():
    for stream in _streams:
        yield stream.record().wait()


@frameless_method
def item(tensor):
    yield current.record().wait()
    return torch._C.TensorBase.item(tensor)


_streams = []
current = Stream()
