from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class WorkerSpec:
    """What to run on this machine, and how."""

    command: Sequence[str]
    seats: int
    grace: float = 10.0
    probes: bool = True
    health_check: str | None = None
    health_check_timeout: float = 60.0
    is_warm: bool = False
    preload: Sequence[str] = ()
    kills_when_lost: bool = False
    master_port: int | None = None
    role: str = "default"
    numa_binding: str | None = None
    has_virtual_local_rank: bool = False
    tty_rank: int | None = None
    shown_ranks: Sequence[int] = ()
    redirects: Mapping[str, int] = field(default_factory=dict)
    """By local rank, or for all by the empty key: 1 is stdout, 2 stderr, and 3 both."""
    tee: Mapping[str, int] = field(default_factory=dict)
    is_remote: bool = False
    """Its stderr leads to the launcher that hosts the tracker, which tells the job's story itself."""

    def is_quiet(self, local_rank: int, stream: int) -> bool:
        """As under torchrun, a stream stays off the console if it is only redirected, or its rank is filtered out."""
        redirected, teed = (streams.get(str(local_rank), streams.get("", 0)) for streams in (self.redirects, self.tee))
        return bool(stream & redirected & ~teed or (self.shown_ranks and local_rank not in self.shown_ranks))
