"""From what a process has left behind to the report of how it ended. It only decides."""

import signal
from collections.abc import Sequence

from tracker.agent.watch.seat import LastSigns
from tracker_proto.v1 import tracker_pb2 as pb
from worker._client import exits
from worker._client.outbox import Line, as_last_lines
from worker._common import consequences
from worker._common.reports import describe_status
from worker._common.tracebacks import ASSERTION_MARK, KernelAssertion, kernel_assertion

_ABORTED = (-signal.SIGABRT, 128 + signal.SIGABRT)
_ABORT_MARK = "  what():  "
_ABORT_LINES = 8


class NativeErrors:
    """What native code has printed of its errors. So much follows that a rank's last lines often lack them."""

    def __init__(self) -> None:
        self.abort: list[str] = []
        """The line in which C++ has said why it ends the process, and the next few."""
        self.assertion: KernelAssertion | None = None
        """The first that has failed on a GPU. The process can do nothing more there."""

    def read(self, lines: list[str]) -> list[str]:
        """Takes lines of stderr. Returns them without the copies of an assertion, which each failing thread prints."""
        text = "".join(lines)
        if _ABORT_MARK in text and (starts := [index for index, line in enumerate(lines) if _ABORT_MARK in line]):
            self.abort = lines[starts[-1] :][:_ABORT_LINES]
        elif self.abort:
            self.abort += lines[: _ABORT_LINES - len(self.abort)]
        return [line for line in lines if not self._is_copy(line)] if ASSERTION_MARK in text else lines

    def _is_copy(self, line: str) -> bool:
        found, earlier = kernel_assertion(line), self.assertion
        self.assertion = earlier or found
        return found is not None and found == earlier


def examine(
    status: int, signs: LastSigns, recorded: tuple[str, str] | None, last_lines: Sequence[Line], abort: Sequence[str]
) -> tuple[pb.Exit, float]:
    """Returns the report, and the seconds since its first sign.

    `recorded` is the cause and the traceback that torch's `@record` has written, if it has. `abort` is what C++
    has said as it ended the process.
    """
    if not status:
        return pb.Exit(), signs.leaving_for
    age = max(signs.leaving_for, signs.unseen_for)
    if uncaught := signs.uncaught:
        report, age = exits.failure(uncaught.cause, uncaught.traceback, status, pb.KIND_EXCEPTION), signs.raised_for
        report.clues = uncaught.clues
    elif status < 0:  # A signal is its own first sign, whatever the process was about.
        report, age = exits.failure(describe_status(status), signs.crash, status, pb.KIND_SIGNAL), signs.unseen_for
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
