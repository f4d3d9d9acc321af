"""How often members tell of their progress. The larger the job, the rarer, so that the tracker's load has a bound."""

_PACES_PER_SECOND = 1000
_STEPS_PER_SECOND = 500


def pace_interval(window: float, world_size: int) -> float:
    return max(window, world_size / _PACES_PER_SECOND)


def steps_interval(ranks: range, world_size: int) -> float:
    """Scripts print their steps on the first rank or the last, so those members always tell at once."""
    return 0 if ranks.start == 0 or ranks.stop == world_size else world_size / _STEPS_PER_SECOND
