"""torch RPC, where each rank calls the next. One hangs after some steps, and the others wait for it to shut down."""

import os
import signal
import time

import torch
from staging import CASES, RANK, SIZE, begin, say
from torch.distributed import rpc

((name, culprit),) = CASES
rpc.init_rpc(f"rank{RANK}", rank=RANK, world_size=SIZE)
for step in range(12):
    if (culprit, step) == (RANK, 11):
        begin(name)
        if name == "stop":
            os.kill(os.getpid(), signal.SIGSTOP)  # stop
        time.sleep(600)  # stuck
    total = rpc.rpc_sync((RANK + 1) % SIZE, torch.add, (torch.ones(1), step))
    say(f"step {step}/12 total {total.item():.0f}")
    time.sleep(0.2)
rpc.shutdown()
