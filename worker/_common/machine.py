"""What tells this machine, and the devices that this process sees of it, from others."""

import functools
import itertools
import os

from worker._common.files import read_or_empty
from worker._common.variables import read

_ROCMS = ("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
GPU_VARIABLES = ("CUDA_VISIBLE_DEVICES", *_ROCMS, "ZE_AFFINITY_MASK")


@functools.cache
def boot_id() -> str:
    """The same wherever one kernel runs. Where the system does not say, the machine's name has to do."""
    return read_or_empty("/proc/sys/kernel/random/boot_id")[:18] or os.uname().nodename


def machine_id() -> str:
    """One network namespace of one kernel."""
    try:
        return f"{boot_id()}-{os.stat('/proc/self/ns/net').st_ino}"
    except OSError:
        return boot_id()


def is_rocm() -> bool:
    """Whether ROCm's variables choose the GPUs. Slurm sets them beside NVIDIA's own, whichever GPUs a node has."""
    return any(name in os.environ for name in _ROCMS) and not os.path.exists("/dev/nvidiactl")


def visible_gpus() -> list[str] | None:
    """The GPUs that the variables list, as torch reads them. None if no variable restricts them."""
    names = (*_ROCMS, "CUDA_VISIBLE_DEVICES") if is_rocm() else ("CUDA_VISIBLE_DEVICES", "ZE_AFFINITY_MASK")
    if (name := next((name for name in names if name in os.environ), None)) is None:
        return None
    entries = (entry.strip() for entry in read(name).strip("\"'").split(","))
    listed = list(itertools.takewhile(_names_device, entries))
    if len(set(listed)) < len(listed):
        return []
    # The driver hides all but these, and numbers them from 0 for the other variables to choose among.
    return [*map(str, range(len(listed)))] if name == "ROCR_VISIBLE_DEVICES" else listed


def _names_device(entry: str) -> bool:
    return entry[:1].isdecimal() or entry.upper().startswith(("GPU-", "MIG-"))
