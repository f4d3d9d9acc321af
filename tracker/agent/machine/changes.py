"""Which changes of a machine's vitals are worth a message. A job that runs steadily sends next to none."""

from tracker.vitals import is_waiting, power_share
from tracker_proto.limits import MIB
from tracker_proto.v1.vitals_pb2 import Vitals

_SHARE_OF_USED, _SHARE_OF_FREE = 0.05, 0.25
_LEAST_BYTES, _LEAST_FILES = 4 * MIB, 16
_UTILIZATION_POINTS, _DEGREES = 50, 5
_POWER_POINTS = 0.15


def differ(told: Vitals, now: Vitals) -> bool:
    if _outline(told) != _outline(now):
        return True
    disks = zip((told.shared_memory, *told.disks), (now.shared_memory, *now.disks), strict=True)
    return (
        _has_moved(told.memory_used, now.memory_used, now.memory_limit)
        or _has_moved(told.memory_held, now.memory_held, now.memory_room)
        or _has_moved(told.open_files, now.open_files, now.open_files_limit, _LEAST_FILES)
        or any(_has_moved(before.used, after.used, after.size) for before, after in disks)
        or any(map(_gpus_differ, told.gpus, now.gpus))
    )


def _outline(vitals: Vitals) -> object:
    """What matters whenever it changes at all."""
    gpus = [(gpu.index, gpu.throttled, gpu.fault, list(gpu.ranks)) for gpu in vitals.gpus]
    mounts = [disk.mount for disk in (vitals.shared_memory, *vitals.disks)]
    return vitals.memory_limit, vitals.open_files_limit, vitals.link_errors.bit_length(), mounts, gpus


def _gpus_differ(told: Vitals.Gpu, now: Vitals.Gpu) -> bool:
    return (
        _has_moved(told.memory_used, now.memory_used, now.memory_total)
        or abs(told.utilization - now.utilization) >= _UTILIZATION_POINTS
        or abs((power_share(told) or 0) - (power_share(now) or 0)) >= _POWER_POINTS
        or is_waiting(told) != is_waiting(now)
        or abs(told.temperature - now.temperature) >= _DEGREES
    )


def _has_moved(told: int, now: int, limit: int, least: int = _LEAST_BYTES) -> bool:
    """The nearer the limit, the less it takes."""
    return abs(now - told) >= max(min(_SHARE_OF_USED * told, _SHARE_OF_FREE * (limit - told)), least)
