"""Reads one generation's machine, and tells the tracker its warnings and only the changes that matter."""

import asyncio
import collections
import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from tracker.agent.machine.changes import differ
from tracker.agent.machine.disks import DiskWatch, FullDisk
from tracker.agent.machine.forecast import Forecast, roughly
from tracker.agent.machine.gauge import rationed
from tracker.agent.machine.gpu_watch import GpuFacts, GpuUse, GpuWatch, LocalRanks
from tracker.agent.machine.links import LinkWatch
from tracker.agent.machine.memory import MemoryFacts, MemoryWatch
from tracker.agent.machine.mounts import Space
from tracker.agent.machine.processes import Rank
from tracker.vitals import memory_share
from tracker_proto import limits
from tracker_proto.kinds import WarningKind
from tracker_proto.v1 import tracker_pb2 as pb
from tracker_proto.v1.vitals_pb2 import Vitals
from worker._client.link import Link
from worker._common import console, procfs
from worker._common.text import encodable

# A machine on which nothing changes is read less often.
_FIRST_TICK, _BUSY_TICK, _CALM_TICK = 0.25, 0.5, 1.0
_BUSY_GAP, _CALM_GAP = 0.9, 4.9  # A little under a whole number of ticks.
_YOUNG_SECONDS = 3.0
_URGENT_SHARE = 0.8
_MESSAGES_PER_SECOND = 100  # From all of a job's machines together, unless memory is running out.


class _Chore:
    """A reading of /proc, which cannot block, and whose cost grows with the ranks' processes and files."""

    def __init__(self, work: Callable[[], None]) -> None:
        self._work = work
        self._done_at = -math.inf
        self._cpu_seconds = 0.0

    def do_if_due(self, now: float, is_busy: bool, is_urgent: bool = False) -> bool:
        if not is_urgent and now < self._done_at + rationed(_BUSY_GAP if is_busy else _CALM_GAP, self._cpu_seconds):
            return False
        began = time.thread_time()
        self._work()
        self._done_at, self._cpu_seconds = now, time.thread_time() - began
        return True


