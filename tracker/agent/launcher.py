"""Starts the agent, and the tracker if this launcher hosts it."""

import contextlib
import os
import shlex
import shutil
import signal
import tempfile
from collections.abc import Iterator

from tracker.agent.agent import Agent
from tracker.agent.plan import Plan
from tracker.agent.work import Work
from tracker.signals import Signalled
from worker._common.console import say
from worker._common.settings import DECLARED, check_all

_LONGEST_FOLDER = 60  # A socket's whole path must fit in about a hundred bytes.


def launch(work: Work, plan: Plan) -> int:
    """Returns the exit status. Raises Signalled."""
    _check_program(work.command[0])
    check_all()
    if "heartbeat_timeout" in plan.flags:
        DECLARED["heartbeat_timeout"].var.set(plan.flags["heartbeat_timeout"])
    with _private_folder() as folder:
        return Agent(work, plan, folder, plan.joins, None).run() if plan.joins else _host(work, plan, folder)


def _host(work: Work, plan: Plan, folder: str) -> int:
    from tracker.agent.hosting import HostedTracker, StandbyTracker  # A launcher that only joins loads no server.

    hosted = StandbyTracker(plan.flags, folder) if plan.stands_by else HostedTracker(plan.flags)
    try:
        agent = Agent(work, plan, folder, hosted.start(), hosted)
        hosted.on_move = agent.redial
        status = agent.run()
        hosted.wait_until_closed()
        return status
    except Signalled as signalled:
        hosted._stop(f"by {signal.Signals(signalled.number).name}", hurry=True)
        raise
    finally:
        hosted.stop()


@contextlib.contextmanager
def _private_folder() -> Iterator[str]:
    try:
        base = tempfile.gettempdir()
        folder = tempfile.mkdtemp(prefix="tracker-", dir=base if len(os.fsencode(base)) <= _LONGEST_FOLDER else "/tmp")
    except OSError as error:
        say(f"warning: no probes, because no local socket can be made ({error}); set TMPDIR to a writable folder")
        folder = ""
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _check_program(program: str) -> None:
    if shutil.which(program):
        return
    if len(program.split()) > 1 and shutil.which(program.split()[0]):
        raise ValueError(f"There is no program {program!r}; give the command without quotes around it")
    if os.path.isfile(program):
        raise ValueError(
            f"{program} is not executable, or not on PATH; put its interpreter first: python {shlex.quote(program)}"
        )
    raise ValueError(f"There is no program {program!r}; check its spelling and PATH")
