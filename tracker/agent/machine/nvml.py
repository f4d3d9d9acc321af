"""NVIDIA's GPUs, through nvidia-ml-py. Any call here may block for ever, so each belongs on a thread."""

import contextlib
import ctypes
import importlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

_LIBRARY = "libnvidia-ml.so.1"
_RECOVERY_FIELD = 230
_RESETS = frozenset({1, 2, 4, 6, 7})  # Its other values ask for something of the GPU's peers.
_UNCORRECTED, _SINCE_DRIVER_LOADED = 1, 0
_GPU_SENSOR = 0
_MOST_EVENTS = 256
# The errors with which the driver answers for a GPU that is out of order.
_STATES = {15: "it has fallen off the bus", 16: "it needs a reset"}
# Being idle, or at the power cap, is ordinary.
_THROTTLES = {0x20 | 0x40: "too hot", 0x80: "by its power supply", 0x8: "by its hardware"}


class Unavailable(OSError):
    """The package or the driver is missing."""


class GpuIdentity(NamedTuple):
    number: int
    uuid: str
    name: str = ""
    pci_address: str = ""
    """As sysfs spells it."""


@dataclass(frozen=True)
class Gpu:
    identity: GpuIdentity
    memory_used: int = 0
    memory_total: int = 0
    utilization: int | None = None
    """The share of the time in which a kernel ran, in per cent. NCCL's kernels also run while they wait."""
    watts: int = 0
    watts_limit: int = 0
    temperature: int | None = None
    throttled: str = ""
    ecc_errors: int | None = None
    """Uncorrectable ones."""
    xids: Sequence[int] = ()
    """Since the driver was opened."""
    state: str = ""
    """Why it is out of order."""
    processes: Mapping[int, int] = field(default_factory=dict)
    """The bytes that each holds. In a container, the ids may be the host's."""

    @property
    def memory_free(self) -> int:
        return self.memory_total - self.memory_used


class GpuDriver:
    def __init__(self) -> None:
        """Raises Unavailable."""
        try:
            ctypes.CDLL(_LIBRARY)  # The package is large, and of no use without this.
            self._api: Any = importlib.import_module("pynvml")
        except (ImportError, OSError) as error:
            raise Unavailable(error) from None
        self._handles: dict[GpuIdentity, Any] = {}
        self._xids: dict[str, list[int]] = {}
        self._events: Any = None
        try:
            self._api.nvmlInit()
            number = self._api.nvmlDeviceGetCount()
        except self._api.NVMLError as error:
            raise Unavailable(error) from None
        for index in range(number):
            # A cgroup may deny us a GPU that is counted.
            if handle := self._ask("nvmlDeviceGetHandleByIndex", index):
                self._handles[self._identify(index, handle)] = handle

    @property
    def identities(self) -> list[GpuIdentity]:
        return list(self._handles)

    def listen(self, gpus: Sequence[GpuIdentity]) -> None:
        """For their Xids. Earlier ones are lost."""
        self._events = self._ask("nvmlEventSetCreate")
        if self._events:
            xid = self._api.nvmlEventTypeXidCriticalError
            for gpu in gpus:
                self._ask("nvmlDeviceRegisterEvents", self._handles[gpu], xid, self._events)

    def read(self, gpus: Sequence[GpuIdentity]) -> list[Gpu]:
        for uuid, xid in self._new_xids():
            if xid not in self._xids.setdefault(uuid, []):
                self._xids[uuid].append(xid)
        return [self._read(gpu, self._handles[gpu]) for gpu in gpus]

    def close(self) -> None:
        """An open driver keeps an operator from resetting a GPU."""
        if self._events:
            self._ask("nvmlEventSetFree", self._events)
        self._ask("nvmlShutdown")

    def _ask(self, name: str, *arguments: object, on_error: Callable[[int], None] = lambda code: None) -> Any:
        """None if this GPU, driver or release of the package cannot say."""
        try:
            return getattr(self._api, name)(*arguments) if hasattr(self._api, name) else None
        except self._api.NVMLError as error:
            on_error(error.value)
            return None

    def _identify(self, index: int, handle: object) -> GpuIdentity:
        uuid, name, pci = (self._ask(f"nvmlDeviceGet{what}", handle) for what in ("UUID", "Name", "PciInfo"))
        return GpuIdentity(index, uuid or "", name or "", pci.busId[-12:].lower() if pci else "")

    def _new_xids(self) -> Iterator[tuple[str, int]]:
        for _ in range(_MOST_EVENTS if self._events else 0):
            if not (event := self._ask("nvmlEventSetWait_v2", self._events, 0)):
                return
            # A GPU that is lost no longer gives its UUID, but its handle is still the same address.
            uuids = (gpu.uuid for gpu, handle in self._handles.items() if bytes(handle) == bytes(event.device))
            yield next(uuids, ""), event.eventData

    def _read(self, gpu: GpuIdentity, handle: object) -> Gpu:
        errors: list[int] = []

        def get(what: str, *arguments: object) -> Any:
            return self._ask(f"nvmlDeviceGet{what}", handle, *arguments, on_error=errors.append)

        memory, rates, rows = get("MemoryInfo"), get("UtilizationRates"), get("RemappedRows")
        if (reasons := get("CurrentClocksEventReasons")) is None:
            reasons = get("CurrentClocksThrottleReasons") or 0  # Its name in drivers before 535.
        recovery = get("FieldValues", [_RECOVERY_FIELD])
        states = [_STATES[code] for code in errors if code in _STATES]
        if recovery and not recovery[0].nvmlReturn and recovery[0].value.uiVal in _RESETS:
            states.append(_STATES[16])
        if rows and rows[3]:
            states.append("it has no spare memory rows left")
        return Gpu(
            gpu,
            memory_used=memory.used if memory else 0,
            memory_total=memory.total if memory else 0,
            utilization=rates.gpu if rates else None,
            watts=(get("PowerUsage") or 0) // 1000,
            watts_limit=(get("EnforcedPowerLimit") or 0) // 1000,
            temperature=get("Temperature", _GPU_SENSOR),
            throttled=next((why for bits, why in _THROTTLES.items() if reasons & bits), ""),
            ecc_errors=get("TotalEccErrors", _UNCORRECTED, _SINCE_DRIVER_LOADED),
            xids=tuple(self._xids.get(gpu.uuid, ())),
            state=next(iter(states), ""),
            processes={one.pid: one.usedGpuMemory or 0 for one in get("ComputeRunningProcesses") or ()},
        )


def identities() -> list[GpuIdentity]:
    """Raises Unavailable."""
    with contextlib.closing(GpuDriver()) as driver:
        return driver.identities


def visible(gpus: Sequence[GpuIdentity], listed: Sequence[str] | None) -> list[GpuIdentity]:
    """In the order of CUDA_VISIBLE_DEVICES, which NVML ignores. Its numbers count only the GPUs that may be opened."""
    if listed is None:
        return list(gpus)
    return [gpu for name in listed for place, gpu in enumerate(gpus) if name == str(place) or gpu.uuid.startswith(name)]
