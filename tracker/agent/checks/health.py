"""--health-check: the user's own test of this machine, and what the tracker hears of it before the launcher joins."""

import collections
import contextlib
from collections.abc import Iterator

from tracker.agent.system.loop import Loop
from tracker.agent.system.process import Program, Runner
from tracker_proto import limits
from tracker_proto.errors import TrackerError
from tracker_proto.v1 import tracker_pb2 as pb
from worker._client import exits
from worker._client.dial import dial_within
from worker._client.privacy import Privacy
from worker._client.target import Target
from worker._client.transport import CallError
from worker._common import console
from worker._common.console import say
from worker._common.reports import describe_status
from worker._common.text import quotable
from worker._common.threads import Background, Latch

_QUIET_SECONDS = 10.0
_REPEAT_SECONDS, _HOLDS_SECONDS = 2.0, 6.0


async def check(loop: Loop, runner: Runner, command: str, timeout: float) -> pb.Exit | None:
    """Returns None if it passes, or if the launcher is told to end meanwhile."""
    lines = collections.deque[str](maxlen=limits.LAST_LINES)
    reminder = loop.events.call_later(_QUIET_SECONDS, say, "the health check is still running")
    program = Program(["/bin/sh", "-c", command], merges_output=True)
    try:
        status = await runner.run(program, lines.extend, timeout)
    finally:
        reminder.cancel()
    if status == 0 or loop.signals:
        return None
    how = f"did not end within {timeout:g} s" if status is None else f"failed: {describe_status(status)}"
    report = exits.failure(f"its health check {how}", status=1, kind=pb.KIND_EXIT)
    for line in lines:
        report.last_lines.add(text=quotable(line))
    privacy = Privacy()  # The launcher has no link yet.
    privacy.add_program(0, program.command, program.environment)
    privacy.hide_report(report)
    return report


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
