"""An mpi4py script that goes wrong on request. Its waiting ranks spin, and nothing counts its operations.

mpirun -n 3 tracker run -n 1 --hosts localhost python faulty_mpi.py CASE:RANK ...
"""

import itertools
import time

from mpi4py import MPI
from staging import RANK, SIZE, begin, fault, long_while, play, say

world = MPI.COMM_WORLD
assert (world.rank, world.size) == (RANK, SIZE), "MPI and the launcher disagree"
numbers = itertools.count(1)


def step():
    for _ in range(3):
        time.sleep(0.1)
        total = world.allreduce(1)
        if RANK == 0:
            say(f"step {next(numbers)}/1000 total {total}")


def sleep(culprit):
    if culprit == RANK:
        with fault("sleep"):
            time.sleep(600)  # sleep


def checkpoint(culprit):
    if culprit == RANK:
        begin("checkpoint")
        for _ in long_while():
            with open("checkpoint", "wb") as file:
                file.write(bytes(400_000))
            time.sleep(0.5)


play(globals(), step)
