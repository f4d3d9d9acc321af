"""What a rank's tensors take of its GPU grows from step to step, and will fill it.

The driver's own figure says nothing of that, because torch keeps what it has freed and JAX takes most at once.
"""

from tracker.agent.machine.forecast import Forecast, roughly
from tracker.agent.machine.gpu_watch import GpuUse
from tracker.vitals import size
from tracker_proto.kinds import WarningKind
from tracker_proto.v1 import tracker_pb2 as pb
from worker._watch.training import Memory


class GpuMemory:
    def __init__(self, rank: int, host: str, window: float) -> None:
        self._who = f"rank {rank} on {host}"
        self._forecast = Forecast()
        self._span = window / 2
        self._began: float | None = None
        self._early = 0
        """The most that it has had in its first span."""
        self._was_as_low_at = 0.0

    def check(self, memory: Memory, gpu: GpuUse, now: float) -> pb.Warning | None:
        self._began = now if self._began is None else self._began
        if now < self._began + self._span:
            self._early = max(self._early, memory.allocated)
        if memory.allocated <= self._early:
            self._was_as_low_at = now
        # It fails once a step's own peak no longer fits on top of what is kept between steps.
        room = memory.reserved + gpu.memory_free - (memory.peak - memory.allocated)
        left = self._forecast.seconds_left(memory.allocated, room, now)
        # Batches of many sizes may rise for a while by chance, but they also come down again.
        if left is None or now < self._was_as_low_at + self._span or room <= memory.allocated:
            return None
        text = (
            f"{self._who} will run out of GPU memory in {roughly(left)} at this rate: what its tensors keep between "
            f"steps has grown from {size(self._early)} to {size(memory.allocated)}. Look for tensors that "
            "are collected with their graph, as by `total += loss`, and keep `loss.item()` instead"
        )
        return pb.Warning(kind=WarningKind.GPU_MEMORY, text=text, job_wide=True)
