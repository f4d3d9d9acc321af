"""The client library of cluster-tracker.

from worker import bootstrap, log_tracker

with bootstrap() as group:
    log_tracker(f"ack:{group.rank}")
"""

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
from worker._log import TrackerHandler, flush_logs, log_tracker
from worker._store import Store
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
