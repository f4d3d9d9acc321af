"""The service that starts a distributed job and says who broke it.

Public: `launch`, `Tracker`, the errors that they raise, `tracker.logs` and `tracker.xgboost`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tracker_proto import __version__ as __version__
from tracker_proto.errors import JoinTimeout, PeerFailed, TrackerError, TrackerLost

if TYPE_CHECKING:
    from tracker.embedded import Tracker
    from tracker.launching.caller import launch

__all__ = ["JoinTimeout", "PeerFailed", "Tracker", "TrackerError", "TrackerLost", "launch"]
_LOADED_LATE = {"Tracker": "tracker.embedded", "launch": "tracker.launching.caller"}


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that `tracker --help` and torch's search for plugins stay quick.
    if name not in _LOADED_LATE:
        raise AttributeError(f"module 'tracker' has no attribute {name!r}")
    return getattr(import_module(_LOADED_LATE[name]), name)
