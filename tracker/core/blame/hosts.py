"""Whether a failure says anything against its host. It goes by the kind, and by how the other hosts fare."""

import enum
import statistics
from collections.abc import Sequence

from tracker_proto.v1 import tracker_pb2 as pb
from tracker_proto.v1.vitals_pb2 import Vitals

_MARGIN = 1.1  # Machines of one type differ a little in their sizes, and readings are not simultaneous.


class Suspicion(enum.Enum):
    OPEN = enum.auto()
    """The kind says nothing of whose fault it is. What happens in the next generations must show that."""
    PROGRAM = enum.auto()
    """The program asks for more than a sound host gives."""
    SURROUNDINGS = enum.auto()
    """It lies in what all hosts share, or have alike."""
    HOST = enum.auto()
    """This host lacks what the others have."""
    HARDWARE = enum.auto()
    """No program can cause it."""


def suspicion_of(failure: pb.Failure, others: Sequence[Vitals], is_shared: bool) -> Suspicion:
    """`others` are the hosts whose ranks have not failed in the same way. `is_shared` says that some host's have."""
    evidence = failure.evidence
    match failure.kind:
        case pb.KIND_GPU_FAULT:
            # A GPU is also "busy or unavailable" to a program that starts two ranks on one, on every host.
            return Suspicion.OPEN if is_shared and not evidence.is_hardwares else Suspicion.HARDWARE
        case pb.KIND_GPU_OUT_OF_MEMORY:
            return Suspicion.HOST if evidence.has_intruder and not is_shared else Suspicion.PROGRAM
        case pb.KIND_OUT_OF_MEMORY:
            # A leak fills all hosts to the same level. Only one with more room shows that this had too little.
            room = evidence.memory_room
            has_lived = any(one.memory_held * _MARGIN >= room and one.memory_room > room * _MARGIN for one in others)
            return Suspicion.HOST if room and has_lived else Suspicion.PROGRAM
        case pb.KIND_SHARED_MEMORY_FULL:
            sizes = [one.shared_memory.size for one in others if one.shared_memory.size]
            is_smaller = sizes and 0 < evidence.shared_memory_size * _MARGIN < statistics.median_low(sizes)
            return Suspicion.HOST if is_smaller else Suspicion.SURROUNDINGS
        case pb.KIND_DISK_FULL:
            is_own = evidence.local_disk and not any(evidence.local_disk in one.local_disks for one in others)
            return Suspicion.HOST if is_own and not is_shared else Suspicion.SURROUNDINGS
    return Suspicion.OPEN
