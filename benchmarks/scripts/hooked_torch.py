"""A small training loop that times the probe: its thread, and its hooks on this one.

hooked_torch.py SECONDS OBJECTS

It prints their share of a step in per cent, the most seconds that they have taken within one step, and
the seconds of a step. The probe's thread holds the GIL for no longer than it runs, so these are bounds.
"""

import gc
import itertools
import sys
import threading
import time

import torch
from torch.optim.optimizer import _global_optimizer_post_hooks
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset, dataloader

hooks_seconds = 0.0


def timed(hook):
    def call(*arguments):
        global hooks_seconds
        before, began = time.thread_time(), time.thread_time()  # The clock is a system call, with a cost of its own.
        hook(*arguments)
        hooks_seconds += time.thread_time() - began - (began - before)

    return call


def probes_seconds():
    return time.clock_gettime(time.pthread_getcpuclockid(probe)) + hooks_seconds


gc.disable()
alive = [[] for _ in range(int(sys.argv[2]))]
gc.enable()
gc.collect()  # Or Python's own first pass over them would fall to whichever thread runs next.
torch.set_num_threads(1)
torch.distributed.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(4))))
optimizer, samples = torch.optim.AdamW(model.parameters()), TensorDataset(torch.randn(4096, 256))
loader = DataLoader(samples, 64, sampler=DistributedSampler(samples))
(probe,) = set(sys._current_frames()) - {threading.get_ident()}
_global_optimizer_post_hooks["cluster-tracker"] = timed(_global_optimizer_post_hooks["cluster-tracker"])
(cell,) = dataloader._BaseDataLoaderIter._num_yielded.__set__.__closure__
cell.cell_contents = timed(cell.cell_contents)

readings, began, opened = [probes_seconds()], time.thread_time(), time.monotonic()
while time.thread_time() < began + float(sys.argv[1]):
    loader.sampler.set_epoch(len(readings))
    for (batch,) in loader:
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        readings.append(probes_seconds())
# The thread works by the clock and the hooks by the step, which differ on a busy machine.
threads_share = (readings[-1] - readings[0] - hooks_seconds) / (time.monotonic() - opened)
print("figure", 100 * (threads_share + hooks_seconds / (time.thread_time() - began)))
print("figure", max(later - earlier for earlier, later in itertools.pairwise(readings)))
print("figure", (time.thread_time() - began) / len(readings))
