"""JAX, started from torchrun's variables. Rank 1 hangs at the fourth step."""

import os
import time

import jax
import numpy

rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
leader = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
jax.distributed.initialize(leader, size, rank, cluster_detection_method="deactivate")
total = jax.pmap(lambda x: jax.lax.psum(x, "all"), axis_name="all")
for step in range(9):
    if (rank, step) == (1, 3):
        time.sleep(600)  # stuck
    print(numpy.asarray(total(numpy.ones(1)).addressable_shards[0].data))
