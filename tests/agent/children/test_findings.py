"""From what a rank has left, and what its machine shows, to the kind of its failure."""

import re
from collections import deque
from dataclasses import dataclass, replace

import pytest

from support import gpu_errors
from tracker.agent.children import fatal_error, findings, postmortem
from tracker.agent.children.postmortem import NativeErrors
from tracker.agent.machine.cgroups import Memory
from tracker.agent.machine.disks import FullDisk
from tracker.agent.machine.gpu_watch import GpuFacts, LocalRanks
from tracker.agent.machine.memory import MemoryFacts
from tracker.agent.machine.mounts import Mount, Space
from tracker.agent.watch.seat import LastSigns
from tracker.core.blame import causes
from tracker_proto import kinds, limits
from tracker_proto.limits import MIB
from tracker_proto.v1 import tracker_pb2 as pb

FULL = FullDisk(Space(Mount("/scratch", "ext4", "8:1"), MIB, MIB))
GUESS = FullDisk(FULL.space, is_sure=False)
KILLED = MemoryFacts(Memory(440 * MIB, 450 * MIB, True), {0: 20 * MIB, 1: 400 * MIB}, True, True, True)
OUTLIVED = MemoryFacts(KILLED.memory, KILLED.held, has_seen_kill=True)
THINNED = replace(OUTLIVED, has_lost_helper=True)
GIB = 1024 * MIB
FAULTY = GpuFacts(3, is_sure=True, is_in_use=True, fault="Xid 79")
WATCHDOG = "  what():  [PG ID 0 PG GUID 0(default_pg) Rank 1] Process group watchdog thread terminated with exception: "
MEANWHILE = "\n\nDuring handling of the above exception, another exception occurred:\n\n"
CAUSED = "\n\nThe above exception was the direct cause of the following exception:\n\n"
NO_SPACE = "OSError: [Errno 28] No space left on device"
WORKER_DIED = "RuntimeError: DataLoader worker (pid 7) is killed by signal: "
WORKER_GONE = "RuntimeError: DataLoader worker (pid 7) exited unexpectedly"
HTTP_500 = "HTTPError: 500 Server Error: {'detail': '[Errno 28] No space left on device'}"
NOTHING = MemoryFacts()


@dataclass
class Scene:
    ram: MemoryFacts = NOTHING
    shm: Space | None = None
    disk: FullDisk | None = None
    card: GpuFacts | None = None
    open_files_limit: int = 1024
    seats: tuple = (2, None, 1)

    def memory(self):
        return self.ram

    def shared_memory(self):
        return self.shm

    def disk_of(self, path):
        return Space(Mount("/home", "nfs4"), MIB, 9 * MIB)

    def full_disk(self):
        return self.disk

    def gpu(self, ordinal=None):
        return self.card

    def seating(self):
        return LocalRanks(*self.seats)


def shm(used, size):
    return Space(Mount("/dev/shm", "tmpfs"), used * MIB, size * MIB)


def traceback(error, source="train()"):
    return f'Traceback (most recent call last):\n  File "train.py", line 9, in <module>\n    {source}\n{error}'


def examined(end, scene, lines=(), age=0):
    """`end` is a status, an error, a traceback, or what C++ said as it aborted."""
    signs, status, native = LastSigns(), end, NativeErrors()
    if isinstance(end, str) and end.startswith(WATCHDOG):
        status, lines = -6, end.splitlines()
    elif isinstance(end, str):
        text = end if end.startswith("Traceback") else traceback(end)
        last = re.split(r"exception(?: occurred)?:\n\n", text)[-1]
        cause = re.search(r"^(?:\w+\.)*(\w*(?:Error|Exception|Failed)\b.*)", last, re.M)[1]
        signs, status = LastSigns(uncaught=pb.Raised(cause=cause, traceback=text)), 1
    # As a child keeps them.
    recent = deque(((line, 100.0, 0, 0, "") for line in native.read(list(lines))), limits.LAST_LINES)
    report = postmortem.examine(status, signs, None, recent, native.abort)[0]
    before = report.cause
    findings.explain(report, fatal_error.find(report, recent, native, 100.0 + age), scene)
    assert before[:200].rstrip() in report.cause
    return report


