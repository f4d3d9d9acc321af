"""The errors that workers and embedded trackers raise."""

from collections.abc import Sequence
from typing import Any


class TrackerError(Exception):
    """The base of all our errors."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self),), vars(self)


class DiscoveryError(TrackerError):
    """No source names a tracker, or the one that is set is malformed."""


class AddressFileUnreadable(DiscoveryError, RuntimeError):
    """An address file is missing, or cannot be read."""


class AddressFileEmpty(DiscoveryError, ValueError):
    """An address file holds no address."""


class TrackerUnreachable(TrackerError, ConnectionError):
    """The tracker could not be reached before joining."""


class TrackerLost(TrackerError, ConnectionError):
    """After joining, the tracker went away, was stopped, or was replaced by another instance."""


class _Overdue(TrackerError, TimeoutError):
    def __init__(self, message: str, missing: Sequence[str | int] = ()) -> None:
        super().__init__(message)
        self.missing = list(missing)


class JoinTimeout(_Overdue):
    """The group did not form in time. `missing` lists the absent hosts, task ids or ranks, where they can be known."""


class WaitTimeout(_Overdue):
    """A wait ran out. `missing` lists the absent ranks, or the absent keys of the store."""


class Rejected(TrackerError):
    """The tracker turned this worker away.

    `reason` is one of: full, finished, duplicate, bad_rank, size_mismatch, wrong_job, unauthenticated, version,
    excluded.
    """

    def __init__(self, message: str, reason: str = "") -> None:
        super().__init__(message)
        self.reason = reason


class PeerFailed(TrackerError):
    """The job failed. The attributes describe its first failure, and are the same for every survivor.

    Where no rank is known to be at fault, `rank` is -1 and `host` is empty. So they are when nobody has failed, and
    the group is only `restarting`, to grow or at an operator's wish.

    `kind` is one of: exception, exit, signal, hang, silence, preempted, network, out_of_memory, shared_memory_full,
    disk_full, gpu_out_of_memory, gpu_fault, warning. Later releases may add more. It is empty when nobody has failed,
    or when the kind is not known. `role` is empty unless the job has several.
    """

    def __init__(
        self,
        message: str,
        rank: int = -1,
        host: str = "",
        cause: str = "",
        traceback: str = "",
        restarting: bool = False,
        last_lines: Sequence[str] = (),
        kind: str = "",
        role: str = "",
    ) -> None:
        super().__init__(message)
        self.rank = rank
        self.host = host
        self.cause = cause
        self.traceback = traceback
        self.restarting = restarting
        self.last_lines = list(last_lines)
        self.kind = kind
        self.role = role


class PeerLeft(TrackerError):
    """A collective can never complete, because `rank` has left."""

    def __init__(self, message: str, rank: int = -1) -> None:
        super().__init__(message)
        self.rank = rank


class ProtocolError(ValueError):
    """The other side sent something that it may not send. It ends only that side's call."""
