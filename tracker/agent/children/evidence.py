"""What a launcher can find out about a failure. Each type holds its facts, and is the one place that words them."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from tracker.agent.machine.disks import SHARED_MEMORY, FullDisk, describe_space
from tracker.agent.machine.gpu_watch import GpuFacts, LocalRanks
from tracker.agent.machine.memory import MemoryFacts, describe_holders
from tracker.agent.machine.mounts import Space
from tracker.agent.setup import bare_calls
from tracker.core.blame.causes import Explanation, Remark
from tracker.vitals import size
from tracker_proto.v1 import tracker_pb2 as pb
from tracker_proto.v1 import vitals_pb2
from worker._common.ranks import name_ranks
from worker._common.text import count, cut, some
from worker._common.tracebacks import KernelAssertion

_LATE_LINE = "so the Python line may be wrong; CUDA_LAUNCH_BLOCKING=1 shows the right one"
_RANK_FOR_EACH_GPU = "Start one rank for each GPU, with `-n gpu`"
_OWN_GPU = 'torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))'

# ---- Memory ----


@dataclass(frozen=True)
class OomKill(Explanation):
    facts: MemoryFacts
    is_sure: bool = True
    """Otherwise the kernel's kill may have hit another job."""
    has_hit_helper: bool = False
    is_loaders: bool = False
    kind = pb.KIND_OUT_OF_MEMORY

    def words(self) -> str:
        memory, victim = self.facts.memory, "one of its helper processes" if self.has_hit_helper else "it"
        words = f"out of memory: the kernel killed {victim}"
        if not self.is_sure:
            words = "probably out of memory: a helper was killed, soon after the kernel had killed a process"
        if memory and not memory.is_soft:
            words += f" at the {'cgroup' if memory.is_cgroups else 'machine'}'s limit of {size(memory.limit)}"
        if holders := describe_holders(self.facts, "held", shown=8):
            was_sudden = memory and memory.used < memory.limit / 2
            when = "Most of that was taken at once: just before" if was_sudden else "At the last reading"
            words += f". {when}, {holders}"
        helpers = "data loader workers" if self.is_loaders else "helpers"
        remedy = f"Use fewer or smaller {helpers}" if self.has_hit_helper else "Hold less in each rank"
        return f"{words}. {remedy}, or ask for more memory"

    def about_host(self) -> vitals_pb2.Evidence:
        return vitals_pb2.Evidence(memory_room=self.facts.room if self.is_sure else 0)


@dataclass(frozen=True)
class RefusedAllocation(Explanation):
    facts: MemoryFacts
    kind = pb.KIND_OUT_OF_MEMORY

    def words(self) -> str:
        limit = f"the limit is {size(self.facts.memory.limit)}" if self.facts.memory else ""
        parts = "out of memory: an allocation was refused", limit, describe_holders(self.facts, "held")
        return f"{'; '.join(filter(None, parts))}. Check its size, and `ulimit -v`"


class NearbyKill(Remark):
    def words(self) -> str:
        return "just before, the kernel had killed a process on this machine for want of memory"


# ---- Disks and files ----


@dataclass(frozen=True)
class FullSharedMemory(Explanation):
    total: int
    is_sure: bool
    kind = pb.KIND_SHARED_MEMORY_FULL

    def words(self) -> str:
        total = f": its size is {size(self.total)}" if self.total else ""
        return (
            f"{SHARED_MEMORY} is {'' if self.is_sure else 'probably '}full{total}. Raise that with Docker's --shm-size "
            "or a Kubernetes emptyDir of medium Memory, or use fewer loader workers"
        )

    def about_host(self) -> vitals_pb2.Evidence:
        return vitals_pb2.Evidence(shared_memory_size=self.total)


@dataclass(frozen=True)
class SmallSharedMemory(Remark):
    total: int

    def words(self) -> str:
        return f"a full {SHARED_MEMORY} is one reason for that, and its size is only {size(self.total)}"


@dataclass(frozen=True)
class NoSpace(Explanation):
    full: FullDisk | None
    last_words: str = ""
    """The printed line that it rests on, if it does."""
    kind = pb.KIND_DISK_FULL

    def words(self) -> str:
        if not self.full:
            return "disk full: which one is not known, since none is full now. Check where the script writes"
        space = self.full.space
        which = f"{'' if self.full.is_sure else 'probably '}{space.mount.point} ({space.mount.kind})"
        state = f"{describe_space(space)}{'' if space.is_full else ' by now'}"
        return f"disk full: {which}, where {state}. Make room, or write elsewhere"

    def sentence(self, original: str) -> str:
        return super().sentence(f"{original} (it last printed: {self.last_words})" if self.last_words else original)

    def about_host(self) -> vitals_pb2.Evidence:
        is_known = self.full and not self.full.may_be_a_networks
        return vitals_pb2.Evidence(local_disk=self.full.space.mount.local_id if self.full and is_known else 0)


@dataclass(frozen=True)
class QuotaUsedUp(Explanation):
    """A quota follows its user to every machine, so it says nothing of the host."""

    space: Space | None
    kind = pb.KIND_DISK_FULL

    def words(self) -> str:
        where = f" on {self.space.mount.point}" if self.space else ""
        return f"disk full: the quota{where} is used up. Remove files, or write elsewhere"


@dataclass(frozen=True)
class NearbyFullDisk(Remark):
    space: Space

    def words(self) -> str:
        return f"if that was a write to a file, the reason may be that the disk {self.space.mount.point} is full"


