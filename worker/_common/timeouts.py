"""A timeout in the three forms that it takes: ours, the protocol's and the standard library's."""

import math


def limit(seconds: float | None) -> float:
    """A timeout as a number, where none, zero or less is infinity. So is one too long for a lock or for gRPC."""
    if seconds is not None and not isinstance(seconds, int) and math.isnan(seconds):
        raise ValueError("a timeout must be a number of seconds, not nan")
    return seconds if seconds is not None and 0 < seconds < 1e8 else math.inf


def on_wire(seconds: float | None) -> float:
    """A timeout as our messages hold it, where 0 means none."""
    return 0 if seconds is None else finite(limit(seconds)) or 0


def finite(seconds: float) -> float | None:
    """A timeout as the standard library takes it."""
    return max(seconds, 0) if seconds < math.inf else None
