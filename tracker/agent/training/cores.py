"""Busy ranks or their workers are confined to fewer cores than they are, while the machine has others."""

import contextlib
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from tracker.agent.machine import cgroups
from tracker_proto.kinds import WarningKind
from tracker_proto.v1 import tracker_pb2 as pb
from worker._common import procfs
from worker._common.ranks import name_ranks
from worker._common.text import count

_CROWDED = 1.5  # Processes that want to run, for each core.
_MOSTLY = 0.75  # Of the readings, so that a busy start or checkpoint is no crowd.


class Placement(NamedTuple):
    """The cores that a launcher's processes may use."""

    machine: int
    launcher: int
    busy: Mapping[int, frozenset[int]]
    """By pid, of those that run or wait for a core just now. It is empty if none is confined."""


def read(pids: Iterable[int]) -> Placement:
    if not hasattr(os, "sched_getaffinity"):
        return Placement(0, 0, {})
    allowed = {}
    for pid in (1, 0, *pids):
        with contextlib.suppress(OSError):
            allowed[pid] = frozenset(os.sched_getaffinity(pid))
    # The first process has all the cores of the machine, or of the container.
    own = allowed.pop(0)
    machine = len(allowed.pop(1, own) | own)
    if all(len(cores) >= machine for cores in allowed.values()):
        return Placement(machine, len(own), {})
    busy = {pid: allowed[pid] for pid, usage in procfs.usage_of(list(allowed)).items() if usage.state == "R"}
    return Placement(int(min(machine, cgroups.cpu_quota())), len(own), busy)


class Cores:
    def __init__(self, host: str) -> None:
        self._host = host
        self._placement = Placement(0, 0, {})
        self._readings = 0
        self._crowds = defaultdict[frozenset[int], list[list[int]]](list)  # At each reading, the rank of each process.

    def hear(self, placement: Placement, rank_of: Mapping[int, int]) -> None:
        self._readings += 1
        if len(frozenset[int]().union(*placement.busy.values())) >= placement.machine:  # No core is left to give.
            return
        for cores, processes in Counter(placement.busy.values()).items():
            if processes >= _CROWDED * len(cores):
                self._placement = placement
                self._crowds[cores].append([rank_of[pid] for pid, own in placement.busy.items() if own == cores])

    def check(self) -> pb.Warning | None:
        cores, crowds = max(self._crowds.items(), key=lambda item: len(item[1]), default=(frozenset(), []))
        if len(crowds) < max(_MOSTLY * self._readings, 2):
            return None
        crowd, placement = sorted(crowds, key=len)[len(crowds) // 2], self._placement
        advice = (
            "The launcher has no more itself, so ask for more with --cpus-per-task, or `--bind-to none` under mpirun"
            if placement.launcher <= len(cores)
            else "Look for what sets their affinity, such as OMP_PROC_BIND, KMP_AFFINITY or `os.sched_setaffinity`"
        )
        text = (
            f"{len(crowd)} busy processes of {name_ranks(set(crowd))} on {self._host} share "
            f"{count(len(cores), 'core')}, though the machine has {placement.machine}. {advice}"
        )
        return pb.Warning(kind=WarningKind.CORES, text=text, job_wide=True)
