"""One generation's GPUs: which rank uses which, what has gone wrong with them, and who else is on them."""

import collections
import math
import statistics
import time
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from tracker.agent.machine import nvml
from tracker.agent.machine.gauge import Gauge, refresh
from tracker.agent.machine.nvml import Gpu
from tracker.agent.machine.processes import Rank
from tracker_proto import limits
from tracker_proto.kinds import WarningKind
from tracker_proto.v1 import tracker_pb2 as pb
from tracker_proto.v1.vitals_pb2 import Vitals
from worker._common import console, machine
from worker._common.ranks import name_ranks
from worker._common.text import count
from worker._common.threads import Background

_GAP = 2.9
_FRESH_SECONDS = 0.1  # All ranks may fail at once, and one reading serves them.
_BEFORE_RANKS_SECONDS = 1.0  # No rank has filled a GPU this soon after its start.
_THROTTLED_READINGS = 3
_POWER_READINGS = 5  # One may fall within a step, and the next within the wait for its data.
_INTRUDER_SHARE = 0.05
_PROGRAMS_XIDS = frozenset({13, 31, 43, 45, 68, 109})
_HARMLESS_XIDS = frozenset({63, 92})  # A memory row has been replaced, and errors have been corrected.


@dataclass(frozen=True)
class GpuFacts:
    """Of the GPU of a rank that has failed."""

    number: int
    is_sure: bool = False
    """Otherwise it is the one that its local rank suggests."""
    is_in_use: bool = False
    """The driver has listed one of the rank's processes on it."""
    uuid: str = ""
    memory_total: int = 0
    fault: str = ""
    """One that has come in this generation."""
    programs_xids: Collection[int] = ()
    intruders: Mapping[int, int] = field(default_factory=dict)
    """The bytes held by each process that is not the job's."""
    neighbours: Mapping[int, int] = field(default_factory=dict)
    """Those held by each other rank."""


class GpuUse(NamedTuple):
    """One GPU, just now."""

    number: int
    utilization: int | None
    memory_free: int
    processes: int
    held: Mapping[int, int]
    """The bytes of each rank that is known to be on it."""


class LocalRanks(NamedTuple):
    """Of one launcher."""

    ranks: int
    gpus: int | None
    local_rank: int
    """That of the rank which has failed."""

    @property
    def lacks_gpus(self) -> bool:
        return self.gpus is not None and self.ranks > self.gpus


