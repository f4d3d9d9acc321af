"""Ranks share a GPU while another is unused, or all hold memory on the first besides their own."""

from collections.abc import Sequence

from tracker.agent.machine.gpu_watch import GpuUse, home_of
from tracker.vitals import size
from tracker_proto.kinds import WarningKind
from tracker_proto.v1 import tracker_pb2 as pb
from worker._common.ranks import name_ranks

_SET_DEVICE = '`torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))`'


def check(gpus: Sequence[GpuUse], host: str) -> pb.Warning | None:
    """Of one reading. Ranks move about as they start, so it counts only if it holds for a whole window."""
    homes = {rank: home for gpu in gpus for rank in gpu.held if (home := home_of(rank, gpus))}
    return _shared(gpus, homes, host) or _strays(gpus, homes, host) if len(homes) > 1 else None


def _shared(gpus: Sequence[GpuUse], homes: dict[int, GpuUse], host: str) -> pb.Warning | None:
    unused = [gpu.number for gpu in gpus if not gpu.processes]
    crowded = max(gpus, key=lambda gpu: sum(home is gpu for home in homes.values()))
    ranks = [rank for rank, home in homes.items() if home is crowded]
    if len(ranks) < 2 or not unused:
        return None
    is_guess = len(ranks) < len(homes)  # The script does place its ranks, and may mean it so.
    text = (
        f"{name_ranks(ranks)} on {host} share GPU {crowded.number}{', probably by mistake,' * is_guess} while "
        f"GPU {unused[0]} is unused. Call {_SET_DEVICE} before anything goes to `cuda`"
    )
    return pb.Warning(kind=WarningKind.GPU_USE, subject="shared", text=text, job_wide=True, is_guess=is_guess)


def _strays(gpus: Sequence[GpuUse], homes: dict[int, GpuUse], host: str) -> pb.Warning | None:
    """Ranks that hold memory on yet other GPUs spread their model on purpose."""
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
