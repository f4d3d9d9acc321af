"""From a rank's fatal error and the state of its machine to the kind of its failure. It only decides.

An error that names its cause sets a kind by itself. One that only suggests a cause needs the machine to confirm it.
"""

import re
import signal
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from tracker.agent.children.fatal_error import FatalError
from tracker.agent.machine.disks import SHARED_MEMORY, FullDisk, describe_space
from tracker.agent.machine.gpu_watch import GpuFacts
from tracker.agent.machine.memory import describe_holders
from tracker.agent.machine.vitals import Scene
from tracker_proto import limits
from tracker_proto.v1 import tracker_pb2 as pb
from tracker_proto.v1.vitals_pb2 import Evidence
from worker._common import consequences
from worker._common.ranks import name_ranks
from worker._common.readings import size
from worker._common.text import cut, encodable, some

_GPU_FAULT = re.compile(
    r"(?:CUDA error: |[Cc]uda failure (?:\d+ )?'|CUDA_ERROR_\w+: |Error \d+: )"
    r"(uncorrectable (?:ECC|NVLink) error|.{0,40}busy or unavailable|system not yet initialized)"
)
_GPU_MEMORY = re.compile(
    r"(?:CUDA|HIP|XPU) (?:error: )?out of memory|CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation"
    r"|[Cc]uda failure (?:\d+ )?'out of memory|CUBLAS_STATUS_ALLOC_FAILED"
)
_GPU_ORDINAL = re.compile(r"\bGPU (\d{1,3})(?: has a total|; )")
_GPU_WORDS = re.compile(r"(?i)cuda|nccl|cublas|cudnn|AcceleratorError|XlaRuntimeError")
_NO_MEMORY = re.compile(
    r"^(?:[\w.]+\._Array)?MemoryError\b|std::bad_alloc|DefaultCPUAllocator: (?:can't|not enough)", re.M
)
_HELPER_KILLED = re.compile(
    r"DataLoader worker \(pid.{0,80}\) (?:is killed by signal: Killed|exited unexpectedly)|BrokenProcessPool"
    r"|SIGKILL|(?i:(?:exit|return) ?(?:code|status)\D{0,4}(?:-9|137)\b)|abruptly died"
)
_NO_SPACE = re.compile(r"(?i)No space left on device|Disk quota exceeded|Not enough free space to write")
# These seldom have another reason than a full disk, so any disk that is full is the likely one.
_TORN = re.compile(
    r"unexpected pos \d+ vs \d+|PytorchStreamWriter failed writing|iostream error|\d+ requested and \d+ written"
    r"|disk (?:is )?full"
)
_WRITE_FAILED = re.compile(
    rf"{_TORN.pattern}|(?i:disk I/O error|short write|write (?:error|failed)|(?:error|failed) writing|failed to write)"
)
_PATH = re.compile(r"(?:on device|quota exceeded): '([^'\0]+)'")
_IN_SHARED_MEMORY = re.compile(r"</torch_|/dev/shm/|shared memory")
_BUS_ERROR = re.compile(r"killed by signal: Bus error|insufficient shared memory|creating shared memory segment")
_SMALL_SHARED_MEMORY = 1024 * limits.MIB
_NO_DESCRIPTORS = re.compile(r"Too many open files(?! in system)")
_SENT_SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)


@dataclass(frozen=True)
class Finding:
    kind: "pb.FailureKind.ValueType"
    words: str
    evidence: Evidence = field(default_factory=Evidence)
    last_words: str = ""
    """The printed line that it rests on, if it does."""


def explain(report: pb.Exit | pb.Raised, error: FatalError, scene: Scene) -> None:
    """Puts the cause first, if more is known of it. The report's own words stay in it."""
    said = _with_innermost(report.cause, error)
    if not report.consequence and consequences.is_one(own := consequences.of_text(report.cause)):
        report.consequence = own  # Some patterns look at the start of the cause, which may change.
    if finding := next(filter(None, (find(error, scene) for find in _FINDERS)), None):
        report.kind, report.consequence = finding.kind, pb.CONSEQUENCE_NONE
        report.evidence.CopyFrom(finding.evidence)
        said = f"{finding.words}. It showed as: {said}"
        if finding.last_words:
            said += f" (it last printed: {finding.last_words})"
    elif not consequences.is_one(consequences.of_text(said)):
        said += _hint(error, scene)
    report.cause = encodable(cut(said, limits.CAUSE_CHARS))