@dataclass(frozen=True)
class FewDescriptors(Remark):
    limit: int

    def words(self) -> str:
        return "close files sooner, or raise `ulimit -n`" + (f", which is {self.limit:,}" if self.limit else "")


# ---- GPUs ----


@dataclass(frozen=True)
class GpuFault(Explanation):
    gpu: GpuFacts | None
    fault: str
    is_hardwares: bool
    kind = pb.KIND_GPU_FAULT

    def words(self) -> str:
        return f"GPU fault{_on(self.gpu)}: {self.fault}. Have this machine checked, or run without it"

    def about_host(self) -> vitals_pb2.Evidence:
        return vitals_pb2.Evidence(is_hardwares=self.is_hardwares)


@dataclass(frozen=True)
class FullGpu(Explanation):
    """The rank has filled it by itself, as far as is known. Each subclass is another reason."""

    gpu: GpuFacts | None
    kind = pb.KIND_GPU_OUT_OF_MEMORY

    def words(self) -> str:
        return f"out of GPU memory{_on(self.gpu)}{self._why()}"

    def _why(self) -> str:
        return ". Use a smaller batch or model"


@dataclass(frozen=True)
class HugeRequest(FullGpu):
    asked: int
    total: int

    def _why(self) -> str:
        return f": one request was for {size(self.asked)}, and it has {size(self.total)}. Check the shapes at that line"


@dataclass(frozen=True)
class Fragmentation(FullGpu):
    asked: int
    unused: int

    def _why(self) -> str:
        return (
            f": torch held {size(self.unused)} unused, but no {size(self.asked)} of that in one piece. "
            "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"
        )


@dataclass(frozen=True)
class Intruders(FullGpu):
    held: Mapping[int, int]
    total: int

    def _why(self) -> str:
        held = some([f"process {pid} held {size(held)}" for pid, held in self.held.items()], shown=3)
        return (
            f": outside this launcher's ranks, {held} of its {size(self.total)}. "
            "End what does not belong there, or choose another GPU"
        )

    def about_host(self) -> vitals_pb2.Evidence:
        return vitals_pb2.Evidence(has_intruder=True)


@dataclass(frozen=True)
class Neighbours(FullGpu):
    held: Mapping[int, int]

    def _why(self) -> str:
        return (
            f": {name_ranks(self.held)} also held {size(sum(self.held.values()))} of it. "
            "Give each rank a GPU of its own, as with torch.cuda.set_device, or use a smaller batch"
        )


@dataclass(frozen=True)
class FailedAssertion(Explanation):
    assertion: KernelAssertion

    def words(self) -> str:
        place, kernel, condition = self.assertion
        where = f"{cut(kernel, 80)} ({place.rpartition('/')[2]})"
        what = f"an assertion failed on the GPU, in {where}: `{cut(condition, 250)}`"
        return f"{what}. Kernels run after their calls have returned, {_LATE_LINE}"


@dataclass(frozen=True)
class FailedKernel(Remark):
    gpu: GpuFacts | None

    def words(self) -> str:
        words = f"a kernel fails after its call has returned, {_LATE_LINE}"
        if self.gpu and self.gpu.programs_xids:
            xids = ", ".join(map(str, self.gpu.programs_xids))
            words += f". GPU {self.gpu.number} has logged Xid {xids}, which usually means a bug in the program"
        return words


@dataclass(frozen=True)
class MissingGpu(Explanation):
    seating: LocalRanks

    def words(self) -> str:
        ranks, gpus, local_rank = self.seating
        words = "it asked for a GPU that is not there"
        if gpus is None:
            return f"{words}. Its LOCAL_RANK is {local_rank}; if ranks outnumber the GPUs, start them with `-n gpu`"
        if self.seating.lacks_gpus:
            return f"{words}: this launcher has {count(ranks, 'rank')} and {count(gpus, 'GPU')}. {_RANK_FOR_EACH_GPU}"
        return (
            f"{words}: its launcher sees {count(gpus, 'GPU')}, and its LOCAL_RANK is {local_rank}. "
            "A process numbers the GPUs that it sees from 0, whatever its rank and CUDA_VISIBLE_DEVICES"
        )


@dataclass(frozen=True)
class SharedGpu(Explanation):
    ranks: Collection[int]
    seating: LocalRanks

    def words(self) -> str:
        words, (ranks, gpus, _) = f"{name_ranks(self.ranks)} use the same GPU, which NCCL refuses", self.seating
        if gpus and self.seating.lacks_gpus:
            return f"{words}: this launcher has {count(ranks, 'rank')} and {count(gpus, 'GPU')}. {_RANK_FOR_EACH_GPU}"
        return f"{words}. Give each its own before the first collective, with {_OWN_GPU}"


def _on(gpu: GpuFacts | None) -> str:
    if not gpu:
        return ""
    return f"{'' if gpu.is_sure else ', probably'} on GPU {gpu.number}" + (f" ({gpu.uuid})" if gpu.uuid else "")


# ---- The script ----


class QuitDebugger(Remark):
    def words(self) -> str:
        return "pdb was quit, or had no input. With `tracker run --debug`, breakpoint() waits for `tracker debug`"


class BareJaxCall(Remark):
    def words(self) -> str:
        return f"jax.distributed.initialize() cannot learn the ranks; {bare_calls.FOR_JAX}"

    def sentence(self, original: str) -> str:
        return f"{original.removesuffix('.')}. {self.words()}"
