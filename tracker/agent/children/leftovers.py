"""What the ranks of a finished job leave running, such as a compressor or an upload. It goes on, as under torchrun.

Its stdout and stderr are pipes to the launcher, and a write to a pipe without a reader would kill it.
"""

import contextlib
import os
import subprocess
import tempfile
from collections.abc import Sequence
from typing import NamedTuple

from worker._common import procfs
from worker._common.console import say
from worker._common.text import some

_READER = "cat; exec cat >/dev/null"  # The terminal may be closed before the process ends.


class Pipe(NamedTuple):
    descriptor: int
    shown_on: int | None
    """The launcher's own stream. None if lines may not reach that unfiltered."""


def let_go(pids: Sequence[int], pipes: Sequence[Pipe]) -> None:
    names = [f"{name} ({pid})" for pid in sorted(pids) if (name := procfs.name_of(pid))]
    file, path = -1, ""
    with contextlib.suppress(OSError):
        if any(pipe.shown_on is None for pipe in pipes):
            file, path = tempfile.mkstemp(prefix="tracker-output-", suffix=".log")
    for pipe in pipes:
        _start_reader(pipe.descriptor, pipe.shown_on or (file if path else subprocess.DEVNULL))
    if path:
        os.close(file)
    if names or pipes:
        output = f"; further output goes to {path}" if path else ""
        say(f"left running by the job: {some(names) or 'a detached process'}{output}")


def _start_reader(pipe: int, output: int) -> None:
    with contextlib.suppress(OSError):
        subprocess.Popen(
            ["/bin/sh", "-c", _READER],
            stdin=pipe,
            stdout=output,
            stderr=subprocess.DEVNULL,
            cwd="/",
            env={"PATH": os.defpath},
            start_new_session=True,
        ).returncode = 0  # Nobody waits for it.
    os.close(pipe)