@pytest.mark.parametrize(
    ("end", "scene", "kind", "words"),
    [
        (
            -9,
            Scene(KILLED),
            "out_of_memory",
            "limit of 450 MiB. At the last reading, rank 1 held 400 MiB, rank 0 20 MiB",
        ),
        (137, Scene(KILLED), "out_of_memory", "the kernel killed it"),
        (137, Scene(THINNED), "out_of_memory", "the kernel killed it"),
        (137, Scene(OUTLIVED), "exit", "137"),
        (-9, Scene(OUTLIVED), "signal", "killed by SIGKILL"),
        (-15, Scene(KILLED, card=FAULTY), "signal", "killed by SIGTERM"),
        ("KeyError: 'x'", Scene(KILLED, shm(8, 8), FULL, FAULTY), "exception", "KeyError"),
        (f"{WORKER_DIED}Killed.", Scene(THINNED), "out_of_memory", "the kernel killed one of its helper"),
        (f"{WORKER_DIED}Killed.", Scene(OUTLIVED), "out_of_memory", "probably out of memory"),
        (f"{WORKER_GONE} with exit code 1.", Scene(THINNED), "exception", "exit code 1"),
        (WORKER_GONE, Scene(OUTLIVED), "exception", "the kernel had killed a process on this machine"),
        (WORKER_GONE, Scene(THINNED), "out_of_memory", "data loader workers"),
        (HTTP_500, Scene(), "exception", "500"),
        (HTTP_500, Scene(disk=GUESS), "exception", "500"),
        ("HTTPError: 500: no space left on device", Scene(), "exception", "500"),
        ("HTTPError: 500: [Errno 122] Disk quota exceeded", Scene(), "exception", "500"),
        (traceback(f"HTTPError: 500\n{traceback(NO_SPACE)}"), Scene(disk=GUESS), "exception", "500"),
        (f"CheckpointException: rank 0: {NO_SPACE}", Scene(disk=FULL), "disk_full", "/scratch"),
        ("SafetensorError: No space left on device (os error 28)", Scene(disk=GUESS), "disk_full", "probably /scratch"),
        ("OSError: failed to write to the socket", Scene(disk=FULL), "exception", "socket"),
        (f"{WORKER_DIED}Killed.", Scene(), "exception", "DataLoader"),
        (
            "CalledProcessError: Command 'x' returned non-zero exit status 137.",
            Scene(KILLED),
            "out_of_memory",
            "helper",
        ),
        ("RuntimeError: the worker ended with exitcode -9", Scene(KILLED), "out_of_memory", "helper"),
        ("RuntimeError: the worker ended with exitcode -9", Scene(), "exception", "exitcode"),
        ("AssertionError: tokenizer", Scene(KILLED), "exception", "the kernel had killed a process"),
        (-7, Scene(disk=FULL), "disk_full", "/scratch"),
        (-7, Scene(disk=GUESS), "signal", "SIGBUS"),
        ("OSError: Not enough free space to write 16777216 bytes", Scene(), "disk_full", "which one is not known"),
        ("OperationalError: database or disk is full", Scene(disk=GUESS), "disk_full", "probably /scratch"),
        ("OperationalError: database or disk is full", Scene(), "exception", "database"),
        ("SaveError: failed to write shard 3", Scene(disk=FULL), "exception", "the disk /scratch is full"),
        ("RpcError: failed to write to the socket", Scene(disk=GUESS), "exception", "socket"),
        ("KeyError: 'No space left on device'", Scene(disk=FULL), "exception", "KeyError"),
        ("AttributeError: 'list' object has no attribute 'cuda'", Scene(card=FAULTY), "exception", "list"),
        ("MemoryError", Scene(), "out_of_memory", "an allocation was refused"),
        (-7, Scene(shm=shm(64, 64)), "shared_memory_full", "/dev/shm is full: its size is 64 MiB"),
        (-7, Scene(shm=shm(0, 64)), "signal", "SIGBUS; a full /dev/shm is one reason"),
        (f"{WORKER_DIED}Bus error.", Scene(shm=shm(0, 64)), "shared_memory_full", "probably"),
        (f"{WORKER_DIED}Bus error.", Scene(shm=shm(0, 64000)), "exception", "Bus"),
        ("RuntimeError: unexpected pos 704 vs 598", Scene(disk=FULL), "disk_full", "disk full: /scratch (ext4)"),
        ("RuntimeError: unexpected pos 704 vs 598", Scene(), "exception", "unexpected pos"),
        (f"{NO_SPACE}: 'out/x'", Scene(), "disk_full", "/home (nfs4), where 1 MiB of 9 MiB is in use by now"),
        ("OSError: [Errno 122] Disk quota exceeded: 'x'", Scene(), "disk_full", "the quota on /home"),
        (traceback(NO_SPACE) + MEANWHILE + traceback("KeyError: 'x'"), Scene(), "exception", "KeyError"),
        (traceback(NO_SPACE) + CAUSED + traceback("SaveError: failed"), Scene(), "disk_full", f"after {NO_SPACE}"),
        (traceback("KeyError: 1", 'known["CUDA out of memory."]'), Scene(), "exception", "KeyError"),
        (
            traceback("RuntimeError: CUDA out of memory.") + MEANWHILE + traceback("NameError: x"),
            Scene(),
            "exception",
            "x",
        ),
        ("RuntimeError: CUDA error: out of memory", Scene(card=GpuFacts(2)), "gpu_out_of_memory", "probably on GPU 2"),
        (
            "OutOfMemoryError: CUDA out of memory.",
            Scene(card=GpuFacts(0, neighbours={1: MIB})),
            "gpu_out_of_memory",
            "rank 1 also",
        ),
        (
            f"{WATCHDOG}CUDA error: uncorrectable ECC error encountered",
            Scene(),
            "gpu_fault",
            "GPU fault: uncorrectable ECC",
        ),
        (f"{WATCHDOG}CUDA error: an illegal memory access", Scene(), "signal", "SIGABRT: CUDA error: an illegal"),
        ("RuntimeError: CUDA error: unspecified launch failure", Scene(card=FAULTY), "gpu_fault", "on GPU 3: Xid 79"),
        ("RuntimeError: CUDA error: unspecified launch failure", Scene(card=GpuFacts(3)), "exception", "unspecified"),
        (-11, Scene(card=FAULTY), "gpu_fault", "Xid 79"),
        (-11, Scene(card=GpuFacts(3, fault="Xid 79")), "signal", "SIGSEGV"),  # It is not known to use that GPU.
        ("OSError: [Errno 24] Too many open files", Scene(), "exception", "`ulimit -n`, which is 1,024"),
    ],
)
def test_only_the_fatal_error_or_the_machines_evidence_sets_a_kind(end, scene, kind, words):
    report = examined(end, scene)
    assert kinds.name_of(report.kind) == kind
    assert words in report.cause


