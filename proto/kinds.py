"""The kinds of failure and of warning, by the names that users see."""

import enum

from tracker_proto.v1 import tracker_pb2 as pb

NAMES = {number: name.removeprefix("KIND_").lower() for name, number in pb.FailureKind.items() if number}
OF_MACHINES = frozenset(
    {
        pb.KIND_OUT_OF_MEMORY,
        pb.KIND_SHARED_MEMORY_FULL,
        pb.KIND_DISK_FULL,
        pb.KIND_GPU_OUT_OF_MEMORY,
        pb.KIND_GPU_FAULT,
    }
)
"""Those that a launcher has found by examining its machine."""


def name_of(kind: "pb.FailureKind.ValueType") -> str:
    """It is empty where nothing has failed, or the kind is not known."""
    return NAMES.get(kind, "")


class WarningKind(str, enum.Enum):
    """Every `pb.Warning.kind`. The tracker takes no other, and each has a row in docs/troubleshooting.md."""

    NAN = "nan"
    MEMORY = "memory"
    OOM_KILL = "oom_kill"
    DISK = "disk"
    MOUNT = "mount"
    OPEN_FILES = "open_files"
    GPU_THROTTLED = "gpu_throttled"
    GPU_ERRORS = "gpu_errors"
    GPU_DRIVER = "gpu_driver"
    LINK = "link"
    HOST = "host"
    NETWORK = "network"
    MISMATCH = "mismatch"
    PREFLIGHT = "preflight"
    PATTERN = "pattern"
    UNSYNCED = "unsynced"
    SAME_DATA = "same_data"
    SAME_ORDER = "same_order"
    WORLD = "world"
    MASTER = "master"
    NOT_RESUMED = "not_resumed"
    INPUT_BOUND = "input_bound"
    CORES = "cores"
    GPU_USE = "gpu_use"
    GPU_MEMORY = "gpu_memory"


OF_TRAINING = frozenset(
    {
        *(WarningKind.NAN, WarningKind.UNSYNCED, WarningKind.SAME_DATA, WarningKind.SAME_ORDER, WarningKind.WORLD),
        *(WarningKind.MASTER, WarningKind.NOT_RESUMED, WarningKind.INPUT_BOUND, WarningKind.CORES),
        *(WarningKind.GPU_USE, WarningKind.GPU_MEMORY),
    }
)
"""The faults of a job that runs. They outlast it, so `tracker ls` names them."""
