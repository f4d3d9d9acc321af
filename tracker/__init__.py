"""The service that starts a distributed job and says who broke it.

Public: `Tracker`, `tracker.logs` and `tracker.xgboost`.
"""

from typing import TYPE_CHECKING, Any

from tracker_proto import __version__ as __version__

if TYPE_CHECKING:
    from tracker.embedded import Tracker

__all__ = ["Tracker"]


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that `tracker --help` and torch's search for plugins stay quick.
    if name != "Tracker":
        raise AttributeError(f"module 'tracker' has no attribute {name!r}")
    from tracker.embedded import Tracker

    return Tracker