def test_a_victim_stays_one_unless_its_own_gpu_is_faulty():
    timeout = f"{WATCHDOG}[Rank 1] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=9)"
    assert examined(timeout, Scene(KILLED, disk=FULL, card=GpuFacts(3))).consequence == pb.CONSEQUENCE_TIMEOUT
    assert examined(timeout, Scene(card=FAULTY)).consequence == pb.CONSEQUENCE_NONE


def test_a_guess_at_the_disk_counts_against_no_host_where_a_file_server_may_be_full():
    guess = FullDisk(FULL.space, is_sure=False, may_be_a_networks=True)
    assert [bool(examined(NO_SPACE, Scene(disk=disk)).evidence.local_disk) for disk in (FULL, guess)] == [True, False]


def test_without_a_probe_only_a_traceback_that_was_printed_last_counts():
    printed = [f"[rank1]: {line}" for line in traceback("torch.OutOfMemoryError: CUDA out of memory.").splitlines()]
    assert examined(1, Scene(), printed).kind == pb.KIND_GPU_OUT_OF_MEMORY
    assert examined(1, Scene(), [*printed, "trying a smaller batch"]).cause == "exit status 1"
    assert examined(1, Scene(), printed, age=60).cause == "exit status 1"


def test_a_tools_last_words_count_only_if_a_disk_is_full():
    dd = ["dd: error writing 'x': No space left on device", "5+0 records in", "4+0 records out", "9 bytes copied, 1 s"]
    assert examined(2, Scene(disk=GUESS), dd).cause.endswith(f"as: exit status 2 (it last printed: {dd[0]})")
    failed = "CalledProcessError: Command 'dd' returned non-zero exit status 1."
    assert examined(failed, Scene(disk=FULL), [*dd, *traceback(failed).splitlines()]).kind == pb.KIND_DISK_FULL
    for report in (
        examined(2, Scene(), dd),
        examined(2, Scene(disk=FULL), [*dd, "going on without a cache"]),
        examined(2, Scene(disk=FULL), dd, age=60),
        examined(-9, Scene(disk=FULL), dd),
        examined("TypeError: x", Scene(disk=FULL), [*dd, *traceback("TypeError: x").splitlines()]),
    ):
        assert "disk" not in report.cause


