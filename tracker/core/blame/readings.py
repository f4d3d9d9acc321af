"""What each launcher last said of its machine in one generation, and what that adds to a verdict."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from tracker.core.blame.causes import Cause, Explanation, Remark
from tracker.core.model.context import Context
from tracker.core.model.member import Member
from tracker.core.model.notices import Measured
from tracker.vitals import NEARLY_FULL, describe_vitals, memory_share, part_of
from tracker_proto import limits
from tracker_proto.errors import ProtocolError
from tracker_proto.v1 import tracker_pb2 as pb
from tracker_proto.v1.vitals_pb2 import Evidence, Vitals


@dataclass(frozen=True)
class _FullMemory(Remark):
    vitals: Vitals

    def words(self) -> str:
        used = part_of(self.vitals.memory_used, self.vitals.memory_limit)
        return f"It probably ran out of memory: at its last reading, {used} was in use"

    def sentence(self, original: str) -> str:
        return f"{original}. {self.words()}"


@dataclass(frozen=True)
class _FaultyGpu(Explanation):
    gpu: Vitals.Gpu
    kind = pb.KIND_GPU_FAULT

    def words(self) -> str:
        return f"GPU fault on GPU {self.gpu.index}: {self.gpu.fault}"

    def about_host(self) -> Evidence:
        return Evidence(is_hardwares=True)


class Readings:
    """They are not journalled. A launcher tells its own again on each new stream."""

    def __init__(self, context: Context, own_machine: str) -> None:
        self._context = context
        self._own_machine = own_machine
        self._by_host: dict[str, dict[Member, Vitals]] = {}

    def hear(self, member: Member, vitals: Vitals) -> None:
        if vitals.ByteSize() > limits.VITALS_BYTES:
            raise ProtocolError(f"a machine's vitals may take {limits.VITALS_BYTES:,} bytes")
        host = member.join.machine
        self._by_host.setdefault(host, {})[member] = kept = Vitals()
        kept.CopyFrom(vitals)  # Or the whole message that brought it would stay in memory.
        kept.host = host
        if host == self._own_machine:
            self._context.emit(Measured(_merged(self._by_host[host].values())))

    def of_hosts(self, apart_from: Collection[str] = ()) -> list[Vitals]:
        return [_merged(own.values()) for host, own in self._by_host.items() if host not in apart_from]

    def add_to(self, failure: pb.Failure, owner: Member) -> None:
        """For the failures that no launcher has examined, because it was gone or because nothing had exited."""
        if failure.no_culprit or not (vitals := self._by_host.get(owner.join.machine, {}).get(owner)):
            return
        if failure.kind == pb.KIND_SILENCE:
            failure.last_reading[:] = describe_vitals(vitals)
            if memory_share(vitals) >= NEARLY_FULL:
                Cause.of(failure.kind, failure.cause, _FullMemory(vitals)).write_to(failure)
        elif failure.kind == pb.KIND_HANG and (gpu := _faulty_gpu(vitals, failure.rank)):
            Cause.of(failure.kind, failure.cause, _FaultyGpu(gpu)).write_to(failure)


def _faulty_gpu(vitals: Vitals, rank: int) -> Vitals.Gpu | None:
    return next((gpu for gpu in vitals.gpus if gpu.is_fault_new and rank in gpu.ranks), None)


def _merged(launchers: Iterable[Vitals]) -> Vitals:
    """Launchers on one host may each have their own cgroup and GPUs. The tightest memory stands for all."""
    first, *rest = sorted(launchers, key=memory_share, reverse=True)
    if not rest:
        return first
    merged = Vitals()
    merged.CopyFrom(first)
    gpus, mounts = {gpu.uuid or gpu.index: gpu for gpu in merged.gpus}, {disk.mount for disk in merged.disks}
    for other in rest:
        merged.disks.extend(disk for disk in other.disks if disk.mount not in mounts)
        mounts.update(disk.mount for disk in other.disks)
        for gpu in other.gpus:
            if known := gpus.get(gpu.uuid or gpu.index):
                known.ranks.extend(gpu.ranks)
            else:
                merged.gpus.append(gpu)
                gpus[gpu.uuid or gpu.index] = merged.gpus[-1]
    merged.gpus.sort(key=lambda gpu: gpu.index)
    return merged
