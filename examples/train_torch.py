"""Data-parallel training that resumes from its checkpoint.

tracker run -n 2 --max-restarts 3 -- python examples/train_torch.py
python examples/train_torch.py tracker://       under `tracker serve`
"""

import hashlib
import os
import sys

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import worker.torch  # noqa: F401  Only tracker:// needs it.

CHECKPOINT, EPOCHS = "checkpoint.pt", 6

dist.init_process_group("gloo", init_method=sys.argv[1] if sys.argv[1:] else "env://")
torch.manual_seed(0)
features = torch.randn(512, 8)
data = TensorDataset(features, features @ torch.randn(8, 1))
sampler = DistributedSampler(data)
loader = DataLoader(data, batch_size=32, sampler=sampler, num_workers=1, multiprocessing_context="fork")

model, first_epoch = torch.nn.Linear(8, 1), 0
if os.path.exists(CHECKPOINT):
    weights, first_epoch = torch.load(CHECKPOINT)
    model.load_state_dict(weights)
parallel = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)

for epoch in range(first_epoch, EPOCHS):
    sampler.set_epoch(epoch)
    for inputs, targets in loader:
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(parallel(inputs), targets)
        loss.backward()
        optimizer.step()
    if dist.get_rank() == 0:
        torch.save((model.state_dict(), epoch + 1), f"{CHECKPOINT}.new")
        os.replace(f"{CHECKPOINT}.new", CHECKPOINT)
    dist.barrier()
    print(f"epoch {epoch} loss {loss.item():.4f}")

print("weights", hashlib.sha256(repr(model.weight.tolist()).encode()).hexdigest()[:16])
dist.destroy_process_group()