def test_a_loaders_error_comes_before_its_wrapper():
    wrapper = "KeyError: Caught KeyError in DataLoader worker process 0."
    text = f"{traceback(wrapper)}\nOriginal {traceback('KeyError: 17')}\n"
    report = pb.Raised(cause=wrapper, traceback=text)
    findings.explain(report, fatal_error.of_traceback(wrapper, text, NativeErrors()), Scene())
    assert report.cause == f"KeyError: 17 (passed on as {wrapper})"


def test_a_kill_that_may_be_another_jobs_counts_against_no_host():
    rooms = [examined(f"{WORKER_DIED}Killed.", Scene(ram)).evidence.memory_room for ram in (THINNED, OUTLIVED)]
    assert rooms == [215 * MIB, 0]


def test_a_kill_is_not_laid_to_a_limit_at_which_the_kernel_only_throttles():
    report = examined(-9, Scene(replace(KILLED, memory=KILLED.memory._replace(is_soft=True))))
    assert report.cause.startswith("out of memory: the kernel killed it. At the last reading")


def test_what_is_added_to_an_error_does_not_change_its_symptom():
    reports = [examined("AssertionError: tokenizer", scene) for scene in (Scene(), Scene(KILLED))]
    for report in reports:
        causes.classify(report, [])
    assert reports[0].cause != reports[1].cause and reports[0].symptom == reports[1].symptom


def test_a_long_error_leaves_room_for_the_remedy():
    assert examined(f"OSError: Too many open files: {'x' * 990}", Scene()).cause.endswith("which is 1,024")


# ---- Errors of several lines ----

ADVICE = "Some general advice follows here, which is the same whatever has gone wrong. " * 5
NCCL_FAILED = "NCCL error: unhandled system error\nncclSystemError: A system call failed.\nLast error:\n"


@pytest.mark.parametrize(
    ("end", "cause"),
    [
        (
            f"RuntimeError: Unused. See \nthe manual.\n{ADVICE}\nParameter indices without grad: 2 3\n {ADVICE}",
            "RuntimeError: Unused. See the manual. Parameter indices without grad: 2 3",
        ),
        (
            'RuntimeError: Error(s) in loading state_dict for Net:\n\tMissing key(s) in state_dict: "bias". ',
            'RuntimeError: Error(s) in loading state_dict for Net: Missing key(s) in state_dict: "bias".',
        ),
        (f"ValueError: Bad.\n{ADVICE}\nThe key is:\n  lr\n{ADVICE}", "ValueError: Bad. The key is: lr"),
        ("ValueError: the sizes\ndo not match", "ValueError: the sizes do not match"),
        ("XGBoostError: Check failed\nStack trace:\n  [bt] (0) libxgboost.so", "XGBoostError: Check failed"),
        (f"DistBackendError: {NCCL_FAILED}", "DistBackendError: NCCL error: unhandled system error"),
        (
            f"DistBackendError: {NCCL_FAILED}Call to bind failed",
            "DistBackendError: NCCL error: unhandled system error; Last error: Call to bind failed",
        ),
        (
            f"{WATCHDOG}{NCCL_FAILED}Call to bind failed\nException raised from check (most recent call first):",
            "killed by SIGABRT: NCCL error: unhandled system error; Last error: Call to bind failed",
        ),
        (f"{WATCHDOG}it broke\nAborted (core dumped)", "killed by SIGABRT: it broke"),
        ("PeerFailed: First failure: rank 1\n  Its last lines:\n    x", "PeerFailed: First failure: rank 1"),
    ],
)
def test_an_error_of_several_lines_gives_the_part_with_its_reason(end, cause):
    assert examined(end, Scene()).cause == cause


# ---- What ranks printed on a real GPU ----

WITH_XID = Scene(card=GpuFacts(0, is_sure=True, is_in_use=True, programs_xids=[43]))