def _with_innermost(cause: str, error: FatalError) -> str:
    if not error.innermost:
        return cause
    if error.is_relayed:  # The wrapper says only where it happened.
        return f"{error.innermost} (passed on as {cause})"
    return f"{cause}: {error.innermost}" if error.signal else f"{cause}, after {error.innermost}"


def _killed_for_memory(error: FatalError, scene: Scene) -> Finding | None:
    is_helper = bool(_HELPER_KILLED.search(error.text))
    if not (is_helper or error.signal == signal.SIGKILL):
        return None
    facts = scene.memory()
    was_killed = facts.was_killed or (error.is_behind_wrapper and facts.has_lost_script)
    if not (facts.has_seen_kill if is_helper else was_killed):
        return None
    words = f"out of memory: the kernel killed {'one of its helper processes' if is_helper else 'it'}"
    if facts.memory:
        words += f" at the {'cgroup' if facts.memory.is_cgroups else 'machine'}'s limit of {size(facts.memory.limit)}"
    if holders := describe_holders(facts, "held", shown=8):
        was_sudden = facts.memory and facts.memory.used < facts.memory.limit / 2
        words += (
            f". {'Most of that was taken at once: just before' if was_sudden else 'At the last reading'}, {holders}"
        )
    helpers = "data loader workers" if "DataLoader" in error.text else "helpers"
    remedy = f"Use fewer or smaller {helpers}" if is_helper else "Hold less in each rank"
    return Finding(
        pb.KIND_OUT_OF_MEMORY, f"{words}. {remedy}, or ask for more memory", Evidence(memory_room=facts.room)
    )


def _gpu_fault(error: FatalError, scene: Scene) -> Finding | None:
    named = _GPU_FAULT.search(error.text)
    if not (named or _may_be_gpus(error)):
        return None
    gpu = scene.gpu()
    # A rank that has shown no sign of using a GPU may only share its machine with a faulty one.
    counted = gpu.fault if gpu and (gpu.is_in_use or _GPU_WORDS.search(error.text)) else ""
    if not (fault := counted or (named and named[1])):
        return None
    words = f"GPU fault{_on(gpu)}: {fault}. Have this machine checked, or run without it"
    return Finding(pb.KIND_GPU_FAULT, words, Evidence(is_hardwares=bool(counted) or "uncorrectable" in fault))


def _gpu_memory(error: FatalError, scene: Scene) -> Finding | None:
    if not _GPU_MEMORY.search(error.text):
        return None
    ordinal = _GPU_ORDINAL.search(error.text)
    gpu = scene.gpu(int(ordinal[1]) if ordinal else None)
    words, remedy = f"out of GPU memory{_on(gpu)}", "Use a smaller batch or model"
    if gpu and gpu.intruders:
        held = some([f"process {pid} held {size(held)}" for pid, held in gpu.intruders.items()], shown=3)
        words += f": outside this launcher's ranks, {held} of its {size(gpu.memory_total)}"
        remedy = "End what does not belong there, or choose another GPU"
    elif gpu and gpu.neighbours:
        words += f": {name_ranks(gpu.neighbours)} also held {size(sum(gpu.neighbours.values()))} of it"
        remedy = "Give each rank a GPU of its own, as with torch.cuda.set_device, or use a smaller batch"
    evidence = Evidence(has_intruder=bool(gpu and gpu.intruders))
    return Finding(pb.KIND_GPU_OUT_OF_MEMORY, f"{words}. {remedy}", evidence)


def _shared_memory(error: FatalError, scene: Scene) -> Finding | None:
    is_named = bool(_NO_SPACE.search(error.text) and _IN_SHARED_MEMORY.search(error.text))
    is_suggested = bool(_BUS_ERROR.search(error.text))
    if not (is_named or is_suggested or error.signal == signal.SIGBUS):
        return None
    space = scene.shared_memory()
    # A worker's segments go with it, so a small /dev/shm is often empty again by now.
    is_small = space is not None and is_suggested and space.size <= _SMALL_SHARED_MEMORY
    if not (is_named or is_small or (space and space.is_full)):
        return None
    return _full_shared_memory(space.size if space else 0, is_sure=is_named or bool(space and space.is_full))


def _full_shared_memory(total: int, is_sure: bool) -> Finding:
    words = f"{SHARED_MEMORY} is {'' if is_sure else 'probably '}full" + (
        f": its size is {size(total)}" if total else ""
    )
    remedy = (
        "Raise that with Docker's --shm-size or a Kubernetes emptyDir of medium Memory, or use fewer loader workers"
    )
    return Finding(pb.KIND_SHARED_MEMORY_FULL, f"{words}. {remedy}", Evidence(shared_memory_size=total))


