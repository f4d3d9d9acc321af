"""What tells this machine, and the devices that this process sees of it, from others."""

import functools
import itertools
import os

from worker._common.variables import read

GPU_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "ZE_AFFINITY_MASK")


@functools.cache
def boot_id() -> str:
    """The same wherever one kernel runs. Where the system does not say, the machine's name has to do."""
    try:
        with open("/proc/sys/kernel/random/boot_id", "rb", buffering=0) as file:
            return file.read(18).decode()
    except OSError:
        return os.uname().nodename


def machine_id() -> str:
    """One network namespace of one kernel."""
    try:
        return f"{boot_id()}-{os.stat('/proc/self/ns/net').st_ino}"
    except OSError:
        return boot_id()


def visible_gpus() -> list[str] | None:
    """None if no variable restricts them. As for the driver, the list ends at an entry that names no device."""
    if (name := next((name for name in GPU_VARIABLES if name in os.environ), None)) is None:
        return None
    entries = (entry.strip() for entry in read(name).strip("\"'").split(","))
    return list(
        itertools.takewhile(lambda entry: entry[:1].isdecimal() or entry.upper().startswith(("GPU-", "MIG-")), entries)
    )
