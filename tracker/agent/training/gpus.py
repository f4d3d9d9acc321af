"""The checks of how ranks use their GPUs: where they are placed, and whether their tensors will fill them."""

from collections.abc import Sequence

from tracker.agent.machine.forecast import Forecast, roughly
from tracker.agent.machine.gpu_watch import GpuUse
from tracker.vitals import size
from tracker_proto.kinds import WarningKind
from tracker_proto.v1 import tracker_pb2 as pb
from worker._common.ranks import name_ranks
from worker._watch.training import AllocatorReading

_SET_DEVICE = '`torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))`'


def home_of(rank: int, gpus: Sequence[GpuUse]) -> GpuUse | None:
    return max((gpu for gpu in gpus if rank in gpu.held), key=lambda gpu: gpu.held[rank], default=None)


def check_placement(gpus: Sequence[GpuUse], host: str) -> pb.Warning | None:
    """Of one reading. Ranks move about as they start, so it counts only if it holds for a whole window."""
    homes = {rank: home for gpu in gpus for rank in gpu.held if (home := home_of(rank, gpus))}
    return _shared(gpus, homes, host) or _strays(gpus, homes, host) if len(homes) > 1 else None


def _shared(gpus: Sequence[GpuUse], homes: dict[int, GpuUse], host: str) -> pb.Warning | None:
    """Ranks share a GPU while another is unused."""
    unused = [gpu.number for gpu in gpus if not gpu.processes]
    crowded = max(gpus, key=lambda gpu: sum(home is gpu for home in homes.values()))
    ranks = [rank for rank, home in homes.items() if home is crowded]
    if len(ranks) < 2 or not unused:
        return None
    is_guess = len(ranks) < len(homes)  # The script does place its ranks, and may mean it so.
    doubt = ", probably by mistake," if is_guess else ""
    text = (
        f"{name_ranks(ranks)} on {host} share GPU {crowded.number}{doubt} while "
        f"GPU {unused[0]} is unused. Call {_SET_DEVICE} before anything goes to `cuda`"
    )
    return pb.Warning(kind=WarningKind.GPU_USE, subject="shared", text=text, job_wide=True, is_guess=is_guess)


def _strays(gpus: Sequence[GpuUse], homes: dict[int, GpuUse], host: str) -> pb.Warning | None:
    """All hold memory on the first GPU besides their own. If they hold it on yet others, that is on purpose."""
    first, *others = gpus
    strays = [rank for rank, home in homes.items() if home is not first]
    is_spread = any(homes[rank] is not gpu for gpu in others for rank in gpu.held)
    if not strays or is_spread or homes.keys() != first.held.keys():
        return None
    text = (
        f"GPU {first.number} on {host} loses {size(sum(first.held[rank] for rank in strays))} to "
        f"{name_ranks(strays)}, whose work is on other GPUs. Call {_SET_DEVICE} first of all, and give `torch.load` a "
        "`map_location`"
    )
    return pb.Warning(kind=WarningKind.GPU_USE, subject="strays", text=text, job_wide=True)


class GpuMemory:
    """What a rank's tensors take of its GPU grows from step to step, and will fill it.

    The driver's own figure says nothing of that, because torch keeps what it has freed and JAX takes most at once.
    """

    def __init__(self, rank: int, host: str, window: float) -> None:
        self._who = f"rank {rank} on {host}"
        self._forecast = Forecast()
        self._span = window / 2
        self._began: float | None = None
        self._early = 0
        """The most that it has had in its first span."""
        self._was_as_low_at = 0.0

    def check(self, memory: AllocatorReading, gpu: GpuUse, now: float) -> pb.Warning | None:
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
