"""From a rank's SIGKILL to the first step of the next generation, for a DDP script that resumes from its checkpoint.

python -m benchmarks.restarts warm|cold|torchrun|ft_launcher RANKS [THE FOLDER OF `tracker`]
"""

import json
import os
import re
import signal
import sys
import time
from pathlib import Path

import psutil

from benchmarks.faults import Process

_SCRIPT = Path(__file__).parents[1] / "examples/healing/train.py"
FT_LAUNCHER = Path(__file__).parents[1] / ".venv-ft"
_BIN = Path(sys.executable).parent
_RUN = "env", "PYTHONPATH=", "{bin}/tracker", "run"  # A release must run its own code.
_LAUNCHERS = {
    "warm": (*_RUN, "--warm", "--max-restarts=1", "--procs={ranks}", sys.executable),
    "cold": (*_RUN, "--max-restarts=1", "--procs={ranks}", sys.executable),
    # By default, its new workers read the old ones' addresses from its store, and fail.
    "torchrun": (
        "env",
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1",
        str(_BIN / "torchrun"),
        "--standalone",
        "--max-restarts=1",
        "--nproc-per-node={ranks}",
    ),
    "ft_launcher": (
        *("env", f"PYTHONPATH={FT_LAUNCHER}", sys.executable, "-m", "nvidia_resiliency_ext.fault_tolerance.launcher"),
        *("--standalone", "--max-restarts=1", "--nproc-per-node={ranks}"),
        *("--monitor-interval=0.1", "--ft-rank-heartbeat-timeout=600"),
    ),
}


def measure(name: str, ranks: str, install: str = str(_BIN)) -> dict[str, float]:
    launcher = [word.format(ranks=ranks, bin=install) for word in _LAUNCHERS[name]]
    began = time.monotonic()
    job = Process(*launcher, str(_SCRIPT), "--steps=99999", "--pause=0.05")
    job.until("step 0 ")
    first_start = time.monotonic() - began
    job.until("are parked" if name == "warm" else "step 19 ")
    job.until("9 on ")  # Ten more steps will pass before the next such line.
    family = psutil.Process(job.pid).children(recursive=True)
    victim = next(one for one in family if one.environ().get("RANK") == "1" and one.environ().get("MASTER_PORT"))
    victim.send_signal(signal.SIGKILL)
    began = time.monotonic()
    next(line for line in job.stdout if re.search(r"step \d+ on", line))
    seconds = time.monotonic() - began
    job.terminate()
    job.communicate()
    return {"seconds": seconds, "first_start": first_start}


if __name__ == "__main__":
    print(json.dumps(measure(*sys.argv[1:])), flush=True)
    os._exit(0)
