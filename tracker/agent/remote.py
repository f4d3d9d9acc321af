"""--ssh: starts the other hosts' launchers with the system's ssh, and ends them with this one.

A far shell may be any shell, and anyone may read a command line. So ssh only starts `tracker run --from-stdin`, and the
command, the flags and the token follow as one line of JSON. That stdin then stays open for as long as we live.
"""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

from tracker.agent.agent import Agent
from tracker.agent.hosting import HostedTracker
from tracker.agent.system.loop import Loop
from tracker.agent.system.pipes import PipeReader
from tracker.agent.system.process import Process, Program
from tracker.agent.system.watchdog import Watchdog
from tracker.tasks import Tasks, in_thread
from worker._common import console
from worker._common.console import say
from worker._common.hostfile import Host
from worker._common.settings import settings
from worker._common.text import inert

_OPTIONS = ("-T", "-o", "BatchMode=yes", "-o", "ConnectTimeout=15", "-o", "ServerAliveInterval=10")
_FORWARDED = re.compile(
    r"PATH|LD_LIBRARY_PATH|VIRTUAL_ENV|CONDA_PREFIX|TRACKER_\w*TIMEOUT|TRACKER_TLS_\w+"
    r"|(PYTHON|NCCL_|GLOO_|TORCH_|PYTORCH_|OMP_|UCX_|FI_|XLA_|JAX_)\w*"
)
_UNREACHABLE = 255
_LAST_WORDS = 5
_EXIT_SECONDS = 5.0


class RemoteLaunchers:
    def __init__(
        self, hosts: Sequence[tuple[int, Host]], order: dict[str, Any], spare_hosts: int, grace: float
    ) -> None:
        """`hosts` have their places in the list. The job can do without `spare_hosts` of them."""
        self._ssh = shlex.split(settings.ssh)
        if not shutil.which(self._ssh[0]):
            raise ValueError(f"--ssh needs the program {self._ssh[0]!r}; install it, or set TRACKER_SSH")
        self._hosts = hosts
        self._order = order
        self._spare_hosts = spare_hosts
        self._grace = grace
        self._running: dict[Process, PipeReader] = {}
        self._tasks = Tasks(console.report_crash)

    async def run_beside(self, agent: Agent | None, loop: Loop, watchdog: Watchdog, hosted: HostedTracker) -> int:
        """Returns the agent's exit status, or without one the job's."""
        for place, host in self._hosts:
            self._start(loop, watchdog, hosted, place, host)
        try:
            status = await agent.run() if agent else None
            await loop.until(lambda: loop.signals or not self._running or hosted.has_closed)
            if loop.signals:
                hosted.begin_stop(f"by {signal.Signals(loop.signals[0]).name}")
            await loop.until(lambda: len(loop.signals) > 1 or not self._running, self._grace + _EXIT_SECONDS)
            if not hosted.has_ended and not loop.signals:
                hosted.begin_stop("because every launcher has ended")
            return (0 if hosted.has_finished else 1) if status is None else status
        finally:
            for process, output in self._running.items():
                process.signal_group(signal.SIGKILL)
                output.close()

    def _start(self, loop: Loop, watchdog: Watchdog, hosted: HostedTracker, place: int, host: Host) -> None:
        python = shlex.quote(sys.executable)
        script = f"test -x {python} && exec {python} -m tracker run --from-stdin; exec tracker run --from-stdin"
        command = [*self._ssh, *_OPTIONS, "--", host.login, f"sh -c {shlex.quote(script)}"]
        process = Process(watchdog, Program(command, os.environ, stdin=subprocess.PIPE), merges_output=True)
        words: list[str] = []
        self._running[process] = PipeReader(
            loop, process.outputs[0], partial(_relay, host.name, words), console.is_full
        )
        loop.watch(process.pid, partial(self._exited, hosted, host.name, process, words))
        variables = {name: value for name, value in os.environ.items() if _FORWARDED.fullmatch(name)}
        order = {**self._order, **hosted.invitation(), "place": place, "slots": host.slots}
        line = json.dumps({**order, "folder": os.getcwd(), "variables": variables})
        self._tasks.spawn(_send(process, f"{line}\n".encode()))

    def _exited(self, hosted: HostedTracker, host: str, process: Process, words: list[str], status: int) -> None:
        process.exited(status)
        self._running.pop(process).close()
        process.signal_group(signal.SIGKILL)  # A proxy command of ssh's.
        process.release()
        if hosted.has_ended or (status == 1 and hosted.has_formed) or status == 0:  # The tracker has said why.
            return
        said = " ".join(words) or f"it ended with status {status}"
        how = "cannot be reached" if status == _UNREACHABLE else "has no launcher"
        self._spare_hosts -= 1
        if self._spare_hosts < 0:
            hosted.begin_stop(f"because {host} {how}: {said}")
        else:
            say(f"going on without {host}, which {how}: {said}")


def _relay(host: str, last_words: list[str], lines: list[str]) -> None:
    last_words[:] = [*last_words, *filter(str.strip, lines)][-_LAST_WORDS:]
    for line in lines:
        console.keep(f"{inert(host)}: {inert(line)}\n")


async def _send(process: Process, data: bytes) -> None:
    def write() -> None:
        assert process.stdin is not None
        try:
            process.stdin.write(data)
            process.stdin.flush()
        except OSError:  # ssh has ended, and says why.
            pass

    await in_thread(write)
