"""What this launcher may use of its machine. A container's limits count, which `os` does not know of."""

import contextlib
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def bound_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def cpu_quota() -> float:
    """In cores."""
    quotas = [math.inf]
    for folder in _cgroups("cpu"):
        words = read(folder / "cpu.max").split() or [read(folder / f"cpu.cfs_{one}_us") for one in ("quota", "period")]
        with contextlib.suppress(ValueError, ZeroDivisionError):
            quotas.append(int(words[0]) / int(words[1]))
    return min(quota for quota in quotas if quota > 0)


def free_memory() -> float:
    """In bytes. Cached files give way, so they count as free."""
    machines = re.search(r"^MemAvailable: +(\d+) kB", read(Path("/proc/meminfo")), re.MULTILINE)
    free = [1024 * int(machines[1]) if machines else math.inf]
    for folder in _cgroups("memory"):
        most = read(folder / "memory.max") or read(folder / "memory.limit_in_bytes")
        used = re.search(r"^(?:anon|total_rss) (\d+)", read(folder / "memory.stat"), re.MULTILINE)
        if most.isdecimal() and used:
            free.append(int(most) - int(used[1]))
    return min(free)


def _cgroups(controller: str) -> Iterator[Path]:
    """This process's, and their ancestors, in either version of the hierarchy."""
    for line in read(_OWN_CGROUPS).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (_CGROUPS / controllers / folder for folder in (own, *own.parents))


def read(path: Path | str) -> str:
    """One of the kernel's files. Empty if there is none."""
    try:
        return Path(path).read_text().strip()
    except OSError:
        return ""
