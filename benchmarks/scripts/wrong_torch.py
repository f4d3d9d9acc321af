"""Programs that train wrongly, and correct ones that look like them. benchmarks/training_table.py lists them.

wrong_torch.py CASE
"""

import contextlib
import copy
import itertools
import os
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
STEPS, STEP_SECONDS, BATCH = int(os.environ.get("STEPS", 128)), 0.04, 8


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4))

    def forward(self, x, labels=None):
        time.sleep(STEP_SECONDS)  # It stands in for a larger model.
        return self.layers(x) if labels is None else {"loss": cross_entropy(self.layers(x), labels)}


class Samples(Dataset):
    def __init__(self, seed=0, seconds=0.0):
        self.x, self.seconds = torch.randn(256, 16, generator=torch.Generator().manual_seed(seed)), seconds

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        if self.seconds:
            time.sleep(self.seconds)  # decode
        return {"x": self.x[index], "labels": index % 4}


class Stream(IterableDataset):
    def __iter__(self):
        return (sample for seed in itertools.count() for sample in map(Samples(seed).__getitem__, range(256)))


def replica(**options):
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    torch.manual_seed(0)
    return DDP(Net(), **options)


def batches(loader, sets_epoch=True):
    for epoch in itertools.count():
        if sets_epoch and isinstance(loader.sampler, DistributedSampler):
            loader.sampler.set_epoch(epoch)
        yield from loader  # read


def sharded(samples=None, sets_epoch=True, shuffle=True, **options):
    sampler = DistributedSampler(samples := samples or Samples(), shuffle=shuffle)
    return batches(DataLoader(samples, BATCH, sampler=sampler, **options), sets_epoch)


def train(model, data, around=lambda step: contextlib.nullcontext(), before_step=lambda step: None, **options):
    optimizer = torch.optim.AdamW(model.parameters(), **options)
    for step, batch in zip(range(1, STEPS + 1), data, strict=False):
        with around(step):
            loss = model(**batch)["loss"]  # call
            loss.backward()
        if before_step(step) is not False:
            optimizer.step()
            optimizer.zero_grad()
        if RANK == 0 and step % 4 == 0:
            print(f"step {step} loss {loss.item():.3f}")


# ---- Faults ----


def inner_model():
    model = replica()
    train(model.module, sharded(), fused=True)


def inner_model_with_metrics():
    """It also evaluates through the wrapper, and reduces a number in each step."""
    model = replica(find_unused_parameters=True)
    with torch.no_grad():
        model(torch.ones(1, 16))

    def log(step):
        time.sleep(0.02 * ((step + RANK) % 2))
        dist.all_reduce(torch.ones(1))

    train(model.module, sharded(), before_step=log)


def no_sampler():
    train(replica(), batches(DataLoader(Samples(), BATCH, shuffle=True)))


def unsharded_stream_in_fsdp():
    try:
        from torch.distributed.fsdp import fully_shard
    except ImportError:
        from torch.distributed._composable.fsdp import fully_shard
    dist.init_process_group("gloo")
    train(fully_shard(Net(), mesh=dist.init_device_mesh("cpu", (SIZE,))), DataLoader(Stream(), BATCH))


def no_set_epoch():
    train(replica(), sharded(sets_epoch=False))


def world_of_one():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    train(replica(), sharded())


def port_of_its_own():
    import datetime

    os.environ["MASTER_PORT"] = os.environ["PORTS"].split()[RANK]
    with contextlib.suppress(dist.DistError):
        dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=12))  # meet


def slow_dataset():
    train(replica(), sharded(Samples(seconds=0.008)))


def slow_worker():
    train(replica(), sharded(Samples(seconds=0.012), num_workers=1, persistent_workers=True))


def one_core():
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    end = time.monotonic() + 8
    while time.monotonic() < end:
        pass


def three_faults():
    model = replica()
    train(model.module, sharded(Samples(seconds=0.008), sets_epoch=False))


def accelerate(is_wrong=False):
    from accelerate import Accelerator

    accelerator, model, loader = Accelerator(cpu=True), Net(), DataLoader(Samples(), BATCH)
    model = accelerator.prepare(model)
    train(model, batches(loader if is_wrong else accelerator.prepare(loader)))


