"""An ordinary script whose GPU goes wrong on request, once the file `go` is there. It knows nothing of the tracker.

With NCCL_STAND_IN=1, it runs on the stand-ins for NCCL and NVML.
"""

import os
import sys
import time

import torch
import torch.distributed as dist

GIB = 1024**3
RANK = int(os.environ.get("RANK", 0))

if os.environ.get("NCCL_STAND_IN"):
    from support.nccl import break_gpu
    from support.nvml import Gpus

    def take(size):
        if size > 71 * GIB:
            raise torch.OutOfMemoryError(
                f"CUDA out of memory. Tried to allocate {size / GIB:.2f} GiB. GPU 0 has a total capacity of 79.11 GiB "
                "of which 71.02 GiB is free."
            )
        Gpus().hold(0, size)
        return torch.ones(8)

    def index_past_the_end():
        Gpus().log_xid(0, 43)
        raise torch.AcceleratorError("CUDA error: device-side assert triggered")

    def total_memory():
        return 80 * GIB
else:

    def take(size):
        return torch.empty(size, dtype=torch.uint8, device="cuda")

    def index_past_the_end():
        torch.ones(8, device="cuda")[torch.tensor([99], device="cuda")].item()

    def total_memory():
        return torch.cuda.get_device_properties(0).total_memory


def too_much():
    """It would fit, if the other process were not there."""
    take(total_memory() * 93 // 100)


def ecc():
    """Only the stand-in can play it. The watchdog meets the error first, and aborts."""
    dist.init_process_group("nccl")
    if RANK == 1:
        Gpus().set(0, ecc_errors=4)
        break_gpu("uncorrectable ECC error encountered")
    while True:
        dist.all_reduce(loss := torch.ones(8))
        loss[0].item()
        time.sleep(0.1)


def holds():
    time.sleep(600)


kept = take(total_memory() // (10 if sys.argv[1] == "holds" else 500))
print("ready", flush=True)
while not os.path.exists("go"):
    time.sleep(0.05)
globals()[sys.argv[1]]()
