"""From a rank's fatal error and the state of its machine to the cause of its failure. It only decides.

An error that names its cause sets a kind by itself. One that only suggests a cause needs the machine to confirm it.
"""

import contextlib
import re
import signal
from collections.abc import Callable

from tracker.agent.children import evidence
from tracker.agent.children.fatal_error import FatalError
from tracker.agent.machine.disks import SHARED_MEMORY, FullDisk
from tracker.agent.machine.vitals import FailureSite
from tracker.agent.setup import bare_calls
from tracker.core.blame.causes import Cause, Evidence, Explanation, Remark
from tracker_proto import limits
from tracker_proto.v1 import tracker_pb2 as pb
from worker._common import consequences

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
_ASKED = re.compile(r"Tried to allocate ([\d.]+) (\w+)")
_TOTAL = re.compile(r"total capaci?ty of ([\d.]+) (\w+)")
_FREE = re.compile(r"of which ([\d.]+) (\w+) is free")
_UNUSED = re.compile(r"([\d.]+) (\w+) is reserved by PyTorch but unallocated")
_UNITS = {"bytes": 1, "KiB": limits.KIB, "MiB": limits.MIB, "GiB": 1024 * limits.MIB}
_TELLING_SHARE, _HUGE_SHARE = 0.05, 0.5  # Of a GPU's memory.
# The errors of a kernel that has gone wrong, which are those that an Xid of the program's comes with.
_KERNEL_FAILED = re.compile(
    r"device-side assert|illegal (?:memory access|instruction)|misaligned address|unspecified launch failure"
    r"|launch timed out|CUDA_ERROR_(?:ASSERT|ILLEGAL|MISALIGNED|LAUNCH_FAILED)"
)
_NO_SUCH_GPU = re.compile(r"invalid device ordinal")
_SAME_GPU = re.compile(r"Duplicate GPU detected ?: rank (\d{1,9}) and rank (\d{1,9})")
_HELPER_KILLED = re.compile(
    r"is killed by signal: Killed|SIGKILL|(?i:(?:exit|return) ?(?:code|status)\D{0,4}(?:-9|137)\b)"
)
# These do not say how it ended. One that has an exit code was not killed.
_HELPER_GONE = re.compile(
    r"DataLoader worker \(pid.{0,80}\) exited unexpectedly(?! with exit code)|BrokenProcessPool|abruptly died"
)
_NO_SPACE = re.compile(r"(?i)No space left on device|Disk quota exceeded|Not enough free space to write")
_SYSTEMS_OWN = re.compile(r"OSError: (?:\[Errno \d+\]|Not enough free space)")
_PYTHONS_FORM = re.compile(r"\[Errno \d+\]")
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


def explain(report: pb.Exit | pb.Raised, error: FatalError, scene: FailureSite) -> None:
    if not report.consequence and consequences.is_one(own := consequences.of_text(report.cause)):
        report.consequence = own  # Some patterns look at the start of the cause, which may change.
    cause_of(report, error, scene).write_to(report)


def cause_of(report: pb.Exit | pb.Raised, error: FatalError, scene: FailureSite) -> Cause:
    original = _with_innermost(report.cause, error)
    is_victim = consequences.is_one(report.consequence) or consequences.is_one(consequences.of_text(original))
    # A victim's error only repeats another's, but NCCL's names the peer.
    if error.reason and (error.has_nccls_reason or not is_victim):
        original = _with_innermost(report.cause, error, error.reason)
    last_lines = [line.text for line in report.last_lines] if isinstance(report, pb.Exit) else []
    found: Evidence | None = next(filter(None, (find(error, scene) for find in _EXPLANATIONS)), None)
    if not found and bare_calls.has_failed_jax([report.cause, *last_lines]):
        found = evidence.BareJaxCall()
    elif not (found or is_victim):
        found = _remark(error, scene)
    return Cause.of(report.kind, original, found)


