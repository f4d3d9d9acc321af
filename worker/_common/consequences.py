"""The errors that a rank gets only because of another: its peer has gone, or never came.

Only the frameworks' own words count. A bare ConnectionResetError may as well come from a file server.
"""

import re
import signal
from collections.abc import Sequence
from typing import TypeAlias

from tracker_proto.v1 import tracker_pb2 as pb

Consequence: TypeAlias = "pb.Consequence.ValueType"

_READ_CHARS = 4000  # A framework's words come early, and a pattern's time can grow faster than the text.
_LINES_BEFORE_EXIT = 3
# They are compiled on first use, since every worker loads this file and few fail.
_PATTERNS = {
    pb.CONSEQUENCE_TIMEOUT: (
        r"Timed out waiting \d+ms for \w+ operation"  # gloo
        r"|Watchdog caught collective operation timeout|ran for \d+ milliseconds before timing out"  # NCCL
        r"|retrieving ncclUniqueIds? from .*(?i:timed out|timeout)"
        r"|failed to pass monitoredBarrier|Application timeout caused pair closure"
        r"|^Dist(Store|Network)Error: .*(?i:timed out|timeout)"
        r"|^WaitTimeout: .*Absent: "
        r"|^(Jax|Xla)RuntimeError: .*DEADLINE_EXCEEDED"
    ),
    pb.CONSEQUENCE_LOST_PEER: (
        r"(?i:gloo).*(Connection (closed|reset|refused)|Read error|Broken pipe|Socket (unexpectedly )?closed)"
        r"|ncclRemoteError|remote process exited|NCCL communicator was aborted|retrieving ncclUniqueIds? from"
        r"|^Dist(Store|Network)Error: |^Peer(Left|Failed): "
        r"|^(Jax|Xla)RuntimeError: .*UNAVAILABLE|JAX distributed service detected fatal errors"
        r"|^XGBoostError: .*/collective/"
    ),
    pb.CONSEQUENCE_MISMATCH: r"op\.preamble\.length <= op\.nbytes",  # gloo has got another call's data.
}
_WATCHDOG = "Watchdog caught collective operation timeout"
_RAN_FOR = r"ran for (\d{1,12}) milliseconds before timing out"
_ABOUT_A_PEER = r"(?:\[rank\d+\]:)?\[E\d{4} \S+ ProcessGroupNCCL\.cpp:\d+\] .*\bdump\b"


def watchdogs_seconds(line: str) -> float:
    """How long the operation had waited, if NCCL's watchdog gives up on one in this line."""
    found = re.search(_RAN_FOR, line) if _WATCHDOG in line else None
    return int(found[1]) / 1000 if found else 0


def is_about_a_peer(line: str) -> bool:
    """Once one rank has timed out, every rank prints errors about a dump."""
    return bool(re.match(_ABOUT_A_PEER, line[:_READ_CHARS]))


def of_text(text: str) -> Consequence:
    """For an exception's first line, or for one line of output."""
    found = (kind for kind, pattern in _PATTERNS.items() if re.search(pattern, text[:_READ_CHARS]))
    return next(found, pb.CONSEQUENCE_NONE)


def of_report(report: pb.Exit | pb.Failure, last_lines: Sequence[str]) -> Consequence:
    """NCCL's watchdog and JAX abort the process, and no probe saw a plain exit status. Then the output must tell."""
    if report.status == -signal.SIGABRT or (report.status > 0 and not report.traceback):
        last_words = last_lines if report.status < 0 else last_lines[-_LINES_BEFORE_EXIT:]
        return next(filter(is_one, map(of_text, last_words)), pb.CONSEQUENCE_NONE)
    return of_text(report.cause)


def is_one(consequence: Consequence) -> bool:
    return consequence in _PATTERNS