def _disk(error: FatalError, scene: Scene) -> Finding | None:
    if error.signal == signal.SIGBUS or _NO_SPACE.search(error.last_words):
        return _confirmed_disk(error, scene)
    is_write, in_context = _WRITE_FAILED.search(error.text), _NO_SPACE.search(error.context)
    named = _NO_SPACE.search(error.text) or (in_context if is_write else None)
    if not (named or is_write or in_context):
        return None
    path = _PATH.search(named.string) if named else None
    space = scene.disk_of(path[1]) if path else None
    if named and "quota" in named[0]:  # A quota follows its user to every machine.
        where = f" on {space.mount.point}" if space else ""
        return Finding(pb.KIND_DISK_FULL, f"disk full: the quota{where} is used up. Remove files, or write elsewhere")
    full = FullDisk(space) if space else scene.full_disk()
    if not (named or _TORN.search(error.text) or (full and full.is_sure)):  # The script may have dealt with that error.
        return None
    if not full:
        words = "disk full: which one is not known, since none is full now. Check where the script writes"
        return Finding(pb.KIND_DISK_FULL, words) if named else None
    return _full_disk(full)


def _confirmed_disk(error: FatalError, scene: Scene) -> Finding | None:
    """For weak signs: SIGBUS has other reasons than a mapped file's full disk, and last words may be no reason."""
    full = scene.full_disk()
    if not full or (error.signal and not full.is_sure):
        return None
    return replace(_full_disk(full), last_words=error.last_words)


def _full_disk(full: FullDisk) -> Finding:
    if (mount := full.space.mount).point == SHARED_MEMORY:
        return _full_shared_memory(full.space.size, full.is_sure)
    which = f"{'' if full.is_sure else 'probably '}{mount.point} ({mount.kind})"
    words = f"disk full: {which}, where {describe_space(full.space)}{'' if full.space.is_full else ' by now'}"
    evidence = Evidence(local_disk=0 if full.may_be_a_networks else mount.local_id)
    return Finding(pb.KIND_DISK_FULL, f"{words}. Make room, or write elsewhere", evidence)


def _refused_memory(error: FatalError, scene: Scene) -> Finding | None:
    if not _NO_MEMORY.search(error.text):
        return None
    facts = scene.memory()
    known = (f"the limit is {size(facts.memory.limit)}" if facts.memory else "", describe_holders(facts, "held"))
    words = "; ".join(filter(None, ("out of memory: an allocation was refused", *known)))
    return Finding(pb.KIND_OUT_OF_MEMORY, f"{words}. Check its size, and `ulimit -v`")


_FINDERS: tuple[Callable[[FatalError, Scene], Finding | None], ...] = (
    _killed_for_memory,
    _gpu_memory,
    _shared_memory,
    _disk,
    _refused_memory,
    _gpu_fault,
)


def _hint(error: FatalError, scene: Scene) -> str:
    """What helps, and sets no kind."""
    if _NO_DESCRIPTORS.search(error.text):
        limit = f", which is {scene.open_files_limit:,}" if scene.open_files_limit else ""
        return f"; close files sooner, or raise `ulimit -n`{limit}"
    if error.signal == signal.SIGBUS and (space := scene.shared_memory()) and space.size <= _SMALL_SHARED_MEMORY:
        return f"; a full {SHARED_MEMORY} is one reason for that, and its size is only {size(space.size)}"
    if not error.signal and scene.memory().has_lost_script:
        return "; just before, the kernel had killed a process on this machine for want of memory"
    if _may_be_gpus(error) and (gpu := scene.gpu()) and gpu.programs_xids:
        xids = ", ".join(map(str, gpu.programs_xids))
        return f"; GPU {gpu.number} has logged Xid {xids}, which usually means a bug in the program"
    return ""


def _may_be_gpus(error: FatalError) -> bool:
    """No fault of a GPU raises a KeyError, or sends a signal such as SIGTERM."""
    return bool(_GPU_WORDS.search(error.text)) if error.is_exception else error.signal not in _SENT_SIGNALS


def _on(gpu: GpuFacts | None) -> str:
    if not gpu:
        return ""
    return f"{'' if gpu.is_sure else ', probably'} on GPU {gpu.number}" + (f" ({gpu.uuid})" if gpu.uuid else "")
