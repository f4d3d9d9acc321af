"""--health-check: the user's own test of this machine, before it joins a generation."""

import collections
import os
import signal
import subprocess

from tracker.agent.system.loop import Loop
from tracker.agent.system.pipes import PipeReader
from tracker.agent.system.process import Process, Program
from tracker.agent.system.watchdog import Watchdog
from tracker_proto import limits
from tracker_proto.v1 import tracker_pb2 as pb
from worker._client import exits
from worker._common.console import say
from worker._common.reports import describe_status
from worker._common.text import cut, encodable

_QUIET_SECONDS = 10.0


async def check(loop: Loop, watchdog: Watchdog, command: str, timeout: float) -> pb.Exit | None:
    """None if it passes, or if the launcher is told to end meanwhile."""
    process = Process(
        watchdog, Program(["/bin/sh", "-c", command], os.environ, stdin=subprocess.DEVNULL), merges_output=True
    )
    lines = collections.deque[str](maxlen=limits.LAST_LINES)
    output = PipeReader(loop, process.outputs[0], lines.extend)

    def is_over() -> bool:
        return process.status is not None or bool(loop.signals)

    loop.watch(process.pid, process.exited)
    if not await loop.until(is_over, min(timeout, _QUIET_SECONDS)) and timeout > _QUIET_SECONDS:
        say("the health check is still running")
        await loop.until(is_over, timeout - _QUIET_SECONDS)
    status = process.status
    process.signal_group(signal.SIGKILL)
    process.release()
    output.close()
    if status == 0 or loop.signals:
        return None
    how = f"did not end within {timeout:g} s" if status is None else f"failed: {describe_status(status)}"
    report = exits.failure(f"its health check {how}", status=1)
    for line in lines:
        report.last_lines.add(text=encodable(cut(line, 8 * limits.LAST_LINE_CHARS)))
    return report
