"""--numa-binding: the CPUs near each local rank's GPU, in torchrun's four modes."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from tracker.agent.machine import gpus
from worker._common.console import say
from worker._common.files import read_or_empty

Cpus = frozenset[int]


class Topology:
    def __init__(self, allowed: Cpus, gpus: Sequence[str], root: Path = Path("/sys")) -> None:
        """`gpus` are PCI addresses."""
        self._cpu_folder = root / "devices/system/cpu"
        lists = {int(path.parent.name[4:]): path for path in root.glob("devices/system/node/node[0-9]*/cpulist")}
        self._nodes = {
            node: cpus for node in sorted(lists) if (cpus := _cpus(read_or_empty(lists[node])) & allowed)
        } or {0: allowed}
        self._allowed = allowed
        self._gpu_nodes = [
            max(int(read_or_empty(root / "bus/pci/devices" / gpu / "numa_node") or 0), 0) for gpu in gpus
        ]

    def cpus_for(self, mode: str, local_rank: int, local_size: int) -> Cpus:
        # With no GPU to be near, the ranks are spread over the nodes.
        nodes = self._gpu_nodes or [list(self._nodes)[n * len(self._nodes) // local_size] for n in range(local_size)]
        index = local_rank % len(nodes)
        near = self._nodes.get(nodes[index], self._allowed)
        turn, sharers = nodes[:index].count(nodes[index]), nodes.count(nodes[index])
        if mode == "socket":
            return frozenset(cpu for cpu in self._allowed if self._socket(cpu) == self._socket(min(near)))
        if mode == "core-complex":
            complexes = sorted(_grouped(near, self._last_cache), key=len, reverse=True)
            return complexes[turn % len(complexes)]
        if mode == "exclusive":
            cores = _grouped(near, lambda cpu: self._read(cpu, "topology/thread_siblings_list") or str(cpu))
            if len(cores) < sharers:
                return cores[turn % len(cores)]
            each, extra = divmod(len(cores), sharers)
            start, end = (one * each + min(one, extra) for one in (turn, turn + 1))
            return frozenset().union(*cores[start:end])
        return near

    def _socket(self, cpu: int) -> str:
        return self._read(cpu, "topology/physical_package_id")

    def _last_cache(self, cpu: int) -> str:
        caches = sorted(
            (self._cpu_folder / f"cpu{cpu}").glob("cache/index*"), key=lambda cache: read_or_empty(cache / "level")
        )
        return read_or_empty(caches[-1] / "shared_cpu_list") if caches else ""

    def _read(self, cpu: int, name: str) -> str:
        return read_or_empty(self._cpu_folder / f"cpu{cpu}" / name)


def of_this_machine() -> Topology:
    if not hasattr(os, "sched_getaffinity"):
        raise ValueError("--numa-binding works only on Linux; leave it out")
    if not (addresses := gpus.pci_addresses()):
        say("warning: --numa-binding finds no NVIDIA GPU, so it spreads the ranks over the NUMA nodes")
    return Topology(frozenset(os.sched_getaffinity(0)), addresses)


def _cpus(text: str) -> Cpus:
    """From `0-3,8`."""
    spans = re.findall(r"(\d+)(?:-(\d+))?", text)
    return frozenset(cpu for first, last in spans for cpu in range(int(first), int(last or first) + 1))


def _grouped(cpus: Cpus, key: Callable[[int], str]) -> list[Cpus]:
    groups: dict[str, set[int]] = {}
    for cpu in sorted(cpus):
        groups.setdefault(key(cpu), set()).add(cpu)
    return [frozenset(group) for group in groups.values()]