class Monitor:
    def __init__(
        self,
        link: Link,
        clock: Callable[[], float],
        command: Sequence[str],
        has_virtual_local_rank: bool,
        age: float,
        earlier_kills: int | None,
    ) -> None:
        """The first rank was started `age` seconds ago, when the kernel had counted `earlier_kills` for memory."""
        self._link = link
        self._clock = clock
        self._has_virtual_local_rank = has_virtual_local_rank
        self._host = host = link.session.join.machine
        self._ranks: dict[int, Rank] = {}
        self._tree = procfs.ProcessTree()
        self._memory = MemoryWatch(host, self._ranks.values(), earlier_kills)
        self._disks = DiskWatch(host, command)
        self._gpus = GpuWatch(host, self._ranks.values(), clock(), age)
        self._links = LinkWatch(host)
        self._files: collections.defaultdict[int, Forecast] = collections.defaultdict(Forecast)
        self._families_chore = _Chore(self._read_families)
        self._files_chore = _Chore(self._read_files)
        self._warnings: dict[tuple[str, str], pb.Warning] = {}
        self._warnings_told = 0
        self._telling_due = -math.inf
        self._young_until = clock() + _YOUNG_SECONDS
        self._tick = _FIRST_TICK
        self._told: Vitals | None = None
        self._stream = link.stream_number
        self._harmless = console.Harmless()

    def add(self, seat: int, pid: int, script: Callable[[], int]) -> None:
        rank, local_rank = self._link.seat().rank + seat, self._link.seat().local_rank + seat
        self._ranks[seat] = Rank(rank, local_rank, local_rank if self._has_virtual_local_rank else 0, pid, script)

    def remove(self, seat: int) -> None:
        self._ranks[seat].runs = False

    def scene(self, seat: int) -> "FailureSite":
        return FailureSite(self._ranks[seat], self._memory, self._disks, self._gpus, self._clock())

    def gpus(self) -> list[GpuUse]:
        return self._gpus.uses(self._clock())

    async def watch(self) -> None:
        self._take(self._disks.read)  # Its threads will have answered by the first tick.
        while True:
            await asyncio.sleep(self._tick)
            self._take(self._read_memory, self._read_open_files, self._disks.read, self._gpus.read, self._links.read)
            self._tell()

    def tell_now(self) -> None:
        if not self._disks.shared_memory:
            self._disks.shared_memory_at_failure(self._clock())
        self._memory.measure()
        self._read_families()
        self._take(self._memory.read)
        self._told = None
        self._tell()

    def close(self) -> None:
        self._gpus.close()

    def _take(self, *readings: Callable[[float], Iterator[pb.Warning]]) -> None:
        for read in readings:
            with self._harmless:
                for warning in read(self._clock()):
                    if len(self._warnings) < limits.WARNINGS:
                        self._warnings.setdefault((warning.kind, warning.subject), warning)

    def _running(self) -> list[Rank]:
        return [rank for rank in self._ranks.values() if rank.runs]

    def _read_families(self) -> None:
        self._tree.refresh()
        for rank in self._running():
            rank.read_memory(self._tree.family(rank.pid, limits.PROBED_PROCESSES))
        self._memory.note_ranks_read()

    def _read_files(self) -> None:
        for rank in self._running():
            rank.read_files()
            rank.read_cgroup()
        self._disks.note([pair for rank in self._running() for pair in rank.paths.items()])

    def _read_memory(self, now: float) -> Iterator[pb.Warning]:
        self._tick = _CALM_TICK
        self._memory.count_kills(now)
        self._memory.measure()
        is_busy = now < self._young_until or self._memory.has_moved
        self._families_chore.do_if_due(now, is_busy, self._memory.has_outgrown_ranks)
        self._tick = _BUSY_TICK if is_busy or self._disks.is_urgent else _CALM_TICK
        yield from self._memory.read(now)

    def _read_open_files(self, now: float) -> Iterator[pb.Warning]:
        has_many = any(one.open_files * 4 > one.open_files_limit > 0 for one in self._running())
        if not self._files_chore.do_if_due(now, is_busy=has_many or now < self._young_until):
            return
        for rank in self._running():
            used, limit = rank.open_files, rank.open_files_limit
            if limit and (left := self._files[rank.number].seconds_left(used, limit, now)) is not None:
                text = f"rank {rank.number} on {self._host} will run out of open files in {roughly(left)} at this rate"
                yield pb.Warning(
                    kind=WarningKind.OPEN_FILES, text=f"{text}: it has {used:,}, and `ulimit -n` is {limit:,}"
                )

    def _tell(self) -> None:
        if self._stream != (stream := self._link.stream_number):
            self._stream, self._told, self._warnings_told = stream, None, 0
        vitals, warnings = self._vitals(), list(self._warnings.values())[self._warnings_told :]
        is_due = self._clock() >= self._telling_due or memory_share(vitals) >= _URGENT_SHARE
        if warnings or self._told is None or (is_due and differ(self._told, vitals)):
            self._telling_due = self._clock() + self._link.seat().node_count / _MESSAGES_PER_SECOND
            self._told, self._warnings_told = vitals, len(self._warnings)
            self._link.tell_seen(pb.Seen(vitals=vitals, warnings=warnings))

    def _vitals(self) -> Vitals:
        facts, shared = self._memory.tightest, self._disks.shared_memory
        nearest = max(self._running(), key=lambda rank: rank.open_files / (rank.open_files_limit or 1), default=None)
        return Vitals(
            memory_used=facts.memory.used if facts.memory else 0,
            memory_limit=facts.memory.limit if facts.memory else 0,
            memory_held=sum(facts.held.values()) // (len(facts.held) or 1),
            memory_room=facts.room,
            shared_memory=_as_disk(shared) if shared else None,
            disks=map(_as_disk, self._disks.written),
            local_disks=self._disks.local_ids,
            gpus=self._gpus.vitals(),
            open_files=nearest.open_files if nearest else 0,
            open_files_limit=nearest.open_files_limit if nearest else 0,
            link_errors=self._links.errors,
        )


@dataclass(frozen=True)
class FailureSite:
    """The machine as one rank's failure finds it. Each part is read only if it is asked for, and within a deadline."""

    _rank: Rank
    _memory: MemoryWatch
    _disks: DiskWatch
    _gpus: GpuWatch
    _now: float

    @property
    def open_files_limit(self) -> int:
        return self._rank.open_files_limit

    def memory(self) -> MemoryFacts:
        return self._memory.facts(self._rank, self._now)

    def shared_memory(self) -> Space | None:
        return self._disks.shared_memory_at_failure(self._now)

    def disk_of(self, path: str) -> Space | None:
        return self._disks.of_path(os.path.join(self._rank.folder, path))

    def full_disk(self) -> FullDisk | None:
        return self._disks.full_at_failure(self._now)

    def gpu(self, ordinal: int | None = None) -> GpuFacts | None:
        return self._gpus.facts(self._rank, ordinal)

    def seating(self) -> LocalRanks:
        return self._gpus.seating(self._rank)


def _as_disk(space: Space) -> Vitals.Disk:
    return Vitals.Disk(mount=encodable(space.mount.point), used=space.used, size=space.size)
