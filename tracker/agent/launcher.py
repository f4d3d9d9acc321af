"""Starts the agent, and the tracker if this launcher hosts it."""

import os
import shlex
import shutil
import signal

from tracker.agent.agent import Agent, Work
from tracker.agent.plan import Plan
from tracker.signals import Signalled
from worker._common.settings import DECLARED, check_all


def launch(work: Work, plan: Plan) -> int:
    """Returns the exit status. Raises Signalled."""
    _check_program(work.command[0])
    check_all()
    if "heartbeat_timeout" in plan.flags:
        DECLARED["heartbeat_timeout"].var.set(plan.flags["heartbeat_timeout"])
    if plan.joins:
        return Agent(work, plan, plan.joins, stop_hosted=None).run()
    from tracker.agent.hosting import HostedTracker  # A launcher that only joins need not load the server.

    hosted = HostedTracker(plan.flags)
    try:
        status = Agent(work, plan, hosted.start(), hosted.begin_stop).run()
        hosted.wait_until_closed()
        return status
    except Signalled as signalled:
        hosted._stop(f"by {signal.Signals(signalled.number).name}", hurry=True)
        raise
    finally:
        hosted.stop()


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
