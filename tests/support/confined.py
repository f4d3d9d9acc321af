"""Small cgroups and filesystems of a test's own, so that running out of them harms nothing else."""

import contextlib
import itertools
import os
import re
import shlex
import signal
from pathlib import Path

import pytest

from support.lab import eventually
from support.network import need

MIB = 1024 * 1024
_ROOT = Path("/sys/fs/cgroup")
_numbers = itertools.count()


class Cgroup:
    def __init__(self, megabytes):
        need(root=True)
        own = re.search(r"^\d+:memory:/(.*)", Path("/proc/self/cgroup").read_text(), re.M)
        # In version 2, only the root may have both processes and limited children.
        self.folder = (_ROOT / "memory" / own[1] if own else _ROOT) / f"tracker-test-{os.getpid()}-{next(_numbers)}"
        limit, swap = ("memory.limit_in_bytes", "memory.swappiness") if own else ("memory.max", "memory.swap.max")
        try:
            self.folder.mkdir()
            (self.folder / limit).write_text(str(megabytes * MIB))
        except OSError as error:
            with contextlib.suppress(OSError):
                self.folder.rmdir()
            pytest.skip(f"needs a memory cgroup of its own: {error}")
        with contextlib.suppress(OSError):
            (self.folder / swap).write_text("0")

    @property
    def prefix(self):
        """The words that run a command in it."""
        return ["sh", "-c", f'echo $$ > {shlex.quote(str(self.folder))}/cgroup.procs && exec "$@"', "-"]

    def kill(self):
        """As Kubernetes ends a container. It holds only what this test has put there. Returns whether it was empty."""
        pids = (self.folder / "cgroup.procs").read_text().split()
        for number in (signal.SIGSTOP, signal.SIGKILL):  # So that none of them sees another die.
            for pid in pids:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(int(pid), number)
        return not pids

    def close(self):
        eventually(self.kill, "the cgroup to be empty")
        eventually(self._remove, "the cgroup to go")

    def _remove(self):
        with contextlib.suppress(OSError):
            self.folder.rmdir()
        return not self.folder.exists()


def with_tmpfs(point, options):
    """The words that run a command with a filesystem that only it can see."""
    need("unshare", "mount", root=True)
    Path(point).mkdir(exist_ok=True)
    mount = f"mount -t tmpfs -o {options} small {shlex.quote(str(point))}"
    return ["unshare", "--mount", "sh", "-c", f'{mount} && exec "$@"', "-"]


def with_dead_mount(point):
    """Likewise, with a FUSE filesystem whose server never answers. Whoever touches it hangs, until killed."""
    need("unshare", "mount", root=True)
    if not os.access("/dev/fuse", os.W_OK):
        pytest.skip("needs /dev/fuse")
    Path(point).mkdir(exist_ok=True)
    mount = f"mount -ci -t fuse -o fd=9,rootmode=40000,user_id=0,group_id=0 dead {shlex.quote(str(point))}"
    return ["unshare", "--mount", "sh", "-c", f'exec 9<>/dev/fuse && {mount} && exec "$@"', "-"]
