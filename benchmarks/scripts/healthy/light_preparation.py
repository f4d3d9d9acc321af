# n=3
"""One rank builds a cache under a lock, packs it in a loop of one line, and uploads it over a half-closed socket."""

import fcntl
import os
import socket
import threading
import time
import zlib

import torch
import torch.distributed as dist

WARN = float(os.environ["W"])
UPLOAD_BYTES = int(400_000 * WARN)


def store(server):
    with server.accept()[0] as connection:
        while connection.recv(20_000):
            time.sleep(0.1)
        connection.sendall(b"stored")


def train():
    for _ in range(20):
        dist.all_reduce(torch.ones(4))
        time.sleep(0.05)


dist.init_process_group("gloo")
train()
with open("cache.lock", "w") as lock:
    fcntl.flock(lock, fcntl.LOCK_EX)
    if not os.path.exists("cache"):
        with open("cache", "wb") as cache:
            for _ in range(int(40 * WARN)):
                cache.write(os.urandom(40_000))
                time.sleep(0.05)
train()
if dist.get_rank() == 0:
    for _ in range(int(40 * WARN)):
        zlib.compress(os.urandom(50_000)), time.sleep(0.05)
train()
if dist.get_rank() == 0:
    listener = socket.create_server(("127.0.0.1", 0))
    threading.Thread(target=store, args=(listener,)).start()
    with socket.create_connection(listener.getsockname()) as upload:
        upload.sendall(bytes(UPLOAD_BYTES))
        upload.shutdown(socket.SHUT_WR)
        upload.recv(6)
dist.barrier()
dist.destroy_process_group()
