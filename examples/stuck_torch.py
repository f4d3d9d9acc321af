"""A job that hangs, to show what `tracker run` says of it. Rank 2 waits for a shard that never comes.

tracker run -n 4 --hang-warn 5 -- python examples/stuck_torch.py
"""

import queue

import torch
import torch.distributed as dist

shards = queue.Queue()


def load_batch(step):
    if (dist.get_rank(), step) == (2, 3):
        return shards.get()
    return torch.ones(8)


dist.init_process_group("gloo")
for step in range(10):
    dist.all_reduce(load_batch(step))
