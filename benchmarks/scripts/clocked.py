"""Runs a PyTorch script, and notes by its own clock when rank 0 makes each step.

clocked.py SCRIPT [ARGUMENT ...]
"""

import inspect
import os
import runpy
import sys
import time

from torch.optim.optimizer import register_optimizer_step_pre_hook


def note(*ignored):
    step = next(frame.frame.f_globals["step"] for frame in inspect.stack(0) if frame.filename == sys.argv[0])
    with open("clock", "a") as file:
        print(os.getpid(), step, time.monotonic(), file=file)


del sys.argv[0]
if os.environ["RANK"] == "0":
    register_optimizer_step_pre_hook(note)
runpy.run_path(sys.argv[0], run_name="__main__")
