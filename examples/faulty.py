"""An ordinary PyTorch script that goes wrong on request. docs/tutorial.md leads through it.

tracker run -n 3 examples/faulty.py [crash | hang | slow]
"""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

STEPS, CHECKPOINT = 2000 if "slow" in sys.argv else 100, Path("faulty.checkpoint")

dist.init_process_group("gloo")
rank = dist.get_rank()
is_restarted = os.environ["TORCHELASTIC_RESTART_COUNT"] != "0"
fault = sys.argv[1:] if rank == 1 and not is_restarted else []
downloading = {"shard-7.bin"} if fault == ["hang"] else set()


def load_batch(step, shard):
    if fault == ["crash"] and step == 60:
        raise ValueError("shard 7 is corrupt")
    while shard in downloading:
        time.sleep(0.5)
    time.sleep(0.08 if fault == ["slow"] else 0.01)
    return torch.ones(8)


def train_on(batch):
    time.sleep(0.07)  # It stands in for the model.
    dist.all_reduce(batch)


for step in range(int(CHECKPOINT.read_text()) + 1 if is_restarted and CHECKPOINT.exists() else 1, STEPS + 1):
    train_on(load_batch(step, f"shard-{step // 10 + 1}.bin"))
    if rank == 0 and step % 5 == 0:
        print(f"step {step}/{STEPS}")
    if rank == 0 and step % 40 == 0:
        CHECKPOINT.write_text(str(step))

CHECKPOINT.unlink(missing_ok=True)
dist.destroy_process_group()
