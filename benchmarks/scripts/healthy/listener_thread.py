# n=2
"""A thread of the worker waits in a broadcast all its life, for a controller that is idle until the end."""

import os
import threading
import time

import torch
import torch.distributed as dist

WARN = float(os.environ["W"])
dist.init_process_group("gloo")
dist.barrier()
listener = threading.Thread(target=dist.broadcast, args=(torch.ones(1), 0))
if dist.get_rank() == 0:
    time.sleep(2.5 * WARN)
listener.start()
for shard in range(int(10 * WARN) if dist.get_rank() else 0):
    time.sleep(0.25)
    print(f"scored shard {shard}")
listener.join()
dist.destroy_process_group()
