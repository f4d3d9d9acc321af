"""The settings that the core goes by."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

from tracker_proto.addresses import short_name
from tracker_proto.v1 import tracker_pb2 as pb


@dataclass(frozen=True)
class Rules:
    """What the operator asked of a job. Durations are in seconds, and `math.inf` means no limit."""

    world_size: int
    min_workers: int
    launcher_weight: int = 0
    """If set, every launcher counts as this many seats towards the sizes here, whatever it brings."""
    size_source: str = ""
    spares: int = 0
    max_restarts: int = 0
    max_repeats: int = 0
    exclude_after: int = 2
    grow: bool = False
    preflight: str = "warn"
    sort_by: tuple[str, ...] = ("task", "host")
    hosts: tuple[str, ...] = ()
    timeout: float = 600.0
    timeout_per_join: bool = False
    """The timeout starts at `Began`, and again at each join, as XGBoost's own does."""
    last_call: float = 10.0
    heartbeat_timeout: float = 30.0
    resume_timeout: float = 3.0
    hang_warn: float = 60.0
    hang_timeout: float = math.inf
    slow_window: float = 60.0
    stop_on: frozenset[str] = frozenset()
    reached: pb.Steps = field(default_factory=pb.Steps, compare=False)
    """How far the job had come in its last run, if Slurm has requeued it."""
    own_machine: str = ""
    """The name of the tracker's."""
    own_launcher: pb.Join | None = field(default=None, compare=False)
    """What is known beforehand of the launcher that hosts the tracker."""

    def weight_of(self, join: pb.Join) -> int:
        return self.launcher_weight if self.launcher_weight and join.role == pb.Join.LAUNCHER else join.seats

    def filled_up(self, seats: int, spares: Iterable[int]) -> int:
        """The size of a group once it has taken in each spare that fits."""
        for weight in spares:
            if seats + weight <= self.world_size:
                seats += weight
        return seats

    @cached_property
    def listed_hosts(self) -> tuple[dict[str, str], Counter[str]]:
        """Each host's short name, and how often it is listed."""
        return {host: short_name(host) for host in self.hosts}, Counter(self.hosts)

    @property
    def stall_after(self) -> float:
        return min(self.hang_warn, self.hang_timeout)

    @property
    def report_after(self) -> float:
        """When members report a seat that has not moved: early enough for the tracker to know before it is a stall."""
        return max(min(self.stall_after / 3, 5), 1)
