"""From a rank's SIGKILL to the first step of the next generation, for a DDP script that resumes from its checkpoint.

python -m benchmarks.restarts warm|cold|torchrun|ft_launcher RANKS
"""

import json
import os
import re
import signal
import sys
import time
from pathlib import Path

import psutil

from benchmarks.faults import TRACKER, Process

_SCRIPT = Path(__file__).parents[1] / "examples/healing/train.py"
FT_LAUNCHER = Path(__file__).parents[1] / ".venv-ft"
_BIN = Path(sys.executable).parent
_LAUNCHERS = {
    "warm": (*TRACKER, "run", "--warm", "--max-restarts=1", "--procs={}", sys.executable),
    "cold": (*TRACKER, "run", "--max-restarts=1", "--procs={}", sys.executable),
    # By default, its new workers read the old ones' addresses from its store, and fail.
    "torchrun": (
        "env",
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1",
        str(_BIN / "torchrun"),
        "--standalone",
        "--max-restarts=1",
        "--nproc-per-node={}",
    ),
    "ft_launcher": (
        *("env", f"PYTHONPATH={FT_LAUNCHER}", sys.executable, "-m", "nvidia_resiliency_ext.fault_tolerance.launcher"),
        *("--standalone", "--max-restarts=1", "--nproc-per-node={}"),
        *("--monitor-interval=0.1", "--ft-rank-heartbeat-timeout=600"),
    ),
}


def measure(name: str, ranks: str) -> dict[str, float]:
    began = time.monotonic()
    job = Process(*(word.format(ranks) for word in _LAUNCHERS[name]), str(_SCRIPT), "--steps=99999", "--pause=0.05")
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
