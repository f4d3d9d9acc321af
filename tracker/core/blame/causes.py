"""The errors that a rank gets only because of another: its peer has gone, or never came.

Only the frameworks' own words count. A bare ConnectionResetError may as well come from a file server.
"""

import enum
import re
import signal

from tracker_proto.v1 import tracker_pb2 as pb


class Consequence(enum.Enum):
    LOST_PEER = enum.auto()
    TIMEOUT = enum.auto()


_PATTERNS = {
    Consequence.TIMEOUT: re.compile(
        r"Timed out waiting \d+ms for \w+ operation"  # gloo
        r"|Watchdog caught collective operation timeout|ran for \d+ milliseconds before timing out"  # NCCL
        r"|failed to pass monitoredBarrier|Application timeout caused pair closure"
        r"|^Dist(Store|Network)Error: .*(?i:timed out|timeout)"
        r"|^WaitTimeout: .*Absent: "
        r"|^(Jax|Xla)RuntimeError: .*DEADLINE_EXCEEDED"
    ),
    Consequence.LOST_PEER: re.compile(
        r"(?i:gloo).*(Connection (closed|reset|refused)|Read error|Broken pipe|Socket (unexpectedly )?closed)"
        r"|ncclRemoteError|remote process exited|NCCL communicator was aborted"
        r"|^Dist(Store|Network)Error: |^Peer(Left|Failed): "
        r"|^(Jax|Xla)RuntimeError: .*UNAVAILABLE|JAX distributed service detected fatal errors"
        r"|^XGBoostError: .*/collective/"
    ),
}
_NOISE = re.compile(r"\[/\S+:\d+\] | \[[0-9a-f.:]+\]:\d+|\. This is typically caused.*")


def of_text(text: str) -> Consequence | None:
    return next((kind for kind, pattern in _PATTERNS.items() if pattern.search(text)), None)


def of_failure(failure: pb.Failure) -> Consequence | None:
    """NCCL's watchdog and JAX abort the process, and no probe saw a plain exit status. Then the output must tell."""
    if failure.status == -signal.SIGABRT or (failure.status > 0 and not failure.traceback):
        last_words = failure.last_lines if failure.status < 0 else failure.last_lines[-3:]
        return next(filter(None, map(of_text, last_words)), None)
    return of_text(failure.cause)


def gist(cause: str) -> str:
    """Without what differs from rank to rank and tells a reader nothing, so that alike errors fold into one line."""
    return _NOISE.sub("", cause) if of_text(cause) else cause
