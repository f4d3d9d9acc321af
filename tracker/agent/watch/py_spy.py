"""Stacks from outside, through py-spy, for a process that has no probe or cannot run it."""

import functools
import json
import os
import shutil
import subprocess
import sys
import tempfile

from tracker.agent.system.loop import Loop
from tracker_proto import limits
from worker._probe.waits import Frame

_SECONDS = 10.0


@functools.cache
def program() -> str | None:
    return shutil.which("py-spy", path=os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()]))


def needs_permission() -> bool:
    """Whether Yama lets only a process's ancestors read it, unless it names another."""
    try:
        with open("/proc/sys/kernel/yama/ptrace_scope", encoding="ascii") as file:
            return file.read().strip() == "1" and program() is not None
    except OSError:
        return False


async def main_stack(loop: Loop, pid: int) -> list[Frame]:
    """Empty if it cannot be had. Pausing the process would fail if it is stopped, and interrupt its waits."""
    if not (spy := program()):
        return []
    command = [spy, "dump", "--nonblocking", "--json", "--full-filenames", "--pid", str(pid)]
    try:
        with tempfile.TemporaryFile() as output:
            quiet = subprocess.DEVNULL
            process = subprocess.Popen(command, stdin=quiet, stdout=output, stderr=quiet, start_new_session=True)
            loop.watch(process.pid, lambda status: setattr(process, "returncode", status))
            try:
                await loop.until(lambda: process.returncode is not None, _SECONDS)
            finally:
                if process.returncode is None:
                    os.kill(process.pid, 9)
            output.seek(0)
            threads = json.loads(output.read(16 * limits.MIB))
        main = next((thread for thread in threads if thread.get("thread_name") == "MainThread"), threads[-1])
        return [(frame["filename"], frame["line"], frame["name"]) for frame in main["frames"]]
    except (OSError, ValueError, LookupError):
        return []
