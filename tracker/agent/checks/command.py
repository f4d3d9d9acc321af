"""--health-check: the user's own test of this machine, before it joins a generation."""

import collections

from tracker.agent.system.loop import Loop
from tracker.agent.system.process import Program, Runner
from tracker_proto import limits
from tracker_proto.v1 import tracker_pb2 as pb
from worker._client import exits
from worker._client.privacy import Privacy
from worker._common.console import say
from worker._common.reports import describe_status
from worker._common.text import cut, encodable

_QUIET_SECONDS = 10.0


async def check_health(loop: Loop, runner: Runner, command: str, timeout: float) -> pb.Exit | None:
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
        report.last_lines.add(text=encodable(cut(line, 8 * limits.LAST_LINE_CHARS)))
    privacy = Privacy()  # The launcher has no link yet.
    privacy.add_program(0, program.command, program.environment)
    privacy.hide_report(report)
    return report
