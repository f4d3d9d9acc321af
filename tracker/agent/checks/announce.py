"""What the tracker hears from a launcher that has not joined: that it is running its checks, or has failed them."""

import contextlib
from collections.abc import Iterator

from tracker_proto.errors import TrackerError
from tracker_proto.v1 import tracker_pb2 as pb
from worker._client.dial import dial_within
from worker._client.target import Target
from worker._client.transport import CallError
from worker._common import console
from worker._common.threads import Background, Latch

_REPEAT_SECONDS, _HOLDS_SECONDS = 2.0, 6.0


@contextlib.contextmanager
def preparing(target: Target, join: pb.Join) -> Iterator[None]:
    """Has the group wait for this launcher during the block. If the launcher dies, that wait soon runs out."""
    done, message = Latch(), pb.Preparing(join=join, seconds=_HOLDS_SECONDS)

    def repeat() -> None:
        while not done.is_set:
            _try_call(target, "Prepare", message, _REPEAT_SECONDS)
            done.wait(_REPEAT_SECONDS)

    Background("prepare", repeat, console.report_crash).try_start()
    try:
        yield
    finally:
        done.set()


def decline(target: Target, join: pb.Join, report: pb.Exit, seconds: float) -> None:
    """Blocks for about `seconds` at most."""
    _try_call(target, "Decline", pb.Declining(join=join, report=report), seconds)


def _try_call(target: Target, method: str, request: pb.Preparing | pb.Declining, seconds: float) -> None:
    """The tracker may not be up yet. It then goes by its timeouts."""
    with contextlib.suppress(TrackerError, CallError), contextlib.closing(dial_within(seconds, target)) as connection:
        connection.call(method, request, pb.Empty, seconds)
