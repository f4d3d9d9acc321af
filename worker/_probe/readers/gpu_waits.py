"""How often the GPU is inside a collective. One that is slower than its peers hardly ever is."""

from __future__ import annotations

from .base import Reader, View
from .flight_recorder import has_start_events, is_gpu_in_collective

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class GpuWaits(Reader):
    subject = "the GPU's waits"

    def __init__(self, view: View) -> None:
        super().__init__(view)
        self._is_on = False
        self._glances = self._waiting = 0

    def glance(self) -> None:
        if self._is_on and (waits := self.view.torch.read(is_gpu_in_collective)) is not None:
            self._glances += 1
            self._waiting += waits

    def report(self, sample: dict[str, Any]) -> None:
        if self._glances:
            sample["gpu_waiting"] = self._waiting / self._glances
        self._glances = self._waiting = 0
        self._is_on = bool(self.view.counted_groups) and "recorder_variable" not in sample and has_start_events()
