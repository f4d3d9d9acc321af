"""A small model in the framework that FRAMEWORK names. It trains for a while, and then one rank hangs in a step.

With REAL_GPU=1 it runs on NCCL, where all ranks share the first GPU and each poses as a host of its own.
"""

import os
import time

from staging import CASES, LONG, RANK, SIZE, begin, end

IS_ON_GPU = os.environ.get("REAL_GPU") == "1"
DEVICE, BACKEND = ("cuda", "nccl") if IS_ON_GPU else ("cpu", "gloo")
STEPS = 1000
os.environ |= {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1", "GROUP_RANK": str(RANK)}
os.environ |= {"NCCL_HOSTID": f"rank-{RANK}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_NET": "Socket"}


def play():
    """Yields once in each step."""
    yield from range(5)
    for name, culprit in CASES:
        if culprit == RANK:
            begin(name)
            if name == "sleep":
                time.sleep(600)  # stuck
        for _ in range(int(10 * LONG)):
            time.sleep(0.1)
            yield
        if culprit == RANK:
            end(name)


def loop(wrap):
    import torch

    torch.distributed.init_process_group(BACKEND)
    model = wrap(torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU(), torch.nn.Linear(8, 1)).to(DEVICE))
    optimizer = torch.optim.AdamW(model.parameters())
    for step, _ in enumerate(turns):
        loss = model(torch.randn(4, 8, device=DEVICE)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"step {step} loss {loss.item():.3f}")


def ddp():
    from torch.nn.parallel import DistributedDataParallel

    loop(DistributedDataParallel)


def fsdp2():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    loop(lambda model: fully_shard(model, mesh=init_device_mesh(DEVICE, (SIZE,))))


def trainer():
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    def collate(rows):
        next(turns)
        return dict.fromkeys(("input_ids", "labels"), torch.stack(rows))

    model = GPT2LMHeadModel(GPT2Config(vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=1))
    arguments = TrainingArguments("out", use_cpu=not IS_ON_GPU, ddp_backend=BACKEND, max_steps=STEPS, report_to=[])
    Trainer(model, arguments, data_collator=collate, train_dataset=torch.randint(16, (8 * SIZE * STEPS, 8))).train()


def lightning():
    import lightning
    import torch

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(8, 1)

        def training_step(self, batch):
            next(turns)
            return self.layer(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    places = {"accelerator": DEVICE, "devices": 1, "num_nodes": SIZE, "strategy": "ddp"}
    batches = torch.utils.data.DataLoader(torch.randn(SIZE * STEPS, 8))
    lightning.Trainer(**places, max_epochs=1, logger=False).fit(Model(), batches)


def jax():
    os.environ |= {"JAX_PLATFORMS": DEVICE, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    import jax
    import numpy

    def update(weights, batch):
        loss, gradient = jax.value_and_grad(lambda weights: ((batch @ weights) ** 2).mean())(weights)
        return weights - 0.01 * jax.lax.pmean(gradient, "all"), jax.lax.pmean(loss, "all")

    leader = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
    jax.distributed.initialize(leader, SIZE, RANK, local_device_ids=[0], cluster_detection_method="deactivate")
    weights, update = numpy.ones((1, 8)), jax.pmap(update, axis_name="all")
    for step, _ in enumerate(turns):
        weights, loss = update(weights, numpy.random.randn(1, 4, 8))
        print(f"step {step} loss {loss.addressable_shards[0].data.item():.3f}")


turns = play()
globals()[os.environ["FRAMEWORK"]]()
