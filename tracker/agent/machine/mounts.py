"""This machine's filesystems, and how full they are."""

import os
import re
import zlib
from collections.abc import Sequence
from typing import NamedTuple

from tracker_proto import limits
from worker._common import machine
from worker._common.files import read_or_empty
from worker._common.text import encodable

_TABLE = "/proc/self/mountinfo"
_ROW = re.compile(r"^\d+ \d+ (\S+) \S+ (\S+) (\w+)\S* (?:\S+ )*?- (\S+) ", re.MULTILINE)
# Any other kind may be shared with other machines, and so says nothing against this one.
_LOCAL = re.compile(r"ext[234]|xfs|btrfs|zfs|f2fs|bcachefs|overlay|tmpfs|vfat|exfat|ntfs3?")
_NO_DISK = re.compile(
    r"proc|sysfs|cgroup2?|devtmpfs|devpts|mqueue|autofs|hugetlbfs|nsfs|bpf|binfmt_misc|pstore|fusectl|rpc_pipefs"
    r"|(debug|trace|security|config|efivar|selinux)fs|fuse\.lxcfs"
)
_FULL_SHARE, _FULL_BYTES = 0.02, 256 * limits.MIB  # Most filesystems refuse a write a little before their end.


class Mount(NamedTuple):
    point: str
    kind: str
    device: str = ""
    is_writable: bool = True

    @property
    def is_disk(self) -> bool:
        return not _NO_DISK.fullmatch(self.kind)

    @property
    def local_id(self) -> int:
        """The same in every container that has this filesystem. 0 if it may be a network's."""
        return zlib.crc32(f"{machine.boot_id()} {self.device}".encode()) if _LOCAL.fullmatch(self.kind) else 0


class Space(NamedTuple):
    mount: Mount
    used: int
    size: int
    """What is reserved for root is left out."""
    lacks_inodes: bool = False

    @property
    def is_full(self) -> bool:
        return self.lacks_inodes or (
            self.size > 0 and self.size - self.used <= min(_FULL_SHARE * self.size, _FULL_BYTES)
        )


def table() -> list[Mount]:
    """The deepest first. It touches none of them."""
    rows = _ROW.findall(encodable(read_or_empty(_TABLE)))
    # Of two at one point, the later hides the earlier.
    mounts = {point: Mount(_unescaped(point), kind, device, mode == "rw") for device, point, mode, kind in rows}
    return sorted(mounts.values(), key=lambda mount: -len(mount.point))


def holding(path: str, mounts: Sequence[Mount]) -> Mount | None:
    """For an absolute path without links."""
    return next((mount for mount in mounts if f"{path}/".startswith(f"{mount.point.rstrip('/')}/")), None)


def space_of(mount: Mount) -> Space:
    """It may block for ever. Raises OSError."""
    facts = os.statvfs(mount.point)
    used, free = (facts.f_blocks - facts.f_bfree) * facts.f_frsize, facts.f_bavail * facts.f_frsize
    return Space(mount, max(used, 0), max(used, 0) + free, facts.f_files > 0 and not facts.f_favail)


def _unescaped(point: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), point)
