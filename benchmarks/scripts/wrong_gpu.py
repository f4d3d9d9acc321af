"""Programs that waste their GPUs, and correct ones that look like them. benchmarks/training_table.py lists them.

wrong_gpu.py CASE

With MOCK_NVML, their tensors are on torch's `meta` device, and they tell the mock what a GPU would show.
"""

import itertools
import os
import sys
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader, Dataset

RANK, SECONDS = int(os.environ["LOCAL_RANK"]), float(os.environ.get("LONG_SECONDS", 12))


class Real:
    def __init__(self, number):
        self.device = torch.device("cuda", number)
        self.total = torch.cuda.mem_get_info(self.device)[0]
        self._kept, self._square = [], torch.ones(4096, 4096, device=self.device)

    def keep(self, size):
        self._kept.append(torch.empty(int(size), dtype=torch.uint8, device=self.device))

    def cache(self, size):
        torch.empty(int(size), dtype=torch.uint8, device=self.device)

    def work(self):
        """More than a batch takes to read. It returns at once."""
        for _ in range(60):
            self._square @ self._square


class Mock:
    def __init__(self, number):
        sys.path.append(str(Path(__file__).parents[2] / "tests"))
        from support.nvml import GIB, Gpus

        self.device, self.total = torch.device("meta"), 79 * GIB
        self._gpus, self._number, self._sums = Gpus(), number, {"allocated": 0, "reserved": 0}
        self._gpus.set(number, utilization=5)
        self.keep(GIB / 2)
        torch._C._meta_memoryStats = lambda index: {
            f"{name}_bytes": {"all": {"current": size, "peak": size}} for name, size in self._sums.items()
        }

    def keep(self, size):
        self._sums["allocated"] += int(size)
        self.cache(0)

    def cache(self, size):
        held = self._sums["reserved"] = max(self._sums["reserved"], self._sums["allocated"] + int(size))
        self._gpus.hold(self._number, held)
        self._gpus.set(self._number, memory_used=held)

    def work(self):
        self._gpus.set(self._number, utilization=98)


Gpu = Mock if "MOCK_NVML" in os.environ else Real


class Samples(Dataset):
    def __init__(self, seconds):
        self.seconds = seconds

    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        time.sleep(self.seconds)  # decode
        return torch.ones(4)


def train(gpu, each_step=lambda share: time.sleep(0.05), reading=0.0):
    """`each_step` is told what share of the run has passed since the last step."""
    model = torch.nn.Linear(4, 4, device=gpu.device)
    optimizer, times = torch.optim.SGD(model.parameters()), [time.monotonic()]
    for batch in itertools.takewhile(lambda _: times[-1] < times[0] + SECONDS, DataLoader(Samples(reading))):
        model(batch.to(gpu.device, non_blocking=True)).sum().backward()
        optimizer.step()
        times.append(time.monotonic())
        each_step(min(times[-1] - times[-2], 0.2) / SECONDS)


def all_on_the_first():
    train(Gpu(0))


def context_on_the_first():
    first, own = Gpu(0), Gpu(RANK)
    own.keep(0.05 * first.total)
    train(own)


def one_each():
    train(Gpu(RANK))


def leak():
    (gpu := Gpu(0)).keep(0.75 * gpu.total)
    train(gpu, lambda share: (gpu.keep(0.18 * share * gpu.total), time.sleep(0.1)))


def growing_cache():
    gpu, shares = Gpu(0), [0.75]
    train(gpu, lambda share: (shares.append(0.18 * share), gpu.cache(sum(shares) * gpu.total), time.sleep(0.1)))


def starved():
    train(Gpu(0), lambda share: None, reading=0.05)


def runs_ahead():
    gpu = Gpu(0)
    train(gpu, lambda share: gpu.work(), reading=0.05)


globals()[sys.argv[1]]()
