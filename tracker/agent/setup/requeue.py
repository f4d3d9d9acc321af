"""Checks --requeue at the start, since a mistake would otherwise show only when the time is up."""

import shutil

from tracker.agent.setup.flags import LaunchFlags
from worker._common.variables import read


def check(flags: LaunchFlags) -> None:
    """Every launcher of a job comes to the same answer, so none is left waiting for another. Raises ValueError."""
    if not flags.requeue:
        return
    if not read("SLURM_JOB_ID"):
        raise ValueError("--requeue works only in a job of Slurm's; submit this with sbatch, or leave the flag out")
    if not shutil.which("scontrol"):
        raise ValueError("--requeue needs Slurm's scontrol; put it on PATH, in a container too")
    if flags.tracker.state:
        raise ValueError("--requeue starts the job afresh, and --state would resume the run that has ended; give one")
