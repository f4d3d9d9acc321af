"""From what a process has left behind to the report of how it ended. It only decides."""

import signal
from collections.abc import Sequence

from tracker.agent.watch.seat import LastSigns
from tracker_proto.v1 import tracker_pb2 as pb
from worker._client import exits
from worker._client.outbox import Line, as_last_lines
from worker._common import consequences
from worker._common.reports import describe_status

_ABORTED = (-signal.SIGABRT, 128 + signal.SIGABRT)


def examine(
    status: int, signs: LastSigns, recorded: tuple[str, str] | None, last_lines: Sequence[Line], abort: Sequence[str]
) -> tuple[pb.Exit, float]:
    """Returns the report, and the seconds since its first sign.

    `recorded` is the cause and the traceback that torch's `@record` has written, if it has. `abort` is what C++
    has said as it ended the process.
    """
    if not status:
        return pb.Exit(), signs.leaving_for
    age = signs.leaving_for
    if uncaught := signs.uncaught:
        report, age = exits.failure(uncaught.cause, uncaught.traceback, status, pb.KIND_EXCEPTION), signs.raised_for
        report.clues = uncaught.clues
    elif status < 0:  # A signal is its own first sign, whatever the process was about.
        report, age = exits.failure(describe_status(status), signs.crash, status, pb.KIND_SIGNAL), 0
    elif recorded and not signs.crash:
        report = exits.failure(*recorded, status, pb.KIND_EXCEPTION)
    else:  # A shell turns its script's death by a signal into a status.
        report = exits.failure(
            describe_status(status), signs.crash, status, pb.KIND_SIGNAL if signs.crash else pb.KIND_EXIT
        )
    if abort and status in _ABORTED:
        report.consequence = consequences.of_text(abort[0])
    report.last_lines.extend(as_last_lines(last_lines))
    return report, age
