# n=3
"""Rank 0 evaluates alone and in silence, with a little work between sleeps. Then it counts a slow upload."""

import os
import time

import torch
import torch.distributed as dist

WARN = float(os.environ["W"])
dist.init_process_group("gloo")
for _ in range(30):
    dist.all_reduce(torch.ones(4))
    time.sleep(0.05)
if dist.get_rank() == 0:
    for _ in range(int(10 * WARN)):
        (torch.ones(400, 400) @ torch.ones(400, 400)).sum().item()
        time.sleep(0.2)
dist.barrier()
if dist.get_rank() == 0:
    part = 0
    while (part := part + 1) < 3 * WARN:
        time.sleep(0.7)
        print(f"uploaded part {part}")
dist.barrier()
dist.destroy_process_group()
