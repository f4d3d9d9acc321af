"""Prints all that watching could change: the weights, the generator, tracebacks, graphs, and what stays alive."""

import copy
import gc
import hashlib
import os
import pickle
import time
import traceback
import weakref

import torch
import torch._dynamo
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler, TensorDataset

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
torch.set_num_threads(1)
torch.manual_seed(0)
deadline = time.monotonic() + 60
while "TRACKER_AGENT" in os.environ and not hasattr(torch.utils.data.dataloader._BaseDataLoaderIter, "_num_yielded"):
    assert time.monotonic() < deadline, "the probe has installed nothing"
    time.sleep(0.01)


class Holder(nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, x):
        return self.module(x)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(8, 8), nn.Dropout(), nn.Linear(8, 1)])

    def forward(self, x):
        for layer in self.layers[:2]:  # A slice makes a module, and so calls torch's hooks from within the graph.
            x = layer(x)
        return self.layers[2](Holder(nn.Tanh())(x))


class Loader(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


class Corrupt(Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return 1 / (2 - index)


def backend(graph, inputs):
    print("graph", [node.op for node in graph.graph.nodes])
    return graph.forward


def epoch(model, step, loader):
    for x, y in loader:
        (model(x) - y).square().mean().backward()
        step()
        model.zero_grad()


samples = TensorDataset(torch.randn(32, 8), torch.randn(32, 1))
for way, workers in (("eager", 1), ("model and step", 0), ("whole loop", 0)):
    model = nn.parallel.DistributedDataParallel(Net())
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
    loader = Loader(samples, 4, sampler=DistributedSampler(samples), num_workers=workers)
    for _ in range(2):
        if way == "model and step":
            epoch(torch.compile(model, backend=backend), torch.compile(optimizer.step, backend=backend), loader)
        else:
            (epoch if way == "eager" else torch.compile(epoch, backend=backend))(model, optimizer.step, loader)
    weights = repr([weight.tolist() for weight in model.parameters()]).encode()
    print(way, hashlib.sha256(weights).hexdigest(), torch.rand(1).item())
    print(len(pickle.dumps((model, optimizer.state_dict(), copy.deepcopy(loader)))))
    if way == "eager":
        batch = next(batches := iter(Loader(samples)))[0]
        kept = [weakref.ref(one) for one in (model, model.module, optimizer, loader.sampler, batch)]
        del model, optimizer, loader, batch, batches
        while any(one() is not None for one in kept) and time.monotonic() < deadline:
            gc.collect()
        print("alive", [one() is not None for one in kept])

print(torch.compile(Net(), backend=backend, fullgraph=True)(torch.ones(8)).item())
try:
    list(DataLoader(Corrupt()))
except ZeroDivisionError:
    print(traceback.format_exc())
print(sorted(vars(iter(DataLoader(samples)))))
