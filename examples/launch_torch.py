"""Trains a small model on two ranks from plain Python, loses one of them on the way, and gets the losses back.

python examples/launch_torch.py
"""

import os
import signal
import tempfile
from pathlib import Path

import tracker


def train(checkpoint: Path, steps: int, kill_at: int | None) -> list[float]:
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    rank, is_first_try = dist.get_rank(), os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    losses = []
    if checkpoint.exists():
        saved = torch.load(checkpoint)
        model.load_state_dict(saved["model"])
        losses = saved["losses"]

    for step in range(len(losses), steps):
        if step == kill_at and rank == 1 and is_first_try:
            os.kill(os.getpid(), signal.SIGKILL)
        inputs = torch.randn(32, 8, generator=torch.Generator().manual_seed(step * dist.get_world_size() + rank))
        loss = torch.nn.functional.mse_loss(model(inputs), inputs.sum(dim=1, keepdim=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

        dist.all_reduce(total := loss.detach())
        losses.append(total.item() / dist.get_world_size())
        if rank == 0 and len(losses) % 10 == 0:
            print(f"step {len(losses)}/{steps} loss {losses[-1]:.3g}")
            torch.save({"model": model.state_dict(), "losses": losses}, draft := checkpoint.with_suffix(".draft"))
            draft.replace(checkpoint)

    dist.destroy_process_group()
    return losses


with tempfile.TemporaryDirectory() as folder:
    by_rank = tracker.launch(train, args=(Path(folder, "checkpoint.pt"), 60, 25), n=2, max_restarts=1)
losses = by_rank[0]
print(f"{len(losses)} losses came back, from {losses[0]:.3g} to {losses[-1]:.3g}")
