"""Reaching a tracker to look in on it. No seat is taken."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager

import tenacity

from tracker_proto.channel import grpc
from tracker_proto.errors import TrackerLost, TrackerUnreachable
from worker._connection import Connection, Setback
from worker._dial import Dialer, Target
from worker._settings import is_set, limit, settings

_PATIENCE = 2.0  # Enough for a tracker that was started a moment ago.


@contextmanager
def connect(address: str | None, address_file: str | None) -> Iterator[Connection]:
    with closing(_dial(Dialer(Target(address, address_file, accept_ended=True)))) as connection:
        try:
            yield connection
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.INVALID_ARGUMENT:
                raise ValueError(error.details()) from None
            raise TrackerLost(f"Lost the tracker at {connection.address}: {error.details()}") from None


def _dial(dialer: Dialer) -> Connection:
    started, patience = time.monotonic(), limit(settings.connect_timeout) if is_set("connect_timeout") else _PATIENCE

    def worth_retrying(error: BaseException) -> bool:
        return isinstance(error, Setback) and time.monotonic() - started < min(patience, error.patience)

    try:
        retrying = tenacity.Retrying(retry=tenacity.retry_if_exception(worth_retrying), wait=tenacity.wait_fixed(0.1))
        return retrying(dialer.dial, probe=True)
    except Setback as setback:
        if not (dialer.found and isinstance(setback.error, TrackerUnreachable)):
            raise setback.error from None
        state = dialer.found._file.state if dialer.found._file else ""
        note = f", which says that the job has {state}" if state in ("finished", "failed") else ""
        raise TrackerUnreachable(f"{setback.error}. The address came from {dialer.found.source}{note}.") from None
