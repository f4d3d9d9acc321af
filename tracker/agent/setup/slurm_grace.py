"""How long Slurm lets the ranks save, where --grace is not given.

We do not count that time. Slurm ends a GraceTime or a time limit late, whenever it next looks, and adds its KillWait.
Then it sends SIGKILL itself. We only ask whether that will come, since after somebody's `kill` it does not, and a rank
that never ends would keep its nodes until the time limit.
"""

import contextlib
import random
import time

from tracker import scontrol
from worker._common.variables import read

_QUESTIONS_A_SECOND = 100
_LONGEST_SPREAD = 10.0  # The answer must come within the default grace.
_ATTEMPTS = 2


def is_ending_job() -> bool:
    """Whether Slurm is ending this job, or is about to. False if it does not say. It blocks.

    Every launcher of a job comes here in the same moment, so each first waits for a random part of a spread.
    """
    if not scontrol.job_id():
        return False
    nodes = read("SLURM_JOB_NUM_NODES")
    spread = min((int(nodes) if nodes.isdecimal() else 1) / _QUESTIONS_A_SECOND, _LONGEST_SPREAD)
    for attempt in range(_ATTEMPTS):
        time.sleep(attempt + random.uniform(0, spread))
        with contextlib.suppress(scontrol.SlurmError):
            job = scontrol.look()
            return not job.is_running or job.is_in_grace or job.is_near_limit
    return False
