"""The table of hosts, from the `hosts` of `tracker status --json`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tracker_proto import limits
from worker._common.readings import NEARLY_FULL
from worker._common.text import count, inert

_GIB = limits.KIB**3

Reading = dict[str, Any]


class Cell(NamedTuple):
    text: str
    share: float | None = None
    is_trouble: bool = False


def table_of(hosts: Sequence[Reading]) -> list[list[Any]]:
    """The titles, and then the rows, with those in trouble first. A column that says nothing is left out."""
    rows = [[Cell(inert(one["host"])), _memory(one), _fullest_disk(one), _gpus(one["gpus"])] for one in hosts]
    rows.sort(key=lambda row: not any(cell.is_trouble for cell in row))
    columns = zip(("Host", "Memory", "Fullest disk", "GPUs"), *rows, strict=True)
    telling = [column for column in columns if any(cell.text for cell in column[1:])]
    return [list(row) for row in zip(*telling, strict=True)]


def _memory(host: Reading) -> Cell:
    return _filling(host["memory_used"], host["memory_limit"]) if host["memory_limit"] else Cell("not known")


def _fullest_disk(host: Reading) -> Cell:
    disk = max(host["disks"], key=lambda disk: disk["used"] / disk["size"], default=None)
    return _filling(disk["used"], disk["size"], f" in {inert(disk['mount'])}") if disk else Cell("")


def _filling(used: int, whole: int, where: str = "") -> Cell:
    return Cell(_part_of(used, whole) + where, round(min(used / whole, 1), 2), used / whole >= NEARLY_FULL)


def _part_of(used: int, whole: int) -> str:
    size, unit, digits = (_GIB, "GiB", int(whole < 100 * _GIB)) if whole >= _GIB else (limits.MIB, "MiB", 0)
    return f"{used / size:,.{digits}f} of {whole / size:,.{digits}f} {unit}"


def _gpus(gpus: Sequence[Reading]) -> Cell:
    """One line for all, and one for each trouble. A full GPU is none, since frameworks keep what they once took."""
    if not gpus:
        return Cell("")
    sized = [(gpu["memory_used"], gpu["memory_total"]) for gpu in gpus if gpu["memory_total"]]
    parts = (
        count(len(gpus), "GPU"),
        _work(gpus),
        _spread([gpu["temperature"] for gpu in gpus], " °C"),
        f"up to {_part_of(*max(sized, key=lambda pair: pair[0] / pair[1]))}" if sized else "",
    )
    troubles = [f"GPU {gpu['index']}: {gpu['fault']}" for gpu in gpus if gpu["fault"]]
    troubles += [f"GPU {gpu['index']}: throttled ({gpu['throttled']})" for gpu in gpus if gpu["throttled"]]
    return Cell("\n".join([", ".join(filter(None, parts)), *map(inert, troubles)]), is_trouble=bool(troubles))


def _work(gpus: Sequence[Reading]) -> str:
    powered = [gpu for gpu in gpus if gpu["waiting"] is not None]
    if not powered:
        return _spread([gpu["utilization"] for gpu in gpus], "% busy or waiting")
    power = _spread([round(100 * gpu["power"] / gpu["power_limit"]) for gpu in powered], "% of full power")
    waiting = [gpu for gpu in powered if gpu["waiting"]]
    return f"{power} ({len(waiting)} probably waiting)" if waiting else power


def _spread(values: Sequence[int | None], unit: str) -> str:
    if not (known := [value for value in values if value is not None]):
        return ""
    return f"{min(known)}{unit}" if min(known) == max(known) else f"{min(known)} to {max(known)}{unit}"
