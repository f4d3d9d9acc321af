from dataclasses import dataclass


@dataclass(frozen=True)
class Rules:
    """What the operator asked of a job. Durations are in seconds, and `math.inf` means no limit."""

    world_size: int
    min_workers: int
    spares: int = 0
    max_restarts: int = 0
    sort_by: tuple[str, ...] = ("task", "host")
    hosts: tuple[str, ...] = ()
    timeout: float = 600.0
    timeout_per_join: bool = False
    """The timeout starts again at each join, as XGBoost's own does."""
    last_call: float = 10.0
    heartbeat_timeout: float = 30.0
    resume_timeout: float = 3.0
