"""Faults in threads, processes, tasks and sockets, one for each run. It knows nothing of the tracker.

faulty_plain.py CASE:RANK
"""

import asyncio
import http.server
import os
import threading
import time
import urllib.request
from pathlib import Path

from staging import CASES, RANK, SIZE, begin, say

STEPS, GOOD_STEPS = 500, 30


def train():
    for step in range(1, GOOD_STEPS):
        time.sleep(0.1)
        say(f"step {step}/{STEPS} loss {1 / step:.3f}")


def alone(culprit):
    train()
    begin("alone")
    time.sleep(600)  # alone


def polls(culprit):
    for _ in range(STEPS):
        train()
        begin("polls")
        while not os.path.exists("never"):
            time.sleep(0.2)  # polls


def thread(culprit):
    def work():
        train()
        begin("thread")
        time.sleep(600)  # thread

    (worker := threading.Thread(target=work)).start()
    worker.join()


def spawned(rank):
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
    for step in range(STEPS):
        if (rank, step) == (1, GOOD_STEPS):
            begin("spawn")
            time.sleep(600)  # spawn
        time.sleep(0.1)
        dist.all_reduce(torch.ones(1))


def spawn(culprit):
    import torch.multiprocessing

    torch.multiprocessing.spawn(spawned, nprocs=2)


def tasks(culprit):
    async def fetch(step):
        if (culprit, step) == (RANK, GOOD_STEPS):
            begin("tasks")
            await asyncio.Event().wait()  # tasks

    async def meet(step):
        Path(f"{step}-{RANK}").touch()
        while not all(os.path.exists(f"{step}-{rank}") for rank in range(SIZE)):
            await asyncio.sleep(0.1)

    async def main():
        for step in range(1, STEPS):
            await asyncio.gather(fetch(step), asyncio.sleep(0.1))
            await meet(step)
            say(f"step {step}/{STEPS} loss {1 / step:.3f}")

    asyncio.run(main())


class Rollouts(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path == f"/{GOOD_STEPS}":
            begin("rollout")
            time.sleep(600)  # rollout
        self.send_response(204)
        self.end_headers()

    def log_message(self, *ignored):
        pass


def rollout(culprit):
    """The last rank serves, rank 0 asks it, and the others train with rank 0."""
    if RANK == SIZE - 1:
        server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Rollouts)
        Path("port").write_text(str(server.server_port))
        server.serve_forever()
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=RANK, world_size=SIZE - 1)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for step in range(STEPS):
        if RANK == 0:
            direct.open(f"http://127.0.0.1:{Path('port').read_text()}/{step}")  # asks
        time.sleep(0.1)
        dist.all_reduce(torch.ones(1))


if __name__ == "__main__":
    ((name, culprit),) = CASES
    globals()[name](culprit)
