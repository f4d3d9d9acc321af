"""The disks that one generation uses: which will fill up, which does not answer, and which was full at a failure."""

import contextlib
import os
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from tracker.agent.machine import mounts
from tracker.agent.machine.forecast import Forecast, roughly
from tracker.agent.machine.gauge import Gauge, refresh
from tracker.agent.machine.mounts import Mount, Space
from tracker.vitals import part_of
from tracker_proto import limits
from tracker_proto.kinds import WarningKind
from tracker_proto.v1 import tracker_pb2 as pb

SHARED_MEMORY = "/dev/shm"
_FILLING_GAP, _LOCAL_GAP, _NETWORK_GAP = 0.9, 4.9, 9.9  # A file server is asked by every machine of the job.
_FILLING_SECONDS, _FIRST_READINGS = 600.0, 4
_URGENT_GAP, _URGENT_SECONDS = 0.4, 30.0
_DEAD_SECONDS = 20.0
_RECENT_SECONDS = 15.0
_MOST_WORDS = 64
# Some of these are always full, and no job writes there.
_SYSTEMS = re.compile(r"/(boot|efi|etc|proc|run|snap|sys|dev(?!/shm$))(/|$)")


@dataclass(frozen=True)
class FullDisk:
    space: Space
    is_sure: bool = True
    """Otherwise it is full, but nothing shows that the rank wrote to it."""
    may_be_a_networks: bool = False
    """The rank may have written to a file server instead, which can refuse a write while it seems to have room."""


class _Disk:
    def __init__(self, mount: Mount) -> None:
        self.mount = mount
        self.gauge = Gauge(partial(mounts.space_of, mount), _LOCAL_GAP if mount.local_id else _NETWORK_GAP)
        self.forecast = Forecast()
        self.is_written = False
        self.readings = self.used = 0
        self.full: tuple[float, Space] | None = None

    def lately(self, now: float) -> Space | None:
        """A script that fails may remove what it was writing, so a reading from just before may say more."""
        return self.full[1] if self.full and now - self.full[0] <= _RECENT_SECONDS else self.gauge.latest


