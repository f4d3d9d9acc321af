"""Runs Python's cycle collector by the clock, in a process that is the tracker's own.

Left to itself, the collector waits for a count of allocations. It then walks every stream's objects, which live as
long as the job, and so stops a large tracker for a third of a second.
"""

import asyncio
import gc
import sys
from collections.abc import Callable

_PAUSE_SECONDS = 0.2
_GROWTH, _SLACK_BLOCKS = 1.25, 10_000
_CROWD = 16


async def collect(count_streams: Callable[[], int]) -> None:
    """New objects are walked once. Old ones are walked only when more streams do not explain the heap's growth."""
    gc.disable()
    gc.freeze()  # What the imports have made lives for ever, and under a flood of lines the heap grows often.
    at_start, explained, most_streams = sys.getallocatedblocks(), 0, 0
    try:
        while True:
            await asyncio.sleep(_PAUSE_SECONDS)
            if (streams := count_streams()) >= most_streams + _CROWD:
                most_streams = streams
                gc.freeze()  # With the next line, this makes every object old without a walk.
                gc.unfreeze()
            elif sys.getallocatedblocks() - at_start > _GROWTH * explained + _SLACK_BLOCKS:
                gc.collect()
            else:
                gc.collect(0)
                continue
            explained = sys.getallocatedblocks() - at_start
    finally:
        gc.unfreeze()
        gc.enable()
