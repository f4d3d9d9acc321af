"""Stacks from outside, through py-spy, for a process that has no probe or cannot run it."""

import functools
import json
import os
import shutil
import sys

from tracker.agent.system.process import Program, Runner
from worker._common.files import read_or_empty
from worker._probe.waits import Frame

_SECONDS = 10.0
_MOST_LINES = 500_000


@functools.cache
def program() -> str | None:
    return shutil.which("py-spy", path=os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()]))


def needs_permission() -> bool:
    """Whether Yama lets only a process's ancestors read it, unless it names another."""
    return read_or_empty("/proc/sys/kernel/yama/ptrace_scope") == "1" and program() is not None


async def main_stack(runner: Runner, pid: int) -> list[Frame]:
    """Empty if it cannot be had. Pausing the process would fail if it is stopped, and interrupt its waits."""
    if not (spy := program()):
        return []
    lines: list[str] = []
    command = [spy, "dump", "--nonblocking", "--json", "--full-filenames", "--pid", str(pid)]
    try:
        await runner.run(Program(command), lambda more: lines.extend(more[: _MOST_LINES - len(lines)]), _SECONDS)
        threads = json.loads("".join(lines))
        main = next((thread for thread in threads if thread.get("thread_name") == "MainThread"), threads[-1])
        return [(frame["filename"], frame["line"], frame["name"]) for frame in main["frames"]]
    except (OSError, ValueError, LookupError):
        return []
