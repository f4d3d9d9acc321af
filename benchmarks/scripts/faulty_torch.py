"""An ordinary gloo script that goes wrong on request. It knows nothing of the tracker.

faulty_torch.py CASE:RANK ...
"""

import contextlib
import ctypes
import datetime
import os
import signal
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
from staging import CASES, LONG, RANK, SIZE, begin, end, fault, long_while, play


def step(group=None):
    dist.all_reduce(torch.ones(1000), group=group)


def sleep(culprit):
    if culprit == RANK:
        with fault("sleep"):
            time.sleep(600)  # sleep


def lock(culprit):
    held = threading.Lock()
    if culprit == RANK:
        with fault("lock"), held:
            held.acquire()  # lock


def gil(culprit):
    if culprit == RANK:
        with fault("gil"):
            ctypes.PyDLL(None).sleep(600)  # gil


def stop(culprit):
    if culprit == RANK:
        with fault("stop"):
            signal.pthread_kill(threading.get_ident(), signal.SIGSTOP)  # stop
            time.sleep(600)


def mismatch(culprit):
    if culprit == RANK:
        with fault("mismatch"):
            dist.broadcast(torch.ones(1000), (RANK + 1) % SIZE)  # mismatch


def garbled(culprit):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(256, 256))
    loss = model(torch.ones(256)).sum()
    if culprit == RANK:
        begin("garbled")
        dist.all_reduce(torch.ones(8))  # garbled
    loss.backward()  # the gradients


def init(culprit):
    if culprit == RANK:
        with fault("init"):
            time.sleep(600)  # init


def ddp(culprit):
    layers = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(6)))
    model = torch.nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=0.3)
    for number in range(5):
        loss = model(torch.ones(4, 256)).sum()
        if culprit == RANK and number == 3:
            with fault("ddp"):
                time.sleep(600)  # ddp
        loss.backward()


def subgroup(culprit):
    pairs = [[rank, (rank + 1) % SIZE] for rank in range(SIZE)]
    groups = [(pair, dist.new_group(pair)) for pair in pairs]
    if culprit == RANK:
        with fault("subgroup"):
            time.sleep(600)  # subgroup
    for pair, group in groups:
        if RANK in pair:
            step(group)


def ring(culprit):
    token = torch.ones(1)
    for lap in range(3):
        if culprit == RANK and lap == 1:
            with fault("ring"):
                time.sleep(600)  # ring
        if RANK:
            dist.recv(token, RANK - 1)
        dist.isend(token, (RANK + 1) % SIZE).wait()
        if not RANK:
            dist.recv(token, SIZE - 1)


class Shards(torch.utils.data.Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        time.sleep(600)  # in the loader


def loader(culprit):
    if culprit == RANK:
        with fault("loader"):
            next(iter(torch.utils.data.DataLoader(Shards(), num_workers=1, multiprocessing_context="fork")))  # loader


def raises(culprit):
    with contextlib.suppress(KeyError):
        raise KeyError("handled, and so never the cause")
    try:
        if culprit == RANK:
            with fault("raises"):
                raise ValueError("bad shard")  # raises
        step()
    finally:
        dist.destroy_process_group()
        time.sleep(2 if culprit == RANK else 0)


def exits(culprit):
    if culprit == RANK:
        with fault("exits"):
            sys.exit(0)


def retrying(culprit):
    with fault("retrying"):
        while True:
            print("retrying: the bucket is busy", flush=True)
            time.sleep(1)  # retrying


def chatter(culprit):
    never = threading.Event()

    def report():
        while not never.wait(0.5):
            print("heartbeat: still alive", flush=True)

    threading.Thread(target=report, daemon=True).start()
    with fault("chatter"):
        never.wait()  # chatter
    never.set()


def stale_lock(culprit):
    """A build that was killed has left its lock behind."""
    from torch.utils import cpp_extension

    Path("fused_op").mkdir(exist_ok=True)
    Path("fused_op/lock").touch()
    Path("fused_op.cpp").touch()
    step()
    with fault("stale_lock"):
        cpp_extension.load("fused_op", ["fused_op.cpp"], build_directory="fused_op")  # stale_lock


class SumOverGroup(torch.autograd.Function):
    """A layer of tensor parallelism, which communicates in both directions."""

    @staticmethod
    def forward(context, values, group):
        context.group = group
        dist.all_reduce(total := values.clone(), group=group)
        return total

    @staticmethod
    def backward(context, gradient):
        dist.all_reduce(total := gradient.clone(), group=context.group)
        return total, None


def mesh(culprit):
    """It needs four ranks."""
    grid = dist.device_mesh.init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    weights = torch.ones(8, requires_grad=True)
    weights.register_post_accumulate_grad_hook(lambda own: dist.all_reduce(own.grad, group=grid.get_group("data")))
    for number in range(5):
        loss = SumOverGroup.apply(weights, grid.get_group("tensor")).sum()
        if (culprit, number) == (RANK, 3):
            begin("mesh")
        else:
            loss.backward()  # mesh's backward
        dist.all_reduce(loss.detach())  # mesh


def checkpoint(culprit):
    if culprit == RANK:
        begin("checkpoint")
        for _ in long_while():
            torch.save(torch.ones(100_000), "checkpoint")
            time.sleep(0.5)


def evaluation(culprit):
    if culprit == RANK:
        begin("evaluation")
        for _ in long_while():
            torch.ones(200, 200) @ torch.ones(200, 200)


def slow_import(culprit):
    if culprit == RANK:
        begin("slow_import")
        time.sleep(LONG)


def slow_rank(culprit):
    begin("slow_rank")
    for _ in range(int(2 * LONG)):
        time.sleep(0.5 if culprit == RANK else 0.05)
        step()


def debugger(culprit):
    if culprit == RANK:
        with fault("debugger"):
            breakpoint()


if CASES[0][0] in ("init", "slow_import"):
    name, culprit = CASES.pop(0)
    globals()[name](culprit)
    if culprit == RANK:
        end(name)
dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=float(os.environ.get("TORCH_TIMEOUT", 1800))))
play(globals(), step)
dist.destroy_process_group()