def _with_innermost(cause: str, error: FatalError, reason: str = "") -> str:
    said = error.innermost or cause
    if reason and reason not in said:
        # The first line may break off in the middle of a sentence.
        is_open = said.rstrip().endswith((":", ",", ".", "!", "?")) or reason[0].islower()
        said = f"{said.rstrip()}{' ' if is_open else '; '}{reason}"
    if not error.innermost:
        return said
    if error.is_relayed:  # The wrapper says only where it happened.
        return f"{said} (passed on as {cause})"
    return f"{cause}: {said}" if error.signal else f"{cause}, after {said}"


# ---- Memory ----


def _killed_for_memory(error: FatalError, scene: FailureSite) -> Explanation | None:
    says_killed = bool(_HELPER_KILLED.search(error.text))
    if says_killed or _HELPER_GONE.search(error.text):
        facts = scene.memory()
        is_sure = facts.has_lost_script or facts.has_lost_helper
        if is_sure or (says_killed and facts.has_seen_kill):
            return evidence.OomKill(facts, is_sure, has_hit_helper=True, is_loaders="DataLoader" in error.text)
    elif error.signal == signal.SIGKILL:
        facts = scene.memory()
        if facts.was_killed or (error.is_behind_wrapper and (facts.has_lost_script or facts.has_lost_helper)):
            return evidence.OomKill(facts)
    return None


def _refused_memory(error: FatalError, scene: FailureSite) -> Explanation | None:
    return evidence.RefusedAllocation(scene.memory()) if _NO_MEMORY.search(error.text) else None


# ---- Disks ----


def _shared_memory(error: FatalError, scene: FailureSite) -> Explanation | None:
    is_named = bool(_NO_SPACE.search(error.text) and _IN_SHARED_MEMORY.search(error.text)) and not _is_hearsay(error)
    is_suggested = bool(_BUS_ERROR.search(error.text))
    if not (is_named or is_suggested or error.signal == signal.SIGBUS):
        return None
    space = scene.shared_memory()
    is_sure = is_named or bool(space and space.is_full)
    # A worker's segments go with it, so a small /dev/shm is often empty again by now.
    is_small = space is not None and is_suggested and space.size <= _SMALL_SHARED_MEMORY
    return evidence.FullSharedMemory(space.size if space else 0, is_sure) if is_sure or is_small else None


def _disk(error: FatalError, scene: FailureSite) -> Explanation | None:
    in_context = _NO_SPACE.search(error.context)
    # The script may have dealt with an error that it was handling, unless it then failed to write.
    if own := _own_lack_of_space(error) or (in_context if _WRITE_FAILED.search(error.text) else None):
        path = _PATH.search(own.string)
        space = scene.disk_of(path[1]) if path else None
        if "quota" in own[0]:
            return evidence.QuotaUsedUp(space)
        return _no_space(FullDisk(space) if space else scene.full_disk())
    last_words = error.last_words if _NO_SPACE.search(error.last_words) else ""
    is_quoted = bool(_NO_SPACE.search(error.text))
    is_likely = last_words or _TORN.search(error.text) or (is_quoted and not _is_hearsay(error))
    if not (is_likely or is_quoted or in_context or error.signal == signal.SIGBUS):
        return None
    full = scene.full_disk()
    return _no_space(full, last_words) if full and (is_likely or full.is_sure) else None


def _own_lack_of_space(error: FatalError) -> re.Match[str] | None:
    """Only the system's own error proves it. Any other may be quoting a server, whose disk is not ours."""
    return next(filter(None, map(_NO_SPACE.search, filter(_SYSTEMS_OWN.match, error.heads))), None)


def _is_hearsay(error: FatalError) -> bool:
    """It quotes an OSError of Python's that this process has not raised."""
    has_raised = _own_lack_of_space(error) or _NO_SPACE.search(error.context)
    return bool(_PYTHONS_FORM.search(error.text)) and not has_raised


def _no_space(full: FullDisk | None, last_words: str = "") -> Explanation:
    if full and full.space.mount.point == SHARED_MEMORY:
        return evidence.FullSharedMemory(full.space.size, full.is_sure)
    return evidence.NoSpace(full, last_words)


# ---- GPUs ----


