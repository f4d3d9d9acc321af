"""The client library of cluster-tracker.

from worker import bootstrap, log_tracker

with bootstrap() as group:
    log_tracker(f"ack:{group.rank}")
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from tracker_proto import __version__ as __version__
from tracker_proto.errors import (
    AddressFileEmpty,
    AddressFileUnreadable,
    DiscoveryError,
    JoinTimeout,
    PeerFailed,
    PeerLeft,
    Rejected,
    TrackerError,
    TrackerLost,
    TrackerUnreachable,
    WaitTimeout,
)
from worker import env
from worker._bootstrap import bootstrap
from worker._common.settings import settings
from worker._group import Group, Peer
from worker._log import flush_logs, log_tracker
from worker._store import Store

# A launcher's child needs none of this, and grpcio least of all. Any other process loads it now, because workers that
# are forked later would each pay for it while the group waits.
if TYPE_CHECKING or not os.environ.get("TRACKER_LOCAL"):
    from worker import _watcher  # noqa: F401
    from worker import discovery as discovery
    from worker._client import dial as _dial  # noqa: F401
    from worker._handler import TrackerHandler
    from worker.discovery import Discovery, discover

__all__ = [
    "AddressFileEmpty",
    "AddressFileUnreadable",
    "Discovery",
    "DiscoveryError",
    "Group",
    "JoinTimeout",
    "Peer",
    "PeerFailed",
    "PeerLeft",
    "Rejected",
    "Store",
    "TrackerError",
    "TrackerHandler",
    "TrackerLost",
    "TrackerUnreachable",
    "WaitTimeout",
    "bootstrap",
    "discover",
    "env",
    "flush_logs",
    "log_tracker",
    "settings",
]

_LOADED_LATE = {"TrackerHandler": "worker._handler", "Discovery": "worker.discovery", "discover": "worker.discovery"}


def __getattr__(name: str) -> Any:
    if name == "discovery":
        return import_module("worker.discovery")
    if name not in _LOADED_LATE:
        raise AttributeError(f"module 'worker' has no attribute {name!r}")
    return getattr(import_module(_LOADED_LATE[name]), name)
