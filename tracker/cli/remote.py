"""Reaching a tracker to look in on it. No seat is taken."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager

from tracker_proto.errors import TrackerError, TrackerLost, TrackerUnreachable
from worker._client.connection import Connection
from worker._client.dial import Dialer, Target
from worker._client.retry import DialError, Retry
from worker._client.transport import CallError
from worker._common.settings import is_set, settings
from worker._common.timeouts import limit

_CONNECT_SECONDS = 2.0  # Enough for a tracker that was started a moment ago.


@contextmanager
def connect(address: str | None, address_file: str | None) -> Iterator[Connection]:
    with closing(_dial(Dialer(Target(address, address_file, accept_ended=True)))) as connection:
        try:
            yield connection
        except CallError as error:
            if error.is_our_fault:
                raise ValueError(str(error)) from None
            raise TrackerLost(f"Lost the tracker at {connection.address}: {error}") from None


def _dial(dialer: Dialer) -> Connection:
    retry = Retry()
    deadline = time.monotonic() + (limit(settings.connect_timeout) if is_set("connect_timeout") else _CONNECT_SECONDS)
    while True:
        try:
            return dialer.dial(dialer.locate(), probe=True)
        except DialError as failure:
            if not retry.failed(failure, now := time.monotonic()) or now >= deadline:
                raise _with_source(failure.error, dialer) from None
        time.sleep(retry.pause())


def _with_source(error: TrackerError, dialer: Dialer) -> TrackerError:
    if not (dialer.found and isinstance(error, TrackerUnreachable)):
        return error
    state = dialer.found._file.state if dialer.found._file else ""
    note = f", which says that the job has {state}" if state in ("finished", "failed") else ""
    return TrackerUnreachable(f"{error}. The address came from {dialer.found.source}{note}.")