class GpuWatch:
    def __init__(self, host: str, ranks: Collection[Rank], now: float, age: float) -> None:
        """`age` is the time since the first rank was started."""
        self._host = host
        self._ranks = ranks
        self._listed = machine.visible_gpus()
        self._driver: nvml.GpuDriver | None = None
        self._visible: list[nvml.GpuIdentity] = []
        self._first: dict[int, Gpu] = {}
        self._began, self._was_first_early = time.monotonic() - age, False
        self._refreshed_at = -math.inf
        self._is_absent = self._listed == []
        self._owners: dict[int, int] = {}  # The rank of each process that has been seen on a GPU.
        self._homes: dict[int, dict[int, int]] = {}  # By rank, what it last held on each GPU.
        self._busy: set[int] = set()  # The GPUs on which any process has been seen.
        self._throttled: collections.Counter[int] = collections.Counter()
        self._watts: dict[int, list[int]] = {}  # Each GPU's latest readings.
        self._gauge = Gauge(self._read, _GAP)
        self._poll(now)

    def read(self, now: float) -> Iterator[pb.Warning]:
        if self._gauge.unanswered_for(now) >= limits.DRIVER_SECONDS:
            text = f"the GPU driver on {self._host} has not answered for {limits.DRIVER_SECONDS:g} s; check nvidia-smi"
            yield pb.Warning(kind=WarningKind.GPU_DRIVER, text=text)
        gpus = self._poll(now)
        self._place_ranks(gpus)
        for gpu in gpus:
            number = gpu.identity.number
            self._throttled[number] = self._throttled[number] + 1 if gpu.throttled else 0
            earlier = self._watts.get(number, [])[1 - _POWER_READINGS :]
            self._watts[number] = [*earlier, gpu.watts] if gpu.watts else []
            if not (users := self._describe_users(number)):
                continue
            name = f"GPU {number} on {self._host}, {users},"
            if fault := self._fault(gpu):
                yield pb.Warning(kind=WarningKind.GPU_ERRORS, subject=str(number), text=f"{name} is faulty: {fault}")
            if self._throttled[number] >= _THROTTLED_READINGS:
                heat = "" if gpu.temperature is None else f", at {gpu.temperature} °C"
                text = f"{name} is throttled ({gpu.throttled}{heat}), and may keep the other ranks waiting"
                yield pb.Warning(kind=WarningKind.GPU_THROTTLED, subject=str(number), text=text)

    def vitals(self) -> list[Vitals.Gpu]:
        return [
            Vitals.Gpu(
                index=gpu.identity.number,
                uuid=gpu.identity.uuid,
                name=gpu.identity.name,
                memory_used=gpu.memory_used,
                memory_total=gpu.memory_total,
                utilization=gpu.utilization,
                power=round(statistics.fmean(self._watts.get(gpu.identity.number) or [gpu.watts])),
                power_limit=gpu.watts_limit,
                temperature=gpu.temperature,
                throttled=gpu.throttled if self._throttled[gpu.identity.number] >= _THROTTLED_READINGS else "",
                fault=self._fault(gpu),
                is_fault_new=bool(self._fault(gpu, only_new=True)),
                ranks=self._ranks_on(gpu.identity.number),
            )
            for gpu in self._gauge.latest or ()
        ]

    def uses(self, now: float) -> list[GpuUse]:
        """In the ranks' order of them. It is empty while the latest reading is stale."""
        if not (gpus := self._gauge.latest) or self._gauge.unanswered_for(now) >= _GAP:
            return []
        self._place_ranks(gpus)
        return [
            GpuUse(gpu.identity.number, gpu.utilization, gpu.memory_free, len(gpu.processes), self._held(gpu))
            for gpu in gpus
        ]

    def facts(self, rank: Rank, ordinal: int | None) -> GpuFacts | None:
        """`ordinal` is the rank's own number for the GPU, if its error gives one."""
        self._refresh()
        gpus = {gpu.identity.number: gpu for gpu in self._gauge.latest or ()}
        self._place_ranks(gpus.values())
        homes = self._homes.get(rank.number, {})
        if ordinal is not None and len(homes) != 1:
            number = self._number_of(rank.first_gpu + ordinal)
        elif homes:
            faulty = (number for number in homes if number in gpus and self._fault(gpus[number], only_new=True))
            number = next(faulty, self._home(rank.number))
        else:
            number = self._guess(rank)
        if number is None:
            return None
        is_sure = bool(homes) or ordinal is not None or len(gpus) == 1
        if not (gpu := gpus.get(number)):
            return GpuFacts(number, is_sure)
        return GpuFacts(
            number,
            is_sure,
            is_in_use=number in homes,
            uuid=gpu.identity.uuid,
            memory_total=gpu.memory_total,
            fault=self._fault(gpu, only_new=True),
            programs_xids=sorted(_PROGRAMS_XIDS.intersection(gpu.xids)),
            intruders=self._intruders(gpu),
            neighbours={other: held for other, held in self._held(gpu).items() if other != rank.number},
        )

    def seating(self, rank: Rank) -> LocalRanks:
        self._refresh()
        # Without the driver's word, only the variable tells. The driver does not list a part of a GPU (MIG).
        return LocalRanks(len(self._ranks), len(self._visible or self._listed or ()) or None, rank.local_rank)

    def close(self) -> None:
        def close_driver() -> None:
            if self._gauge.wait(limits.DRIVER_SECONDS) and self._driver:
                self._driver.close()

        if not self._is_absent:
            Background("vitals", close_driver, console.report_crash).try_start()

    def _refresh(self) -> None:
        if not self._is_absent and time.monotonic() - self._refreshed_at >= _FRESH_SECONDS:
            refresh([self._gauge])
            self._refreshed_at = time.monotonic()

    def _poll(self, now: float) -> list[Gpu]:
        return [] if self._is_absent else self._gauge.poll(now) or []

    def _read(self) -> list[Gpu]:
        """On the gauge's thread."""
        if not self._driver:
            try:
                self._driver = nvml.GpuDriver()
            except nvml.Unavailable:
                self._is_absent = True
                return []
            self._visible = nvml.visible(self._driver.identities, self._listed)[: limits.WATCHED_GPUS]
            self._driver.listen(self._visible)
        gpus = self._driver.read(self._visible)
        if not self._first:
            self._first = {gpu.identity.number: gpu for gpu in gpus}
            self._was_first_early = time.monotonic() - self._began < _BEFORE_RANKS_SECONDS
        return gpus

    def _place_ranks(self, gpus: Collection[Gpu]) -> None:
        if not gpus:  # Most ticks bring no reading, which does not mean that the processes have gone.
            return
        on_gpus = {pid for gpu in gpus for pid in gpu.processes}
        self._owners = {pid: rank for pid, rank in self._owners.items() if pid in on_gpus}
        for rank in self._ranks:
            self._owners |= dict.fromkeys(on_gpus.intersection((rank.pid, rank.script(), *rank.family)), rank.number)
        for gpu in gpus:
            if gpu.processes:
                self._busy.add(gpu.identity.number)
            for owner, held in self._held(gpu).items():  # A GPU that is lost lists nobody, and stays its ranks'.
                self._homes.setdefault(owner, {})[gpu.identity.number] = held

    def _held(self, gpu: Gpu) -> dict[int, int]:
        """The bytes of each rank that is known to be on it."""
        held = collections.Counter[int]()
        for pid in gpu.processes.keys() & self._owners.keys():
            held[self._owners[pid]] += gpu.processes[pid]
        return held

    def _ranks_on(self, number: int) -> list[int]:
        return [rank for rank in sorted(self._homes) if self._home(rank) == number]

    def _home(self, rank: int) -> int:
        """A rank often has a small context on GPU 0 too."""
        return max(self._homes[rank], key=self._homes[rank].__getitem__)

    def _guess(self, rank: Rank) -> int | None:
        return self._number_of(0 if len(self._visible or self._listed or ()) == 1 else rank.local_rank)

    def _number_of(self, place: int) -> int | None:
        if self._visible:
            return self._visible[place].number if place < len(self._visible) else None
        if self._listed is None:
            return place
        return int(self._listed[place]) if place < len(self._listed) and self._listed[place].isdecimal() else None

    def _describe_users(self, number: int) -> str:
        if known := self._ranks_on(number):
            return f"used by {name_ranks(known)}"
        if self._homes or number not in self._busy:  # Only in a container are the ranks on a GPU unrecognised.
            return ""
        likely = [rank.number for rank in self._ranks if self._guess(rank) == number]
        return f"probably used by {name_ranks(likely)}" if likely else ""

    def _fault(self, gpu: Gpu, only_new: bool = False) -> str:
        """Counters go by what they have risen in this generation. A state may date from before it."""
        first = self._first.get(gpu.identity.number, gpu)
        before, state = first.ecc_errors, "" if only_new and gpu.state == first.state else gpu.state
        rise = gpu.ecc_errors - before if gpu.ecc_errors is not None and before is not None else 0
        xids = [f"Xid {xid}" for xid in gpu.xids if xid not in _PROGRAMS_XIDS | _HARMLESS_XIDS]
        return ", ".join(filter(None, (count(rise, "uncorrectable ECC error") if rise > 0 else "", *xids, state)))

    def _intruders(self, gpu: Gpu) -> dict[int, int]:
        """Where the driver's ids are not ours, only a process that was there before the ranks is known to be none."""
        least = max(_INTRUDER_SHARE * gpu.memory_total, 1)
        earlier = self._first.get(gpu.identity.number, gpu).processes if self._was_first_early else {}
        return {
            pid: held
            for pid, held in gpu.processes.items()
            if pid not in self._owners and held >= least and (self._homes or earlier.get(pid, 0) >= least)
        }
