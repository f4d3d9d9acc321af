"""Starts the agent, and the tracker if this launcher hosts it."""

import contextlib
import os
import shlex
import shutil
import signal
import tempfile
from collections.abc import Iterator
from typing import TYPE_CHECKING

from tracker.agent.agent import Agent
from tracker.agent.machine import cgroups
from tracker.agent.setup.plan import Plan
from tracker.agent.setup.spec import WorkerSpec
from tracker.agent.system import terminal
from tracker.agent.system.loop import Loop
from tracker.agent.system.watchdog import Watchdog
from tracker.signals import Signalled
from worker._client.target import Target
from worker._common.console import say
from worker._common.settings import DECLARED
from worker._common.text import count

if TYPE_CHECKING:  # A launcher that only joins loads no server.
    from tracker.agent.hosting import HostedTracker
    from tracker.agent.remote import RemoteLaunchers

_LONGEST_FOLDER = 60  # A socket's whole path must fit in about a hundred bytes.


def launch(work: WorkerSpec, plan: Plan, remotes: "RemoteLaunchers | None" = None) -> int:
    """Returns the exit status. Raises Signalled. With `remotes`, this machine may have no seats of its own."""
    if "heartbeat_timeout" in plan.flags:
        DECLARED["heartbeat_timeout"].var.set(plan.flags["heartbeat_timeout"])
    if (cores := cgroups.bound_cores()) < min(work.seats, os.cpu_count() or 1):
        say(
            f"warning: {work.seats} ranks share {count(cores, 'CPU')}, to which this launcher is bound; "
            "give mpirun --bind-to none, or srun --cpus-per-task"
        )
    plan.flags["_command"] = shlex.join(work.command)
    with _private_folder() as folder, terminal.restoring_modes(), _tracker(plan, folder) as (hosted, target):
        loop = Loop()
        watchdog = Watchdog(loop, folder)
        agent = Agent(loop, watchdog, work, plan, folder, target, hosted) if work.seats else None
        if hosted and agent:
            hosted.on_move = agent.redial
        if remotes and hosted:
            status = loop.run(remotes.run_beside(agent, loop, watchdog, hosted))
        else:
            assert agent is not None
            status = loop.run(agent.run())
        if loop.signals:
            raise Signalled(loop.signals[0])
        return status


@contextlib.contextmanager
def _tracker(plan: Plan, folder: str) -> Iterator[tuple["HostedTracker | None", Target]]:
    """The one that this launcher hosts, if it does, and the one that it joins."""
    hosted, target = _host(plan, folder) if plan.hosts_tracker else (None, plan.joins)
    assert target is not None
    try:
        yield hosted, target
        if hosted:
            hosted.wait_until_closed()
    except Signalled as signalled:
        if hosted:
            hosted._stop(f"by {signal.Signals(signalled.number).name}", hurry=True)
        raise
    finally:
        if hosted:
            hosted.stop()


def _host(plan: Plan, folder: str) -> tuple["HostedTracker | None", Target | None]:
    from tracker.agent.hosting import HostedTracker, StandbyTracker
    from tracker.server.listen import PortTaken

    hosted = StandbyTracker(plan.flags, folder) if plan.stands_by else HostedTracker(plan.flags)
    try:
        return hosted, hosted.start()
    except BaseException as error:
        hosted._stop("by a signal", hurry=True)
        if not (isinstance(error, PortTaken) and plan.joins):
            raise
    plan.join.place, plan.is_patient = 0, False  # Whatever holds the port is there already.
    return None, plan.joins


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
