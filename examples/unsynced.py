"""An ordinary DDP script with one mistake, which crashes nothing. docs/tutorial.md leads through it.

tracker run -n 2 examples/unsynced.py
"""

import time

import torch
import torch.distributed as dist


class Model(torch.nn.Linear):
    def loss(self, x):
        time.sleep(0.02)  # It stands in for a larger model.
        return (self(x) - x.sum(1, keepdim=True)).square().mean()


dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(Model(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

for step in range(1, 101):
    loss = model.module.loss(torch.randn(32, 8))  # The wrapper has no `loss`, and this seems the way to it.
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if dist.get_rank() == 0 and step % 20 == 0:
        print(f"step {step}/100 loss {loss.item():.3f}")

dist.destroy_process_group()
