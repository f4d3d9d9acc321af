# n=2
"""Every step takes longer than --hang-warn, and the ranks only sleep in it, as while a device works."""

import os
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
dist.barrier()
for step in range(1, 5):
    time.sleep(1.5 * float(os.environ["W"]))
    model(torch.ones(4)).sum().backward()
    if dist.get_rank() == 0:
        print(f"step {step}/9 loss {1 / step:.3f}")
dist.destroy_process_group()
