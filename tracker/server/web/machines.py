"""The table of hosts."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tracker.vitals import NEARLY_FULL, is_waiting, part_of, power_share, trouble
from tracker_proto.v1.vitals_pb2 import Vitals
from worker._common.text import count, inert


class Cell(NamedTuple):
    text: str
    share: float | None = None
    is_trouble: bool = False


def table_of(hosts: Sequence[Vitals]) -> list[list[Any]]:
    """The titles, and then the rows, with those in trouble first. A column that says nothing is left out."""
    hosts = sorted(hosts, key=lambda one: trouble(one)[:-1], reverse=True)  # Rows would jump at each new reading.
    rows = [[Cell(inert(one.host)), _memory(one), _fullest_disk(one), _gpus(one.gpus)] for one in hosts]
    columns = zip(("Host", "Memory", "Fullest disk", "GPUs"), *rows, strict=True)
    telling = [column for column in columns if any(cell.text for cell in column[1:])]
    return [list(row) for row in zip(*telling, strict=True)]


def _memory(host: Vitals) -> Cell:
    return _filling(host.memory_used, host.memory_limit) if host.memory_limit else Cell("not known")


def _fullest_disk(host: Vitals) -> Cell:
    disks = [disk for disk in (host.shared_memory, *host.disks) if disk.size]
    disk = max(disks, key=lambda disk: disk.used / disk.size, default=None)
    return _filling(disk.used, disk.size, f" in {inert(disk.mount)}") if disk else Cell("")


def _filling(used: int, whole: int, where: str = "") -> Cell:
    return Cell(part_of(used, whole) + where, round(min(used / whole, 1), 2), used / whole >= NEARLY_FULL)


def _gpus(gpus: Sequence[Vitals.Gpu]) -> Cell:
    """One line for all, and one for each trouble. A full GPU is none, since frameworks keep what they once took."""
    sized = [(gpu.memory_used, gpu.memory_total) for gpu in gpus if gpu.memory_total]
    parts = (
        count(len(gpus), "GPU") if gpus else "",
        _work(gpus),
        _spread([gpu.temperature for gpu in gpus if gpu.HasField("temperature")], " °C"),
        f"up to {part_of(*max(sized, key=lambda pair: pair[0] / pair[1]))}" if sized else "",
    )
    troubles = [f"GPU {gpu.index}: {gpu.fault}" for gpu in gpus if gpu.fault]
    troubles += [f"GPU {gpu.index}: throttled ({gpu.throttled})" for gpu in gpus if gpu.throttled]
    return Cell("\n".join([", ".join(filter(None, parts)), *map(inert, troubles)]), is_trouble=bool(troubles))


def _work(gpus: Sequence[Vitals.Gpu]) -> str:
    if not (power := _spread([round(100 * share) for share in map(power_share, gpus) if share], "% of full power")):
        return _spread([gpu.utilization for gpu in gpus if gpu.HasField("utilization")], "% busy or waiting")
    waiting = list(filter(is_waiting, gpus))
    return f"{power} ({len(waiting)} probably waiting)" if waiting else power


def _spread(values: Sequence[int], unit: str) -> str:
    ends = sorted({min(values), max(values)}) if values else ()
    return f"{' to '.join(map(str, ends))}{unit}" if ends else ""
