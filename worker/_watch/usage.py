"""When one seat's processes last used the CPU, a disk or the network. It has no I/O."""

import math
from collections.abc import Mapping

from tracker_proto import limits
from worker._common.procfs import Usage
from worker._watch.state import NOT_KNOWN, Sign

_BUSY_CPU_SHARE = 0.04  # An idle rank still uses up to a hundredth of a core, which /proc counts in steps of that size.
_BUSY_BYTES_PER_SECOND = 32 * limits.KIB
_HEARTBEAT_BYTES_PER_SECOND = 256
_SHORTEST_SECONDS = 0.5
_UNREAD_SECONDS = 1.0  # A rank is read only once it has stood for this long.


class Meter:
    def __init__(self, now: float) -> None:
        self._last = {Sign.CPU: NOT_KNOWN, Sign.DATA: -math.inf, Sign.TRAFFIC: -math.inf}
        self._usage: tuple[float, Mapping[int, Usage]] = now, {}
        self._traffic: tuple[float, Mapping[int, int]] | None = None
        self._awaits_traffic = False
        self._printed_bytes = 0

    @property
    def last(self) -> dict[Sign, float]:
        """One reading of the network shows nothing, so until the next the rank is not known to be idle."""
        return self._last | ({Sign.CPU: NOT_KNOWN} if self._awaits_traffic else {})

    def printed(self, size: int) -> None:
        self._printed_bytes += size

    def use(self, family: Mapping[int, Usage], now: float) -> bool:
        """Takes the usage of the seat's processes, by pid, which is empty if it was not read. Says if they are busy."""
        read_at, earlier = self._usage
        known, seconds = family.keys() & earlier.keys(), now - read_at
        if known and seconds < _SHORTEST_SECONDS:
            return False
        self._usage, printed, self._printed_bytes = (now, family), self._printed_bytes, 0
        if not known:
            self._last[Sign.CPU] = NOT_KNOWN
            if not family:
                self._traffic, self._awaits_traffic = None, False
            return False
        cpu = sum(family[pid].cpu_seconds - earlier[pid].cpu_seconds for pid in known)
        self._moved(sum(family[pid].io_bytes - earlier[pid].io_bytes for pid in known) - printed, seconds, now)
        is_writing = any(one.state == "D" for one in family.values())  # One long write counts only once it is over.
        is_busy = is_writing or cpu > _BUSY_CPU_SHARE * seconds
        if is_busy or self._last[Sign.CPU] == NOT_KNOWN:
            self._last[Sign.CPU] = now if is_busy else read_at - _UNREAD_SECONDS
        return is_busy or self._last[Sign.DATA] == now

    def use_network(self, by_socket: Mapping[int, int], is_polling: bool, now: float) -> None:
        """Takes the bytes that each of its connections has carried."""
        if self._traffic and now - self._traffic[0] < _SHORTEST_SECONDS:
            return
        earlier, self._traffic = self._traffic, (now, by_socket)
        self._awaits_traffic = earlier is None
        if earlier:
            carried = sum(total - earlier[1].get(socket, 0) for socket, total in by_socket.items())
            self._moved(carried, now - earlier[0], now)
            # Small calls look like heartbeats, but other threads send those. And a connection that is closed as soon as
            # it is answered shows only by the next one.
            if (carried > 0 and is_polling) or by_socket.keys() - earlier[1].keys():
                self._last[Sign.TRAFFIC] = now

    def _moved(self, size: int, seconds: float, now: float) -> None:
        for sign, rate in ((Sign.DATA, _BUSY_BYTES_PER_SECOND), (Sign.TRAFFIC, _HEARTBEAT_BYTES_PER_SECOND)):
            if size > rate * seconds:
                self._last[sign] = now