@pytest.mark.parametrize(
    "end", [-6, "AcceleratorError: CUDA error: device-side assert triggered", "RuntimeError: CUBLAS_STATUS_NOT_READY"]
)
def test_a_kernels_assertion_is_the_cause_whatever_error_follows_it(end):
    lines = gpu_errors.printed("device-side-assert")
    report = examined(end, WITH_XID, lines if end == -6 else lines[:3])
    assert report.cause.startswith(
        "an assertion failed on the GPU, in vectorized_gather_kernel (IndexKernelUtils.cu:16): `ind >=0 && ind <"
    )
    assert "the Python line may be wrong; CUDA_LAUNCH_BLOCKING=1" in report.cause
    assert sum("Assertion" in line.text for line in report.last_lines) <= 1


@pytest.mark.parametrize(
    ("end", "is_mentioned"),
    [
        ("AcceleratorError: CUDA error: an illegal memory access was encountered", True),
        ("RuntimeError: Expected all tensors to be on the same device, but found cuda:0 and cpu", False),
        (gpu_errors.traceback("invalid-ordinal"), False),
        (gpu_errors.traceback("duplicate-gpu"), False),
        (3, False),
        (-11, False),
    ],
)
def test_only_an_error_that_an_xid_could_explain_mentions_it(end, is_mentioned):
    assert ("Xid 43" in examined(end, WITH_XID).cause) == is_mentioned


@pytest.mark.parametrize("has_probe", [True, False])
@pytest.mark.parametrize(
    ("name", "seats", "words"),
    [
        ("invalid-ordinal", (2, 1, 1), "not there: this launcher has 2 ranks and 1 GPU. .* `-n gpu`"),
        ("invalid-ordinal", (2, 2, 1), "not there: its launcher sees 2 GPUs, and its LOCAL_RANK is 1"),
        ("invalid-ordinal", (2, None, 1), "not there. Its LOCAL_RANK is 1; if ranks outnumber the GPUs"),
        ("duplicate-gpu", (2, 8, 1), "^ranks 0-1 use the same GPU.*LOCAL_RANK.*Last error: Duplicate GPU detected"),
        ("duplicate-gpu", (2, 1, 1), "^ranks 0-1 use the same GPU.* 2 ranks and 1 GPU. .* `-n gpu`"),
    ],
)
def test_ranks_without_a_gpu_of_their_own_are_told_how_to_get_one(name, seats, words, has_probe):
    end = gpu_errors.traceback(name) if has_probe else 1
    assert re.search(words, examined(end, Scene(seats=seats), gpu_errors.printed(name)).cause)


@pytest.mark.parametrize(
    ("asked", "free", "unused", "others", "words"),
    [
        (
            "256.00 GiB",
            "132.54 GiB",
            "15.38 MiB",
            {"neighbours": {0: GIB}},
            "for 256 GiB, and it has 140 GiB",
        ),
        ("256.00 GiB", "32.54 GiB", "15.38 MiB", {"intruders": {7: 99 * GIB}}, "one request was for 256 GiB"),
        ("20.00 MiB", "5.00 MiB", "15.38 MiB", {"neighbours": {0: GIB}}, "Use a smaller batch"),
        ("20.00 MiB", "0 bytes", "15.38 MiB", {"neighbours": {0: 70 * GIB}}, "rank 0 also held 70 GiB"),
        ("20.00 MiB", "5.00 MiB", "15.38 MiB", {"intruders": {7: 70 * GIB}}, "process 7 held 70 GiB"),
        ("40.00 GiB", "1.00 GiB", "15.38 MiB", {"intruders": {7: 9 * GIB}}, "Use a smaller batch"),
        ("2.00 GiB", "1.00 GiB", "30.00 GiB", {}, "torch held 30 GiB unused, but no 2 GiB of that in one piece"),
    ],
)
def test_the_advice_on_gpu_memory_follows_the_figures(asked, free, unused, others, words):
    text = gpu_errors.traceback("out-of-memory")
    text = text.replace("256.00 GiB", asked).replace("132.54 GiB", free).replace("15.38 MiB", unused)
    report = examined(text, Scene(card=GpuFacts(0, memory_total=140 * GIB, **others)))
    assert report.kind == pb.KIND_GPU_OUT_OF_MEMORY and words in report.cause.partition("It showed as")[0]
    assert report.evidence.has_intruder == words.startswith("process 7")
