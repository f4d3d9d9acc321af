"""The GPUs that this launcher can see. No framework is imported, and no GPU gets a context."""

import glob
import hashlib
import itertools
import math
import os
import re
from typing import TYPE_CHECKING

from tracker.agent.machine import cgroups
from tracker.agent.system.process import Program, run_now
from tracker_proto.limits import DRIVER_SECONDS
from worker._common import machine
from worker._common.files import read_or_empty

if TYPE_CHECKING:
    from tracker.agent.machine.nvml import GpuIdentity

_NVIDIAS, _OTHERS = "/dev/nvidia[0-9]*", "/dev/dri/renderD*"
_QUERY = ("nvidia-smi", "--query-gpu=index,uuid,pci.bus_id", "--format=csv,noheader")
# As in `0, GPU-5c1e, 00000000:1B:00.0`. A GPU that is on no PCI bus has `[N/A]` there.
_ROW = r"(?m)^(\d+), *(\S+), *(?:\w*(\w{4}:\w\w:\w\w\.\w))?"


def count_processes(kind: str) -> int:
    """For -n gpu, xpu, cpu or auto."""
    gpus = 0 if kind == "cpu" else _count_gpus(is_wanted=kind != "auto")
    if kind in ("gpu", "xpu") and not gpus:
        hidden = next((f"{name} is {os.environ[name]!r}" for name in machine.GPU_VARIABLES if name in os.environ), "")
        raise ValueError(f"-n {kind} finds no GPU: {hidden or 'no driver lists one'}; give a number, or -n auto")
    return gpus or math.ceil(min(cgroups.bound_cores(), cgroups.cpu_quota()))


def fingerprint() -> str:
    """Under Slurm's cgroups, two tasks may each call another GPU number 0, and then only their access differs."""
    allowed = sorted(_readable(_NVIDIAS, _OTHERS))
    chosen = machine.visible_gpus()
    if machine.is_rocm():  # The list may number only what this variable has left.
        allowed.append(os.environ.get("ROCR_VISIBLE_DEVICES", ""))
    return hashlib.sha256(repr((chosen, allowed)).encode()).hexdigest()[:16]


def pci_addresses() -> list[str]:
    """Of the visible NVIDIA GPUs, in their order, as sysfs spells them."""
    from tracker.agent.machine import nvml

    return [gpu.pci_address for gpu in nvml.visible(_nvidias(), machine.visible_gpus())]


def _count_gpus(is_wanted: bool) -> int:
    """As for torch, the variables' list ends at the first GPU that is not there.

    Where no driver that we know shows any, the list is believed only if the user has said that there are GPUs.
    """
    if (visible := machine.visible_gpus()) == []:
        return 0
    present = len(_nvidias()) or len(_readable(_NVIDIAS)) or _count_amds()
    if visible is None:
        return present
    if not present:
        return len(visible) if is_wanted or "ZE_AFFINITY_MASK" in os.environ else 0
    return len(list(itertools.takewhile(lambda name: not name.isdecimal() or int(name) < present, visible)))


def _readable(*patterns: str) -> list[str]:
    return [path for pattern in patterns for path in glob.glob(pattern) if os.access(path, os.R_OK)]


def _nvidias() -> "list[GpuIdentity]":
    """nvidia-smi stands in for the extra `gpu`, which most environments lack."""
    from tracker.agent.machine import nvml  # Most launchers are given their number of ranks, and never need these.
    from tracker.agent.machine.gauge import Gauge

    (gauge := Gauge(nvml.identities)).poll(0)
    if not gauge.wait(DRIVER_SECONDS):
        raise ValueError(f"NVIDIA's driver did not answer within {DRIVER_SECONDS:g} s; check it with nvidia-smi")
    if gauge.latest is not None:
        return gauge.latest
    rows = re.findall(_ROW, _ask_nvidia_smi())
    return [nvml.GpuIdentity(int(index), uuid, pci_address=address.lower()) for index, uuid, address in rows]


def _ask_nvidia_smi() -> str:
    lines: list[str] = []
    try:
        status = run_now(Program(_QUERY), lines.extend, DRIVER_SECONDS)
    except OSError:
        return ""
    if status is None:
        raise ValueError(f"nvidia-smi did not answer within {DRIVER_SECONDS:g} s; check this machine's driver")
    return "" if status else "\n".join(lines)


def _count_amds() -> int:
    """The driver lists CPUs too, with no SIMD units."""
    nodes = map(read_or_empty, glob.glob("/sys/class/kfd/kfd/topology/nodes/*/properties"))
    return sum(bool(re.search(r"^simd_count [1-9]", node, re.MULTILINE)) for node in nodes)