def _gpu_memory(error: FatalError, scene: FailureSite) -> Explanation | None:
    """Others are named only if the request would have fitted without them, and they held more than a context."""
    if not _GPU_MEMORY.search(error.text):
        return None
    ordinal = _GPU_ORDINAL.search(error.text)
    gpu = scene.gpu(int(ordinal[1]) if ordinal else None)
    asked, total, free, unused = (_figure(pattern, error.text) for pattern in (_ASKED, _TOTAL, _FREE, _UNUSED))
    total = total or (gpu.memory_total if gpu else 0)
    shortfall, telling = asked - free, max(_TELLING_SHARE * total, 1)
    if gpu and not 0 < total < asked:
        if sum(gpu.intruders.values()) >= max(shortfall, telling):
            return evidence.Intruders(gpu, gpu.intruders, total)
        if sum(gpu.neighbours.values()) >= max(shortfall, telling):
            return evidence.Neighbours(gpu, gpu.neighbours)
    if 0 < _HUGE_SHARE * total <= asked:
        return evidence.HugeRequest(gpu, asked, total)
    if asked and unused >= max(asked, telling):
        return evidence.Fragmentation(gpu, asked, unused)
    return evidence.FullGpu(gpu)


def _figure(pattern: re.Pattern[str], text: str) -> int:
    """In bytes. 0 if the error does not give it."""
    with contextlib.suppress(KeyError, ValueError, OverflowError):
        if found := pattern.search(text):
            return int(float(found[1]) * _UNITS[found[2]])
    return 0


def _wrong_gpu(error: FatalError, scene: FailureSite) -> Explanation | None:
    if same := _SAME_GPU.search(error.text):
        return evidence.SharedGpu(sorted(map(int, same.groups())), scene.seating())
    return evidence.MissingGpu(scene.seating()) if _NO_SUCH_GPU.search(error.text) else None


def _gpu_fault(error: FatalError, scene: FailureSite) -> Explanation | None:
    named = _GPU_FAULT.search(error.text)
    if not (named or _may_be_gpus(error)):
        return None
    gpu = scene.gpu()
    # A rank that has shown no sign of using a GPU may only share its machine with a faulty one.
    counted = gpu.fault if gpu and (gpu.is_in_use or _GPU_WORDS.search(error.text)) else ""
    if not (fault := counted or (named and named[1])):
        return None
    return evidence.GpuFault(gpu, fault, is_hardwares=bool(counted) or "uncorrectable" in fault)


def _failed_assertion(error: FatalError, scene: FailureSite) -> Explanation | None:
    """Every later call to that GPU fails, each with an error of its own, such as cuBLAS's."""
    return evidence.FailedAssertion(error.assertion) if error.assertion and _GPU_WORDS.search(error.text) else None


def _may_be_gpus(error: FatalError) -> bool:
    """No fault of a GPU raises a KeyError, or sends a signal such as SIGTERM."""
    return bool(_GPU_WORDS.search(error.text)) if error.is_exception else error.signal not in _SENT_SIGNALS


# The first that finds something wins. A GPU that is lost is also one that is not there.
_EXPLANATIONS: tuple[Callable[[FatalError, FailureSite], Explanation | None], ...] = (
    _killed_for_memory,
    _gpu_memory,
    _shared_memory,
    _disk,
    _refused_memory,
    _gpu_fault,
    _failed_assertion,
    _wrong_gpu,
)


def _remark(error: FatalError, scene: FailureSite) -> Remark | None:
    if error.text.startswith(("BdbQuit", "bdb.BdbQuit")):
        return evidence.QuitDebugger()
    if _NO_DESCRIPTORS.search(error.text):
        return evidence.FewDescriptors(scene.open_files_limit)
    if error.signal == signal.SIGBUS and (space := scene.shared_memory()) and space.size <= _SMALL_SHARED_MEMORY:
        return evidence.SmallSharedMemory(space.size)
    if _KERNEL_FAILED.search(error.text):
        return evidence.FailedKernel(scene.gpu())
    if _WRITE_FAILED.search(error.text) and (full := scene.full_disk()) and full.is_sure:
        return evidence.NearbyFullDisk(full.space)
    if not error.signal:
        facts = scene.memory()
        if facts.has_lost_script or (facts.has_seen_kill and _HELPER_GONE.search(error.text)):
            return evidence.NearbyKill()
    return None
