"""Retires operations, and aborts the process when one times out or has lost its peer."""

import _thread
import os
import resource
import time
from typing import NamedTuple

from support.nccl import device, recorder

_PERIOD_SECONDS = 0.1
_DUMP_SECONDS = 4 * int(os.environ.get("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", 15_000)) / 1000
_DUMP_SIGNAL = f"dump-signal-{os.environ.get('MASTER_PORT')}"
_SOURCE = "/pytorch/torch/csrc/distributed/c10d/ProcessGroupNCCL.cpp"
_REMOTE_ERROR = (
    "NCCL error: remote process exited or there was a network error, NCCL version 2.29.7\n"
    "ncclRemoteError: A call failed possibly due to a network error or a remote process exiting prematurely.\n"
    "Last error:\n"
    "socketProgress: Connection closed by remote peer localhost<45074>"
)
_DEBUGGING_ADVICE = (
    "CUDA kernel errors might be asynchronously reported at some other API call, so the stacktrace below might be "
    "incorrect.\nFor debugging consider passing CUDA_LAUNCH_BLOCKING=1\n"
)


class Operation(NamedTuple):
    group: object
    entry: recorder.Entry
    number: int
    """Sends and receives are numbered apart from collectives, but both go into the group's status."""
    kind: str
    elements: int
    arrivals: list
    """The ranks that it needs, each with the event of its arrival."""
    enqueued_at: float


_pending = []
_device_errors = []


def start(fabric, world):
    _thread.start_new_thread(device.frameless(_run), (fabric, world))


def watch(operation):
    operation.group.last["enqueued"] = operation.number
    _pending.append(operation)


def break_gpu(error):
    """From now on, asking whether an operation has ended fails with this error of CUDA's."""
    _device_errors.append(f"CUDA error: {error}\n{_DEBUGGING_ADVICE}")


def _run(fabric, world):
    has_dumped = False
    while True:
        yield _sleep(_PERIOD_SECONDS)
        if not (has_dumped or _pending) and os.path.exists(_DUMP_SIGNAL):
            has_dumped = True
            _log(world, f"{_prefix(world)}Observed flight recorder dump signal from another rank via TCPStore.")
            _log_dump(world, "another rank")
        for operation in list(_pending):
            group, entry = operation.group, operation.entry
            waited_ms = int((time.monotonic() - operation.enqueued_at) * 1000)
            if recorder.HAS_START_EVENTS and entry.start.has_happened:
                group.last["started"] = max(group.last["started"], operation.number)
            if _device_errors:
                _rethrow(group, _device_errors[0], "c10_cuda_check_implementation", frames=12)
            elif entry.end.has_happened:
                group.last["completed"] = operation.number
                entry.retire()
                _pending.remove(operation)
            elif any(fabric.has_gone(rank) and not event.has_happened for rank, event in operation.arrivals):
                yield from _abort(operation, _REMOTE_ERROR, "checkForNCCLErrorsInternal", frames=8)
            elif waited_ms > group.timeout_ms:
                error = (
                    f"[Rank {group.rank()}] Watchdog caught collective operation timeout: "
                    f"WorkNCCL(SeqNum={operation.number}, OpType={operation.kind}, NumelIn={operation.elements}, "
                    f"NumelOut={operation.elements}, Timeout(ms)={group.timeout_ms}) "
                    f"ran for {waited_ms} milliseconds before timing out."
                )
                _log(group, error)
                open(_DUMP_SIGNAL, "w").close()
                _log_dump(group, "this local rank")
                yield from _abort(operation, error, "checkTimeout", frames=7)


def _log_dump(group, origin):
    _log(group, f"{_prefix(group)}Received a dump signal due to a collective timeout from {origin}")
    _log(group, f"{_prefix(group)}ProcessGroupNCCL preparing to dump debug info. Include stack trace: 1")


def _abort(operation, error, origin, frames):
    group = operation.group
    _log(
        group,
        f"{_prefix(group)} failure detected by watchdog at work sequence id: {operation.number} PG status: "
        f"last enqueued work: {group.last['enqueued']}, last completed work: {group.last['completed']}",
    )
    yield _sleep(_DUMP_SECONDS)
    _log(
        group,
        f"[Rank {group.rank()}] Some NCCL operations have failed or timed out. Due to the asynchronous nature of CUDA "
        "kernels, subsequent GPU operations might run on corrupted/incomplete data.",
    )
    _log(group, f"[Rank {group.rank()}] To avoid data inconsistency, we are taking the entire process down.")
    _rethrow(group, error, origin, frames)


def _rethrow(group, error, origin, frames):
    what = f"{_prefix(group)}Process group watchdog thread terminated with exception: {error}"
    what += f"\n{_backtrace(origin, frames)}"
    _log(group, what)
    _write(f"terminate called after throwing an instance of 'c10::DistBackendError'\n  what():  {what}")
    _write(_backtrace("run", 6))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.abort()


def _prefix(group):
    return f"[PG ID {group.local_id} PG GUID {group.uid}({group.description}) Rank {group.rank()}] "


def _backtrace(origin, frames):
    lines = [f"Exception raised from {origin} at {_SOURCE}:2063 (most recent call first):"]
    lines += [f"frame #{n}: <unknown function> + 0xd{n}f4 (0x7f3bca9d5df4 in libtorch_cuda.so)" for n in range(frames)]
    return "\n".join([*lines, ""])


def _log(group, text):
    stamp = f"{time.strftime('%m%d %H:%M:%S')}.{time.time_ns() % 10**9:09}"
    _write(f"[rank{group.ranks[group.rank()]}]:[E{stamp} ProcessGroupNCCL.cpp:2057] {text}")


def _write(text):
    os.write(2, f"{text}\n".encode())


def _sleep(seconds):
    return device.NEVER.wait(seconds=seconds, spins=False)
