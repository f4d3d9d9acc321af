"""What Linux says of processes. Elsewhere it says nothing."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
_READ_CALLS = (b"0", b"63")  # On x86-64, and on ARM and RISC-V.
# After `unshare --pid` without a /proc of its own, the numbers there are those of other processes.
_IS_OURS = os.path.realpath("/proc/self") == f"/proc/{os.getpid()}"


class Usage(NamedTuple):
    state: str
    """T if it is stopped by a signal, t if by a debugger, and D if it waits for a disk."""
    cpu_seconds: float
    io_bytes: int
    reads_pipe: bool = False
    """Its main thread is blocked on one."""


def usage_of(pids: Iterable[int]) -> dict[int, Usage]:
    return {pid: usage for pid in pids if (usage := _usage(pid))}


def _usage(pid: int) -> Usage | None:
    """With that of the children that it has reaped."""
    if not (fields := _stat(pid)):
        return None
    io = _read(pid, "io").split()
    cpu_seconds, io_bytes = sum(map(int, fields[11:15])) / _TICKS_PER_SECOND, int(io[1]) + int(io[3]) if io else 0
    return Usage(fields[0].decode(), cpu_seconds, io_bytes, _read(pid, "wchan").endswith(b"pipe_read"))


def by_session() -> dict[int, list[int]] | None:
    """Every process, by the id of its session. None where they cannot be listed."""
    if not _IS_OURS:
        return None
    sessions = defaultdict(list)
    for pid in _pids():
        with contextlib.suppress(OSError):
            sessions[os.getsid(pid)].append(pid)
    return dict(sessions)


def zombie_orphans() -> set[int]:
    """The dead children of this process that are in other sessions than its own."""
    own_pid, own_session, stats = os.getpid(), os.getsid(0), ((pid, _stat(pid)) for pid in _pids())
    return {pid for pid, stat in stats if stat[:2] == [b"Z", b"%d" % own_pid] and int(stat[3]) != own_session}


def reads_stdin(pid: int) -> bool | None:
    """Whether it is blocked in a read of it. None where that cannot be known."""
    call = _read(pid, "syscall").split()
    return call[0] in _READ_CALLS and call[1:2] == [b"0x0"] if call else None


def is_stopped(pid: int) -> bool:
    return _stat(pid)[:1] == [b"T"]


def is_zombie(pid: int) -> bool:
    return _stat(pid)[:1] == [b"Z"]


def name_of(pid: int) -> str:
    return os.fsdecode(_read(pid, "comm")).strip()


def is_python(pid: int) -> bool:
    try:
        return "python" in os.path.basename(os.readlink(f"/proc/{pid}/exe"))
    except OSError:
        return False


class ProcessTree:
    """Reads only the processes that are new, because a large machine has thousands."""

    def __init__(self) -> None:
        self._parents: dict[int, int] = {}
        self._children: defaultdict[int, list[int]] = defaultdict(list)

    def refresh(self) -> None:
        pids = _pids()
        if pids == self._parents.keys():
            return
        self._parents = {pid: self._parents[pid] if pid in self._parents else _parent_of(pid) for pid in sorted(pids)}
        self._children.clear()
        for pid, parent in self._parents.items():
            self._children[parent].append(pid)

    def family(self, pid: int, most: int) -> list[int]:
        """It and its descendants, the nearest first."""
        found = [pid]
        for member in found:
            found += self._children.get(member, [])[: most - len(found)]
        return found


def _pids() -> set[int]:
    try:
        return {int(name) for name in os.listdir("/proc") if name.isdigit()} if _IS_OURS else set()
    except OSError:
        return set()


def _parent_of(pid: int) -> int:
    return int(fields[1]) if (fields := _stat(pid)) else 0


def _stat(pid: int) -> list[bytes]:
    return _read(pid, "stat").rpartition(b")")[2].split()  # The name before these may hold anything.


def _read(pid: int, name: str) -> bytes:
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return file.read(4096) if _IS_OURS else b""
    except OSError:
        return b""