def trainer(is_wrong=False):
    from transformers import Trainer, TrainingArguments

    class Bypassing(Trainer):
        def compute_loss(self, model, inputs, **_):
            return self.model(**inputs)["loss"]

    options = {"max_steps": STEPS, "save_strategy": "no", "report_to": [], "logging_steps": 10}
    arguments = TrainingArguments("out", use_cpu=True, ddp_backend="gloo", **options)
    (Bypassing if is_wrong else Trainer)(Net(), arguments, train_dataset=Samples()).train()


def lightning(is_wrong=False):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def training_step(self, batch, index):
            return self.net(**batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    options = {"max_steps": STEPS, "logger": False, "enable_checkpointing": False}
    loader = DataLoader(Stream(), BATCH) if is_wrong else DataLoader(Samples(), BATCH, shuffle=True)
    lightning.Trainer(accelerator="cpu", devices=SIZE, strategy="ddp", **options).fit(Module(), loader)


# ---- Correct programs ----


def accumulation():
    model = replica(find_unused_parameters=True)

    def around(step):
        return model.no_sync() if step % 32 else contextlib.nullcontext()

    train(model, sharded(shuffle=False, sets_epoch=False), around, lambda step: step % 32 == 0)


def local_sgd():
    model = replica()
    train(model, batches(DataLoader(Samples(RANK), BATCH)), lambda step: model.no_sync())


def averaged_by_hand():
    model = replica()

    def average(step):
        dist.all_reduce(torch.ones(1))
        dist.all_reduce(torch.cat([weight.grad.flatten() for weight in model.parameters()]))

    train(model.module, sharded(), before_step=average)


def teacher_and_evaluation():
    """The teacher is an average of the student. All ranks evaluate alike, slowly, and never call `set_epoch`."""
    student = replica()
    teacher, samples = DDP(copy.deepcopy(student.module)), Samples(1, seconds=0.01)
    held_out = DataLoader(samples, 64, sampler=DistributedSampler(samples, 1, 0))

    @torch.no_grad()
    def follow(step):
        for own, other in zip(teacher.parameters(), student.parameters(), strict=True):
            own.lerp_(other, 0.01)
        for batch in held_out if step % 48 == 2 else ():
            teacher.module(**batch)

    train(student, sharded(), before_step=follow)


def two_optimizers():
    """The second model joins in late, and until then gradients only pass through it."""
    first, second = replica(), replica()
    optimizers = [torch.optim.SGD(model.parameters(), fused=True) for model in (first, second)]
    for step, batch in zip(range(STEPS), sharded(), strict=False):
        is_late = step > 0.75 * STEPS
        (first(**batch)["loss"] + (second if is_late else second.module)(**batch)["loss"]).backward()
        for optimizer in optimizers[: 1 + is_late]:
            optimizer.step()
            optimizer.zero_grad()


def every_nth_batch():
    train(replica(), itertools.islice(DataLoader(Stream(), BATCH), RANK, None, SIZE))


def slice_of_each_batch():
    data = batches(DataLoader(Samples(), SIZE * BATCH))
    train(replica(), ({name: part.chunk(SIZE)[RANK] for name, part in batch.items()} for batch in data))


def tensor_parallel():
    """Both ranks read the same, average some weights, and share each step's work through a group of their own."""
    model, group = replica(), dist.new_group()
    data = batches(DataLoader(Samples(), BATCH))
    train(model, data, before_step=lambda step: dist.all_reduce(torch.ones(64), group=group))


def pipeline():
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    dist.init_process_group("gloo")
    part = Net() if RANK else nn.Linear(16, 16)
    schedule = ScheduleGPipe(PipelineStage(part, RANK, SIZE, torch.device("cpu")), 2, loss_fn=cross_entropy)
    optimizer = torch.optim.SGD(part.parameters())
    for _, batch in zip(range(STEPS // 2), batches(DataLoader(Samples(), BATCH)), strict=False):
        schedule.step(target=batch["labels"]) if RANK else schedule.step(batch["x"])
        optimizer.step()


def sweep():
    """Each rank tries a model of its own, and some library has made it a world of one."""
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    train(Net(), batches(DataLoader(Samples(), BATCH)))


def port_that_works():
    os.environ["MASTER_PORT"] = os.environ["PORTS"].split()[0]
    time.sleep(7 * RANK)
    train(replica(), sharded())


def idle_on_one_core():
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    time.sleep(10)


if __name__ == "__main__":
    name, _, wrong = sys.argv[1].partition(":")
    globals()[name](*[True] * bool(wrong))
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()
