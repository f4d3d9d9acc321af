"""An ordinary training loop on gloo whose work is sleeps, so that its true pace is known. It never imports us."""

import argparse
import os
import random
import time

import torch
import torch.distributed as dist

parser = argparse.ArgumentParser()
parser.add_argument("--seconds", type=float, default=3600)
parser.add_argument("--slower", type=float, default=0, help="by this share of a step, on the last rank")
parser.add_argument("--noisy", action="store_true", help="uneven steps, hiccups, checkpoints and evaluations")
arguments = parser.parse_args()

STEP, LOADING = 0.1, 0.1  # The seconds of a step, and the share of them that goes to its data.

dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
chance = random.Random(rank)


def pause(seconds):
    if arguments.noisy:
        seconds *= chance.lognormvariate(0, 0.25) * (5 if chance.random() < 0.01 else 1)
    return seconds


def load_batch():
    share = LOADING * (15 if os.path.exists("slow-disk") else 1) + arguments.slower * (rank == size - 1)
    time.sleep(pause(STEP * share))  # load_batch


def compute():
    time.sleep(pause(STEP * (1 - LOADING)))


def evaluate():
    for batch in range(1, 301):
        time.sleep(pause(STEP / 2))
        if rank == 0 and batch % 20 == 0:
            print(f"eval step {batch}/300", flush=True)
    dist.all_reduce(torch.ones(1))


def save():
    time.sleep(12 * (rank == 0))
    dist.barrier()


deadline = time.monotonic() + arguments.seconds
for step in range(1, 100_001):
    load_batch()
    compute()
    dist.all_reduce(is_over := torch.tensor(float(time.monotonic() > deadline)))
    if rank == 0:
        print(f"step {step}/100000 loss {'nan' if os.path.exists('slow-disk') else 1 / step}", flush=True)
    if is_over:
        break
    if arguments.noisy and step % 400 == 0:
        save()
    if arguments.noisy and step % 650 == 0:
        evaluate()
dist.destroy_process_group()