class DiskWatch:
    def __init__(self, host: str, command: Sequence[str]) -> None:
        self._host = host
        self._mounts = mounts.table()
        self._disks: dict[str, _Disk] = {}  # By device.
        self._others: dict[str, _Disk] = {}
        has_shared_memory = any(mount.point == SHARED_MEMORY for mount in self._mounts)
        self._shared_memory = self._watch(SHARED_MEMORY, is_written=True) if has_shared_memory else None
        # A checkpoint may be open too briefly to be seen, but the command often names its folder, which then changes.
        words = (word.rpartition("=")[2] for word in command[1:])
        named = [word for word in words if not (word.startswith("-") or word.endswith(".py"))][:_MOST_WORDS]
        self._named = Gauge(lambda: {os.path.realpath(path): _changed_at(path) for path in named}, _NETWORK_GAP)
        self._first_changed_at: dict[str, int] = {}
        with contextlib.suppress(OSError):  # These need no answer from a mount, which may be dead already.
            self._watch(os.getcwd(), is_written=True)
            for path in named:
                self._watch(os.path.abspath(path), is_written=False)
        self.local_ids = sorted({mount.local_id for mount in self._writable()} - {0})

    @property
    def shared_memory(self) -> Space | None:
        return self._shared_memory.gauge.latest if self._shared_memory else None

    @property
    def written(self) -> list[Space]:
        return [disk.gauge.latest for disk in self._written() if disk.gauge.latest]

    @property
    def is_urgent(self) -> bool:
        """A disk is about to fill. A reading is judged a tick after it was taken, so ticks must be short."""
        return any(disk.gauge.gap == _URGENT_GAP for disk in self._disks.values())

    def note(self, paths: Collection[tuple[str, bool]]) -> None:
        """Takes the paths that ranks have open, and whether for writing."""
        for folder, is_written in {(os.path.dirname(path), is_written) for path, is_written in paths}:
            self._watch(folder, is_written)

    def read(self, now: float) -> Iterator[pb.Warning]:
        for path, changed_at in (self._named.poll(now) or {}).items():
            self._watch(path, is_written=changed_at != self._first_changed_at.setdefault(path, changed_at))
        for disk in self._disks.values():
            if (space := disk.gauge.poll(now)) and disk.is_written and space.size:
                yield from self._judge(disk, space, now)
            if (seconds := disk.gauge.unanswered_for(now)) >= _DEAD_SECONDS:
                point, kind = disk.mount.point, disk.mount.kind
                text = f"the mount {point} ({kind}) on {self._host} has not answered for {seconds:.0f} s"
                yield pb.Warning(
                    kind=WarningKind.MOUNT, subject=point, text=f"{text}; a rank that touches it will hang"
                )

    def shared_memory_at_failure(self, now: float) -> Space | None:
        if not self._shared_memory:
            return None
        refresh([self._shared_memory.gauge])
        return self._shared_memory.lately(now)

    def of_path(self, path: str) -> Space | None:
        """The disk that holds it, just now."""

        def read() -> Space | None:
            mount = mounts.holding(os.path.realpath(path), mounts.table())
            return mounts.space_of(mount) if mount else None

        refresh([gauge := Gauge(read)])
        return gauge.latest

    def full_at_failure(self, now: float) -> FullDisk | None:
        self._mounts = mounts.table()
        candidates = [mount for mount in self._writable() if not _SYSTEMS.match(mount.point)]
        for mount in candidates:
            self._others.setdefault(mount.device, self._disks.get(mount.device) or _Disk(mount))
        for disks, is_sure in ((self._written(), True), (list(self._others.values()), False)):
            refresh(disk.gauge for disk in disks)
            if full := [space for disk in disks if (space := disk.lately(now)) and space.is_full]:
                has_networks = not all(mount.local_id for mount in candidates)
                is_only = is_sure and len(full) == 1
                return FullDisk(full[0], is_only, may_be_a_networks=has_networks and not is_only)
        return None

    def _written(self) -> list[_Disk]:
        return [disk for disk in self._disks.values() if disk.is_written and disk is not self._shared_memory]

    def _writable(self) -> list[Mount]:
        """One mount of each filesystem."""
        by_device = {mount.device: mount for mount in self._mounts if mount.is_disk and mount.is_writable}
        return list(by_device.values())[-limits.KNOWN_DISKS :]

    def _watch(self, path: str, is_written: bool) -> _Disk | None:
        mount = mounts.holding(path, self._mounts)
        if mount and mount.kind == "autofs":  # What is there has been mounted since.
            self._mounts = mounts.table()
            mount = mounts.holding(path, self._mounts)
        if not (mount and mount.is_disk):
            return None
        is_written &= mount.is_writable
        is_wanted = is_written or not mount.local_id  # A network's can hang a reader too.
        if is_wanted and mount.device not in self._disks and len(self._disks) < limits.WATCHED_DISKS:
            self._disks[mount.device] = _Disk(mount)
        if disk := self._disks.get(mount.device):
            disk.is_written |= is_written
        return disk

    def _judge(self, disk: _Disk, space: Space, now: float) -> Iterator[pb.Warning]:
        point, is_local = disk.mount.point, bool(disk.mount.local_id)
        if is_local:
            rate = (space.used - disk.used) / disk.gauge.gap
            is_filling = disk.readings < _FIRST_READINGS or rate * _FILLING_SECONDS > space.size - space.used
            is_urgent = disk.readings > 0 and rate * _URGENT_SECONDS > space.size - space.used
            disk.gauge.gap = _URGENT_GAP if is_urgent else _FILLING_GAP if is_filling else _LOCAL_GAP
            disk.readings, disk.used = disk.readings + 1, space.used
        if space.is_full:
            disk.full = now, space
        left = disk.forecast.seconds_left(space.used, space.size, now)
        if left is not None or space.is_full:
            how = "is full" if space.is_full else f"will be full in {roughly(left or 0)} at this rate"
            name = point if disk is self._shared_memory else f"the disk {point}"
            text = f"{name} on {self._host} {how}: {describe_space(space)}"
            share = space.used / space.size
            yield pb.Warning(kind=WarningKind.DISK, subject=point, text=text, job_wide=not is_local, share=share)


def _changed_at(path: str) -> int:
    """0 if it is not there. It is only compared with itself, so a file server's clock may be wrong."""
    with contextlib.suppress(OSError):
        return os.stat(path).st_mtime_ns
    return 0


def describe_space(space: Space) -> str:
    return "it has no inodes left" if space.lacks_inodes else f"{part_of(space.used, space.size)} is in use"
