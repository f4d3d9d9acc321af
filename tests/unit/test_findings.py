"""From what a rank has left, and what its machine shows, to the kind of its failure."""

from collections import deque
from dataclasses import dataclass

import pytest

from tracker.agent.children import fatal_error, findings, postmortem
from tracker.agent.machine.cgroups import Memory
from tracker.agent.machine.disks import FullDisk
from tracker.agent.machine.gpu_watch import GpuFacts
from tracker.agent.machine.memory import MemoryFacts
from tracker.agent.machine.mounts import Mount, Space
from tracker.agent.watch.seat import LastSigns
from tracker_proto import kinds
from tracker_proto.limits import MIB
from tracker_proto.v1 import tracker_pb2 as pb

FULL = FullDisk(Space(Mount("/scratch", "ext4", "8:1"), MIB, MIB))
GUESS = FullDisk(FULL.space, is_sure=False)
KILLED = MemoryFacts(Memory(440 * MIB, 450 * MIB, True), {0: 20 * MIB, 1: 400 * MIB}, True, True, True)
OUTLIVED = MemoryFacts(KILLED.memory, KILLED.held, has_seen_kill=True)
FAULTY = GpuFacts(3, is_sure=True, is_in_use=True, fault="Xid 79")
WATCHDOG = "  what():  [PG ID 0 PG GUID 0(default_pg) Rank 1] Process group watchdog thread terminated with exception: "
MEANWHILE = "\n\nDuring handling of the above exception, another exception occurred:\n\n"
CAUSED = "\n\nThe above exception was the direct cause of the following exception:\n\n"
NO_SPACE = "OSError: [Errno 28] No space left on device"
WORKER_DIED = "RuntimeError: DataLoader worker (pid 7) is killed by signal: "
NOTHING = MemoryFacts()


@dataclass
class Scene:
    ram: MemoryFacts = NOTHING
    shm: Space | None = None
    disk: FullDisk | None = None
    card: GpuFacts | None = None
    open_files_limit: int = 1024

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


def shm(used, size):
    return Space(Mount("/dev/shm", "tmpfs"), used * MIB, size * MIB)


def traceback(error, source="train()"):
    return f'Traceback (most recent call last):\n  File "train.py", line 9, in <module>\n    {source}\n{error}'


def examined(end, scene, lines=(), age=0):
    """`end` is a status, an error, a traceback, or what C++ said as it aborted."""
    signs, status, what = LastSigns(), end, ""
    if isinstance(end, str) and end.startswith(WATCHDOG):
        status, what = -6, end
    elif isinstance(end, str):
        text = end if end.startswith("Traceback") else traceback(end)
        signs, status = LastSigns(uncaught=pb.Raised(cause=text.splitlines()[-1], traceback=text)), 1
    recent = deque((line, 100.0, 0, 0, "") for line in lines)  # As a child keeps them.
    report = postmortem.examine(status, signs, None, recent, what)[0]
    before = report.cause
    findings.explain(report, fatal_error.find(report, recent, what, 100.0 + age), scene)
    assert before in report.cause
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
        (-9, Scene(OUTLIVED), "signal", "killed by SIGKILL"),
        (-15, Scene(KILLED, card=FAULTY), "signal", "killed by SIGTERM"),
        ("KeyError: 'x'", Scene(KILLED, shm(8, 8), FULL, FAULTY), "exception", "KeyError"),
        (f"{WORKER_DIED}Killed.", Scene(OUTLIVED), "out_of_memory", "helper"),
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
        ("SaveError: failed to write shard 3", Scene(disk=FULL), "disk_full", "/scratch"),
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
    findings.explain(report, fatal_error.of_traceback(wrapper, text), Scene())
    assert report.cause == f"KeyError: 17 (passed on as {wrapper})"
