"""How ranks meet: through counters in a file that they all map."""

import collections
import ctypes
import fcntl
import mmap
import os
import uuid
import zlib

from support.nccl.device import Event

_CELLS = 1 << 26  # Names are hashed onto these. The file is sparse.
_CELL_BYTES = ctypes.sizeof(ctypes.c_long)


class Fabric:
    def __init__(self, store, rank):
        self.rank = rank
        name = store.compare_set("fabric", "", uuid.uuid4().hex).decode()  # Each generation has a file of its own.
        self._file = os.open(f"fabric-{name}", os.O_RDWR | os.O_CREAT, 0o600)
        os.ftruncate(self._file, _CELLS * _CELL_BYTES)
        self._memory = mmap.mmap(self._file, 0)
        self._memory.madvise(mmap.MADV_RANDOM)  # Reading ahead would show as the rank's I/O.
        self._meetings = collections.Counter()
        fcntl.lockf(self._file, fcntl.LOCK_EX, 1, rank)  # It is held for as long as this process lives.

    def next_meeting(self, channel, ranks):
        """Each rank's arrival at the next meeting on a channel."""
        self._meetings[channel] += 1
        return {rank: Event(self._cell(f"{channel} {rank}"), self._meetings[channel]) for rank in ranks}

    def has_gone(self, rank):
        if rank == self.rank:
            return False
        try:
            fcntl.lockf(self._file, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, rank)
        except BlockingIOError:
            return False
        return True

    def _cell(self, name):
        return ctypes.c_long.from_buffer(self._memory, zlib.crc32(name.encode()) % _CELLS * _CELL_BYTES)
