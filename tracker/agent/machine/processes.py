"""What a rank's processes hold.

Only /proc is read. psutil's `open_files` would also look at each file, whose mount may be dead.
"""

import contextlib
import os
import re
import resource
import signal
import stat
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import psutil

from tracker.agent.machine import cgroups
from worker._common.files import read_or_empty

_MOST_FILES = 4096


@dataclass
class Rank:
    """One seat, and the latest that has been read of it."""

    number: int
    local_rank: int
    first_gpu: int
    """Which of the launcher's GPUs it calls 0."""
    pid: int
    script: Callable[[], int]
    """Gives the id of its script, which is further down if `pid` is a wrapper."""
    runs: bool = True
    family: Sequence[int] = ()
    held: int = 0
    """The memory of all its processes."""
    largest: int = 0
    """The id of the one that holds the most."""
    membership: str = ""
    folder: str = ""
    open_files: int = 0
    open_files_limit: int = 0
    paths: dict[str, bool] = field(default_factory=dict)
    """The files that it has open, and whether for writing."""
    _processes: dict[int, psutil.Process] = field(default_factory=dict)

    @property
    def helpers(self) -> set[int]:
        return set(self.family) - {self.pid, self.script()}

    def read_memory(self, family: Sequence[int]) -> None:
        """A process that is dying has given its memory back already, and the reading before that is worth more."""
        known, self._processes, sizes = self._processes, {}, {}
        for pid in family:
            with contextlib.suppress(psutil.Error):
                self._processes[pid] = process = known.get(pid) or psutil.Process(pid)
                memory = process.memory_info()
                sizes[pid] = memory.rss - getattr(memory, "shared", 0)
        if sizes.get(self.script()):
            self.family, self.held, self.largest = family, sum(sizes.values()), max(sizes, key=sizes.__getitem__)

    def read_cgroup(self) -> None:
        """Version 1 shows a process that is exiting in the root cgroup, where its kill is not counted."""
        pid = self.script()
        if (membership := cgroups.membership(pid)) and not is_dying(pid):
            self.membership = membership

    def read_files(self) -> None:
        pid = self.script()
        with contextlib.suppress(OSError):
            self.folder, numbers = os.readlink(f"/proc/{pid}/cwd"), os.listdir(f"/proc/{pid}/fd")
            self.open_files, self.paths = len(numbers), dict(sorted(_paths(pid, numbers[:_MOST_FILES])))
            self.open_files_limit = max(resource.prlimit(pid, resource.RLIMIT_NOFILE)[0], 0)


def is_dying(pid: int) -> bool:
    """Also if it has gone. One that has been killed may take many seconds to give back its memory."""
    status = read_or_empty(f"/proc/{pid}/status")
    masks = re.findall(r"^S(?:ig|hd)Pnd:\s+(\w+)", status, re.MULTILINE)
    return "VmRSS:" not in status or any(int(mask, 16) >> (signal.SIGKILL - 1) & 1 for mask in masks)


def _paths(pid: int, numbers: Sequence[str]) -> Iterator[tuple[str, bool]]:
    for number in numbers:
        with contextlib.suppress(OSError):
            if (path := os.readlink(link := f"/proc/{pid}/fd/{number}")).startswith("/"):
                yield path, bool(os.lstat(link).st_mode & stat.S_IWUSR)
