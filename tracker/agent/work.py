from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Work:
    """What to run on this machine, and how."""

    command: Sequence[str]
    seats: int
    grace: float
    probes: bool = True
    health_check: str | None = None
    health_check_timeout: float = 60.0
    is_warm: bool = False
    preload: Sequence[str] = ()
    kills_when_lost: bool = False
