"""What a rank's tensors take of its GPU grows from step to step, and will fill it.

The driver's own figure says nothing of that, because torch keeps what it has freed and JAX takes most at once.
"""

from tracker.agent.machine.forecast import Forecast, roughly
from tracker.agent.machine.gpu_watch import GpuUse
from tracker_proto.kinds import WarningKind
from tracker_proto.v1 import tracker_pb2 as pb
from worker._common.readings import size
from worker._watch.training import Memory


class GpuMemory:
    def __init__(self, rank: int, host: str) -> None:
        self._who = f"rank {rank} on {host}"
        self._forecast = Forecast()
        self._lowest: int | None = None

    def check(self, memory: Memory, gpu: GpuUse, now: float) -> pb.Warning | None:
        self._lowest = min(self._lowest or memory.allocated, memory.allocated)
        # It fails once a step's own peak no longer fits on top of what is kept between steps.
        room = memory.reserved + gpu.memory_free - (memory.peak - memory.allocated)
        if (left := self._forecast.seconds_left(memory.allocated, room, now)) is None:
            return None
        text = (
            f"{self._who} will run out of GPU memory in {roughly(left)} at this rate: what its tensors keep between "
            f"steps has grown from {size(self._lowest)} to {size(memory.allocated)}. Look for tensors that "
            "are collected with their graph, as by `total += loss`, and keep `loss.item()` instead"
        )
        return pb.Warning(kind=WarningKind.GPU_MEMORY, text=text, is_jobs=True)
