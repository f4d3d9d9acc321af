"""An ordinary DDP script that is fit to be healed. It has never heard of the tracker.

It resumes from its checkpoint, saves when it is asked to end, and computes the same on any number of ranks.
"""

import argparse
import os
import signal
import time

import torch
import torch.distributed as dist

BATCH, CHECKPOINT = 48, "checkpoint.pt"

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=300)
parser.add_argument("--pause", type=float, default=0.0, help="stands in for the work of a real step")
parser.add_argument("--data", help="this machine's copy of the data")
arguments = parser.parse_args()

asked_to_end = []
signal.signal(signal.SIGTERM, lambda *_: asked_to_end.append(True))

dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
torch.set_default_dtype(torch.float64)
features = torch.randn(40 * BATCH, 16)
targets = torch.sin(features.sum(1, keepdim=True))
if arguments.data:
    open(arguments.data).close()

model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
first_step = 0
if os.path.exists(CHECKPOINT):
    weights, momentum, first_step = torch.load(CHECKPOINT)
    model.load_state_dict(weights)
    optimizer.load_state_dict(momentum)
parallel = torch.nn.parallel.DistributedDataParallel(model)

for step in range(first_step, arguments.steps):
    rows = torch.arange(BATCH)[rank::size] + step % 40 * BATCH
    optimizer.zero_grad()
    (size / BATCH * (parallel(features[rows]) - targets[rows]).square().sum()).backward()
    optimizer.step()
    time.sleep(arguments.pause)

    dist.all_reduce(is_ending := torch.tensor(len(asked_to_end)))  # All must save after the same step.
    if rank == 0 and (step % 10 == 9 or is_ending):
        torch.save((model.state_dict(), optimizer.state_dict(), step + 1), f"{CHECKPOINT}.new")
        os.replace(f"{CHECKPOINT}.new", CHECKPOINT)
    if rank == 0 and (step % 10 == 9 or step == first_step):
        print(f"step {step} on {size} ranks", flush=True)
    if is_ending:
        break
else:
    if rank == 0:
        print(f"final loss {(model(features) - targets).square().mean().item():.12f}")

dist.destroy_process_group()
