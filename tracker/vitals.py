"""A machine's vitals in words, so that the tracker and every launcher tell them alike."""

from tracker_proto.v1.vitals_pb2 import Vitals
from worker._common.ranks import name_ranks
from worker._common.text import inert

NEARLY_FULL = 0.9
"""A machine that dies whole with this share of its memory in use has probably run out."""
ALL_BUT_FULL = 0.95
"""This share is worth a warning, even if it no longer grows."""
# An H200 drew 19% of its limit while it only waited in NCCL, and over 90% while it trained.
_WAITING_POWER = 0.3
_UNITS = ("B", "KiB", "MiB", "GiB", "TiB", "PiB")


def size(number: float) -> str:
    """As in `450 MiB` or `1.5 GiB`."""
    power = min(max(int(number).bit_length() - 1, 0) // 10, len(_UNITS) - 1)
    scaled = number / 1024**power
    decimals = 1 if scaled < 100 else 0
    return f"{scaled:,.{decimals}f}".removesuffix(".0") + f" {_UNITS[power]}"


def part_of(used: float, whole: float) -> str:
    return f"{size(used)} of {size(whole)}"


def memory_share(vitals: Vitals) -> float:
    return vitals.memory_used / vitals.memory_limit if vitals.memory_limit else 0


def power_share(gpu: Vitals.Gpu) -> float | None:
    return gpu.power / gpu.power_limit if gpu.power and gpu.power_limit else None


def is_waiting(gpu: Vitals.Gpu) -> bool | None:
    """Whether it probably does next to no work. Its utilization cannot tell, since NCCL spins while it waits."""
    return None if (share := power_share(gpu)) is None else share < _WAITING_POWER


def trouble(vitals: Vitals) -> tuple[bool, bool, bool, float]:
    """Sorts hosts from the one that fares best to the one that fares worst. A full disk may be that of all."""
    has_bad_gpu, memory = any(gpu.fault or gpu.throttled for gpu in vitals.gpus), memory_share(vitals)
    has_full_disk = any(disk.used >= NEARLY_FULL * disk.size > 0 for disk in (vitals.shared_memory, *vitals.disks))
    return has_bad_gpu, memory >= NEARLY_FULL, has_full_disk, memory


def describe_vitals(vitals: Vitals) -> list[str]:
    """A line for the machine, and one for each GPU."""
    parts = [f"memory {part_of(vitals.memory_used, vitals.memory_limit) if vitals.memory_limit else 'not known'}"]
    disks = (vitals.shared_memory, *vitals.disks)
    parts += [f"{inert(disk.mount)} {part_of(disk.used, disk.size)}" for disk in disks if disk.size]
    if vitals.open_files * 2 > vitals.open_files_limit > 0:
        parts.append(f"{vitals.open_files:,} of {vitals.open_files_limit:,} open files")
    if vitals.link_errors:
        parts.append(f"link errors {vitals.link_errors:,}")
    return [", ".join(parts), *map(_describe_gpu, vitals.gpus)]


def _describe_gpu(gpu: Vitals.Gpu) -> str:
    parts = (
        gpu.memory_total and part_of(gpu.memory_used, gpu.memory_total),
        _describe_work(gpu),
        gpu.HasField("temperature") and f"{gpu.temperature} °C",
        gpu.throttled and f"throttled ({gpu.throttled})",
        gpu.fault,
    )
    users = f" ({name_ranks(gpu.ranks)})" if gpu.ranks else ""
    return inert(f"GPU {gpu.index}{users}: {', '.join(str(part) for part in parts if part) or 'not known'}")


def _describe_work(gpu: Vitals.Gpu) -> str:
    if (share := power_share(gpu)) is None:
        return f"{gpu.utilization}% busy or waiting" if gpu.HasField("utilization") else ""
    return f"{share:.0%} of full power" + (" (probably waiting)" if is_waiting(gpu) else "")
