"""--health-check: the user's own test of this machine, before it joins a generation."""

import collections
import contextlib
import os
import signal
import subprocess
import time

from tracker.agent.lines import LineSplitter
from tracker.agent.loop import Loop
from tracker.agent.process import Process
from tracker.agent.watchdog import Watchdog
from tracker_proto import limits
from tracker_proto.v1 import tracker_pb2 as pb
from worker._client import exits
from worker._common.console import say
from worker._common.reports import describe_status
from worker._common.text import cut, encodable

_QUIET_SECONDS = 10.0


async def check(loop: Loop, watchdog: Watchdog, command: str, timeout: float) -> pb.Exit | None:
    """None if it passes, or if the launcher is told to end meanwhile."""
    process = Process(watchdog, ["/bin/sh", "-c", command], os.environ, stdin=subprocess.DEVNULL)
    splitter, lines = LineSplitter(), collections.deque[str](maxlen=limits.LAST_LINES)

    def read() -> None:
        with contextlib.suppress(BlockingIOError):
            lines.extend(splitter.feed(data := os.read(process.output, limits.MIB), time.monotonic()))
            if not data:
                loop.events.remove_reader(process.output)

    def is_over() -> bool:
        return process.status is not None or bool(loop.signals)

    os.set_blocking(process.output, False)
    loop.events.add_reader(process.output, read)
    loop.watch(process.pid, process.exited)
    if not await loop.until(is_over, min(timeout, _QUIET_SECONDS)) and timeout > _QUIET_SECONDS:
        say("the health check is still running")
        await loop.until(is_over, timeout - _QUIET_SECONDS)
    status = process.status
    process.signal_group(signal.SIGKILL)
    process.release()
    read()
    loop.events.remove_reader(process.output)
    os.close(process.output)
    if status == 0 or loop.signals:
        return None
    how = f"did not end within {timeout:g} s" if status is None else f"failed: {describe_status(status)}"
    report = exits.failure(f"its health check {how}", status=1)
    for line in [*lines, *splitter.finish()]:
        report.last_lines.add(text=encodable(cut(line, 8 * limits.LAST_LINE_CHARS)))
    return report
