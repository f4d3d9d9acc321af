"""What a process may use of its machine. A container's limits count, which `os` does not know of."""

import contextlib
import math
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from worker._common.files import read_or_empty

_CGROUPS, _OWN_CGROUPS, _PROC = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup"), Path("/proc")


class Memory(NamedTuple):
    """In bytes. Cached files give way, so they count as free."""

    used: int
    limit: int
    is_cgroups: bool = False
    """The limit is a cgroup's, and not the machine's own."""
    is_soft: bool = False
    """It is `memory.high`, past which the kernel slows the processes down, and kills none."""

    @property
    def free(self) -> int:
        return self.limit - self.used


def bound_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def cpu_quota() -> float:
    """In cores."""
    quotas = [math.inf]
    for folder in _cgroups("cpu", membership()):
        words = read_or_empty(folder / "cpu.max").split() or [
            read_or_empty(folder / f"cpu.cfs_{one}_us") for one in ("quota", "period")
        ]
        with contextlib.suppress(ValueError, ZeroDivisionError):
            quotas.append(int(words[0]) / int(words[1]))
    return min(quota for quota in quotas if quota > 0)


def free_memory() -> float:
    """In bytes."""
    memory = MemoryCgroup(membership()).tightest()
    return memory.free if memory else math.inf


def membership(pid: int | None = None) -> str:
    """The kernel's list of the cgroups that a process is in, by default this one. Empty once it has gone."""
    return read_or_empty(_OWN_CGROUPS if pid is None else f"{_PROC}/{pid}/cgroup")


class MemoryCgroup:
    """One process's, in either version of the hierarchy. Its ancestors' limits and the machine's apply too."""

    def __init__(self, membership: str) -> None:
        folders = list(_cgroups("memory", membership))
        self._limits = _existing(folders, "memory.max", "memory.high", "memory.limit_in_bytes")
        self._kills = _existing(folders, "memory.events", "memory.oom_control")[:1]
        self._meminfo = str(_PROC / "meminfo")

    @property
    def counts_own_kills(self) -> bool:
        """Otherwise `oom_kills` counts those of the whole machine."""
        return bool(self._kills)

    def oom_kills(self) -> int | None:
        return _number("oom_kill", read_or_empty(self._kills[0] if self._kills else _PROC / "vmstat"))

    def tightest(self) -> Memory | None:
        """The one that has the least left. None where the system does not say."""
        text = read_or_empty(self._meminfo)
        total, available = (1024 * (_number(name, text) or 0) for name in ("MemTotal:", "MemAvailable:"))
        found = [Memory(total - available, total)] if total else []
        for path in self._limits:
            if (limit := read_or_empty(path)).isdecimal() and 0 < int(limit) < (total or math.inf):
                stat = read_or_empty(f"{os.path.dirname(path)}/memory.stat")
                # Shared memory is listed among the cached files, but it cannot give way.
                names = ("total_rss", "total_shmem") if path.endswith("_in_bytes") else ("anon", "shmem")
                if stat:
                    used = sum(_number(name, stat) or 0 for name in names)
                    found.append(Memory(used, int(limit), is_cgroups=True, is_soft=path.endswith(".high")))
        return min(found, key=lambda memory: memory.free, default=None)


def _existing(folders: Sequence[Path], *names: str) -> list[str]:
    return [path for folder in folders for name in names if os.path.exists(path := str(folder / name))]


def _number(name: str, text: str) -> int | None:
    found = re.search(rf"^{name} +(\d+)", text, re.MULTILINE)
    return int(found[1]) if found else None


def _cgroups(controller: str, membership: str) -> Iterator[Path]:
    """The process's own, and their ancestors. A container may see only the last, which is then its own."""
    for controllers, path in re.findall(r"^\d+:([^:]*):(.*)", membership, re.MULTILINE):
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (_CGROUPS / controllers / folder for folder in (own, *own.parents))
