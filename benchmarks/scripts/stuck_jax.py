"""JAX, started from torchrun's variables, in which one rank hangs after some steps.

In the case `polling`, every rank also has a thread that polls without rest, as NCCL's proxy does. So no rank is idle.
In `waiter_polls`, only the ranks that wait have one.
"""

import hashlib
import os
import threading
import time

import jax
import numpy
from jax.experimental import multihost_utils
from staging import RANK, SIZE, begin, fault, play


def step():
    return numpy.asarray(total(numpy.ones(1)).addressable_shards[0].data)


def sleep(culprit, name="sleep"):
    if culprit == RANK:
        with fault(name):
            time.sleep(600)  # stuck


def poll(is_over):
    while not is_over.wait(0.008):
        hashlib.pbkdf2_hmac("sha256", b"", b"", 5000)


def polling(culprit, name="polling"):
    is_over = threading.Event()
    if name == "polling" or culprit != RANK:
        threading.Thread(target=poll, args=[is_over], daemon=True).start()
    for _ in range(10):
        step()
        time.sleep(0.1)
    sleep(culprit, name)
    step()
    is_over.set()


def waiter_polls(culprit):
    polling(culprit, "waiter_polls")


def lone_save(culprit):
    """The others have trained to the end, and wait for it as they exit."""
    if culprit == RANK:
        begin("lone_save")
        multihost_utils.sync_global_devices("save")  # lone_save
    raise SystemExit


leader = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
jax.distributed.initialize(leader, SIZE, RANK, cluster_detection_method="deactivate")
total = jax.pmap(lambda x: jax.lax.psum(x, "all"), axis_name="all")
play(globals(), step)
