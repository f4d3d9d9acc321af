"""Reaching a tracker to look in on it. No seat is taken."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from tracker_proto.errors import TrackerError, TrackerLost
from tracker_proto.v1 import tracker_pb2 as pb
from worker._client.connection import Connection
from worker._client.dial import Target, dial_within
from worker._client.transport import CallError
from worker._common.settings import is_set, settings
from worker._common.timeouts import limit

_CONNECT_SECONDS = 2.0  # Enough for a tracker that was started a moment ago.


@contextmanager
def connect(address: str | None, address_file: str | None) -> Iterator[Connection]:
    seconds = limit(settings.connect_timeout) if is_set("connect_timeout") else _CONNECT_SECONDS
    with closing(dial_within(seconds, Target(address, address_file, accept_ended=True))) as connection:
        try:
            yield connection
        except CallError as error:
            if error.code == "UNIMPLEMENTED":
                raise TrackerError("That tracker is of an earlier release, which cannot do this") from None
            if error.is_our_fault:
                raise ValueError(str(error)) from None
            raise TrackerLost(f"Lost the tracker at {connection.address}: {error}") from None


def intervene(connection: Connection, wish: pb.Intervention, cannot: str) -> str:
    """Returns the tracker's name for the host, if the wish is about one."""
    decided = connection.call("Intervene", wish, pb.Decided, timeout=30)
    if decided.is_refused:
        raise TrackerError(f"{cannot}: {decided.text}")
    return decided.text
