"""An ordinary gloo script that goes wrong on request. It knows nothing of the tracker.

faulty_torch.py CASE:RANK ...

A rank that is stuck goes on at SIGUSR1, so one job can play many cases. The line at fault ends with the case's name.
"""

import contextlib
import ctypes
import datetime
import os
import signal
import sys
import threading
import time

import torch
import torch.distributed as dist

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
LONG = float(os.environ.get("LONG_SECONDS", 8))


class Released(Exception):
    pass


def release(*ignored):
    raise Released


@contextlib.contextmanager
def fault(name):
    print(f"begins {name} {os.getpid()} {time.time()}", flush=True)
    with contextlib.suppress(Released):
        yield


def step(group=None):
    dist.all_reduce(torch.ones(1000), group=group)


def sleep(is_culprit):
    if is_culprit:
        with fault("sleep"):
            time.sleep(600)  # sleep


def lock(is_culprit):
    held = threading.Lock()
    if is_culprit:
        with fault("lock"), held:
            held.acquire()  # lock


def gil(is_culprit):
    if is_culprit:
        with fault("gil"):
            ctypes.PyDLL(None).sleep(600)  # gil


def stop(is_culprit):
    if is_culprit:
        with fault("stop"):
            signal.pthread_kill(threading.get_ident(), signal.SIGSTOP)  # stop
            time.sleep(600)


def mismatch(is_culprit):
    if is_culprit:
        with fault("mismatch"):
            dist.broadcast(torch.ones(1000), (RANK + 1) % SIZE)  # mismatch


def init(is_culprit):
    if is_culprit:
        with fault("init"):
            time.sleep(600)  # init


def ddp(is_culprit):
    layers = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(6)))
    model = torch.nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=0.3)
    for number in range(5):
        loss = model(torch.ones(4, 256)).sum()
        if is_culprit and number == 3:
            with fault("ddp"):
                time.sleep(600)  # ddp
        loss.backward()


def subgroup(is_culprit):
    pairs = [[rank, (rank + 1) % SIZE] for rank in range(SIZE)]
    groups = [(pair, dist.new_group(pair)) for pair in pairs]
    if is_culprit:
        with fault("subgroup"):
            time.sleep(600)  # subgroup
    for pair, group in groups:
        if RANK in pair:
            step(group)


def ring(is_culprit):
    token = torch.ones(1)
    for lap in range(3):
        if is_culprit and lap == 1:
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


def loader(is_culprit):
    if is_culprit:
        with fault("loader"):
            next(iter(torch.utils.data.DataLoader(Shards(), num_workers=1, multiprocessing_context="fork")))  # loader


def raises(is_culprit):
    with contextlib.suppress(KeyError):
        raise KeyError("handled, and so never the cause")
    try:
        if is_culprit:
            with fault("raises"):
                raise ValueError("bad shard")  # raises
        step()
    finally:
        dist.destroy_process_group()
        time.sleep(2 * is_culprit)


def exits(is_culprit):
    if is_culprit:
        with fault("exits"):
            sys.exit(0)


def checkpoint(is_culprit):
    deadline = time.monotonic() + LONG
    while is_culprit and time.monotonic() < deadline:
        torch.save(torch.ones(100_000), "checkpoint")
        time.sleep(0.5)


def evaluation(is_culprit):
    deadline = time.monotonic() + LONG
    while is_culprit and time.monotonic() < deadline:
        torch.ones(200, 200) @ torch.ones(200, 200)


def slow_import(is_culprit):
    time.sleep(LONG * is_culprit)


def slow_rank(is_culprit):
    for _ in range(int(2 * LONG)):
        time.sleep(0.5 if is_culprit else 0.05)
        step()


def debugger(is_culprit):
    if is_culprit:
        with fault("debugger"):
            breakpoint()


signal.signal(signal.SIGUSR1, release)
cases = [(globals()[name], int(rank) == RANK) for name, rank in (word.split(":") for word in sys.argv[1:])]
if cases[0][0] in (init, slow_import):
    case, is_culprit = cases.pop(0)
    case(is_culprit)
dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=float(os.environ.get("TORCH_TIMEOUT", 1800))))
for case, is_culprit in cases:
    for _ in range(3):
        step()
    case(is_culprit)
    step()
print("done", flush=True)
dist.destroy_process_group()
