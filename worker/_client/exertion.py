"""How much of the machine one seat's processes use: its CPU, its disks and its network. It has no I/O."""

import math
from collections.abc import Mapping

from tracker_proto import limits
from worker._common.procfs import Usage

_BUSY_CPU_SHARE = 0.04  # An idle rank still uses up to a hundredth of a core, which /proc counts in steps of that size.
_BUSY_BYTES_PER_SECOND = 32 * limits.KIB
_HEARTBEAT_BYTES_PER_SECOND = 256


class Exertion:
    def __init__(self, now: float) -> None:
        self.quiet_since = math.inf
        """Since when it has used next to nothing. Infinity while it is busy, or that is not known."""
        self.transferred_at = -math.inf
        """When it last moved much data, which is work whatever its stack shows."""
        self.touched_at = now
        """When it last moved any data. That may be light work, such as calls to a slow service, or only polling."""
        self._usage: tuple[float, Mapping[int, Usage]] = now, {}
        self._traffic: tuple[float, Mapping[int, int]] | None = None
        self._printed_bytes = self._wakes = 0
        self._is_transferring = self._is_talking = False

    def printed(self, size: int) -> None:
        self._printed_bytes += size

    def woke(self, times: int) -> None:
        """Counts the ticks in which the main thread has run, however briefly."""
        self._wakes += times

    def use(self, family: Mapping[int, Usage], now: float) -> bool:
        """Takes the usage of the seat's processes, by pid, which is empty if it was not read. Says if they are busy."""
        (read_at, earlier), self._usage = self._usage, (now, family)
        printed, self._printed_bytes = self._printed_bytes, 0
        if not (known := family.keys() & earlier.keys()) or (seconds := now - read_at) <= 0:
            self.quiet_since, self._traffic = math.inf, None
            self._is_transferring = self._is_talking = False
            return False
        cpu = sum(family[pid].cpu_seconds - earlier[pid].cpu_seconds for pid in known)
        io = sum(family[pid].io_bytes - earlier[pid].io_bytes for pid in known) - printed
        if io > 0:
            self.touched_at = now
        if self._is_transferring or io > _BUSY_BYTES_PER_SECOND * seconds:
            self.transferred_at = now
        is_busy = self.transferred_at == now or self._is_talking or cpu > _BUSY_CPU_SHARE * seconds
        is_busy |= any(one.state == "D" for one in family.values())  # One long write counts only once it is over.
        self.quiet_since = math.inf if is_busy else min(self.quiet_since, read_at)
        return is_busy

    def use_network(self, by_socket: Mapping[int, int], now: float) -> None:
        """Takes the bytes that each of its connections has carried. What they show holds until the next reading."""
        last, self._traffic = self._traffic, (now, by_socket)
        wakes, self._wakes = self._wakes, 0
        if last and (seconds := now - last[0]) > 0:
            carried = sum(total - last[1].get(socket, 0) for socket, total in by_socket.items())
            self._is_transferring = carried > _BUSY_BYTES_PER_SECOND * seconds
            # A connection that is closed as soon as it is answered shows only by the next one.
            if carried > _HEARTBEAT_BYTES_PER_SECOND * seconds or by_socket.keys() - last[1].keys():
                self.touched_at = now
            # Small calls, as to a store. Heartbeats look the same, but other threads send those.
            self._is_talking = carried > 0 and wakes >= max(seconds / 2, 1)
