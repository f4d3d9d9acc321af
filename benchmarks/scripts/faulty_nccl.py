"""An ordinary NCCL script that goes wrong on request. It knows nothing of the tracker.

faulty_nccl.py CASE:RANK ...

It runs on one GPU or more. With NCCL_STAND_IN=1 and tests/ on PYTHONPATH, it runs on the stand-in. RECORD=1 wraps it in
torch's @record. TORCH_TIMEOUT sets the seconds after which NCCL's watchdog ends a step.
"""

import ctypes
import datetime
import functools
import hashlib
import itertools
import os
import socket
import threading
import time

import torch
import torch.distributed as dist
from staging import LONG, RANK, SIZE, begin, fault, long_while, play, say

CYCLES_PER_SECOND = 1_500_000_000
NEXT, PREVIOUS = (RANK + 1) % SIZE, (RANK - 1) % SIZE

if os.environ.get("NCCL_STAND_IN"):
    from support.nccl import cut_link, launch_holding_gil, lets_through

    DEVICE = torch.device("cpu")
else:
    # NCCL accepts two ranks on one GPU if it takes them for two hosts.
    os.environ |= {"NCCL_HOSTID": f"rank-{RANK}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_NET": "Socket"}
    DEVICE = torch.device("cuda", RANK % torch.cuda.device_count())
    torch.cuda.set_device(DEVICE)
    _word = torch.zeros(1, device=DEVICE)
    _memset = ctypes.PyDLL("libcuda.so.1").cuMemsetD32Async  # PyDLL keeps the GIL.
    launch_holding_gil = functools.partial(_memset, ctypes.c_uint64(_word.data_ptr()), 0, ctypes.c_size_t(1), None)

    def cut_link():
        raise NotImplementedError("only the stand-in can cut a link")

    def lets_through():
        """NCCL decides that itself."""


def ones(length=1000):
    return torch.ones(length, device=DEVICE)


def compute(seconds):
    torch.cuda._sleep(int(seconds * CYCLES_PER_SECOND))


def step(group=None, collective=dist.all_reduce, length=1000):
    loss = ones(length)
    collective(loss, group=group or main_group)  # the call
    return loss[0].item()  # step


def exchange():
    """Passes activations round a ring, as a pipeline does."""
    sent, received = ones(), ones()
    batch = [dist.P2POp(dist.isend, sent, NEXT), dist.P2POp(dist.irecv, received, PREVIOUS)]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    return received[0].item()


def load_batch(name, is_stuck):
    if is_stuck:
        with fault(name):
            time.sleep(3600)  # load_batch


def spare_group():
    """A group for a fault that spoils it."""
    step(group := dist.new_group())
    return group


# Faults


def loader(culprit):
    load_batch("loader", culprit == RANK)


def gil(culprit):
    load_batch("gil", culprit == RANK)
    dist.all_reduce(ones())
    if culprit == PREVIOUS:
        for _ in range(5000):
            launch_holding_gil()


def irecv(culprit):
    for is_stuck in (False, True):  # The first round sets up the pair's communicator.
        early = dist.irecv(ones(), NEXT) if culprit == RANK else None
        load_batch("irecv", is_stuck and culprit == RANK)
        if is_stuck:
            step()
        if culprit == PREVIOUS:
            dist.send(ones(), culprit)
        if early:
            early.wait()


def graph(culprit):
    loss, captured = ones(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(captured):
        compute(0.1)
        dist.all_reduce(loss)
    for number in range(6):
        load_batch("graph", (culprit, number) == (RANK, 5))
        captured.replay()
        loss[0].item()


def pp(culprit):
    for number in range(4):
        load_batch("pp", (culprit, number) == (RANK, 3))
        exchange()


def ddp(culprit):
    layers = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(6))).to(DEVICE)
    model = torch.nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=0.3)
    for number in range(5):
        loss = model(ones(256)).sum()
        load_batch("ddp", (culprit, number) == (RANK, 3))
        loss.backward()
        loss.item()


def subgroup(culprit):
    """Only the next rank waits for the culprit itself. The others wait for that one."""
    chain = [(culprit + offset) % SIZE for offset in range(SIZE)]
    groups = [(pair, dist.new_group(list(pair))) for pair in itertools.pairwise(chain)]
    for number in range(3):
        load_batch("subgroup", (culprit, number) == (RANK, 2))
        for pair, group in groups:
            if RANK in pair:
                step(group)


def kernel(culprit):
    if culprit == RANK:
        begin("kernel")
        compute(3600)


def kernelsync(culprit):
    if culprit == RANK:
        begin("kernelsync")
        compute(3600)
        torch.cuda.synchronize()  # kernelsync


def mismatch(culprit):
    group = spare_group()
    begin("mismatch")
    step(group, functools.partial(dist.broadcast, src=NEXT) if culprit == RANK else dist.all_reduce)


def shape(culprit):
    group = spare_group()
    begin("shape")
    step(group, length=2**23 if culprit == RANK else 2**22)


def shape_goes_on(culprit):
    """One of the ranks whose tensors agree comes out of the call, and waits in the next."""
    group = spare_group()
    begin("shape_goes_on")
    if culprit == NEXT:
        lets_through()
    step(group, length=2**23 if culprit == RANK else 2**22)


def gather(culprit):
    group = spare_group()
    begin("gather")
    tokens = torch.ones(8, 4000 if culprit == RANK else 20, device=DEVICE)
    dist.all_gather([torch.empty_like(tokens) for _ in range(SIZE)], tokens, group)  # gather
    tokens[0, 0].item()


def lone_gather(culprit):
    """One rank gathers FSDP's state, while the others reduce gradients. Both sides block only later."""
    group = spare_group()
    begin("lone_gather")
    part, whole = ones(), ones(1000 * SIZE)
    if culprit == RANK:
        group.allgather_into_tensor_coalesced([whole], [part]).wait()  # lone_gather
    else:
        group._reduce_scatter_base(part, whole).wait()  # the gradients
    part[0].item()


def uneven(culprit):
    """One rank's data ends early."""
    group = spare_group()
    begin("uneven")
    for _ in range(2 if culprit == RANK else 3):
        step(group)
    dist.barrier(group)  # uneven


def lone_save(culprit):
    group = spare_group()
    begin("lone_save")
    if culprit == RANK:
        dist.barrier(group)  # lone_save
    step(group)


def link(culprit):
    begin("link")
    cut_link()


def pplink(culprit):
    for _ in range(3):
        exchange()
    begin("pplink")
    cut_link()
    exchange()


def goes_on(culprit):
    """One victim comes out of its collective, as when the watchdog aborts its communicator, and cleans up."""
    load_batch("goes_on", culprit == RANK)
    if culprit == NEXT:
        dist.all_reduce(ones(), group=main_group, async_op=True)
        dist.destroy_process_group()


def leaves(culprit):
    if culprit == RANK:
        begin("leaves")
        os._exit(0)


def uniqueid(culprit):
    """The others wait in the store for the id of a new communicator, which only rank 0 can make."""
    store().set_timeout(timeout)
    group = dist.new_group(timeout=timeout)
    load_batch("uniqueid", culprit == RANK)
    step(group)


# Healthy cases


def gpu_bound(culprit):
    """The CPU queues every step at once, and then stands on one line while the GPU works through them."""
    begin("gpu_bound")
    for _ in range(int(2 * LONG)):
        compute(0.5)
        dist.all_reduce(ones())


def compile_model():
    """Native code, which keeps a core busy under a stack that does not change."""
    for _ in long_while():
        hashlib.pbkdf2_hmac("sha256", b"model", b"", 1_000_000)  # compile


def compile_all(culprit):
    begin("compile_all")
    compile_model()


def compile_one(culprit):
    if culprit == RANK:
        begin("compile_one")
        compile_model()


def checkpoint(culprit):
    if culprit == RANK:
        begin("checkpoint")
        for _ in long_while():
            torch.save(ones(100_000), "checkpoint")
            time.sleep(0.5)
    dist.barrier()


def upload(culprit):
    hold_descriptors()
    if culprit == RANK:
        with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as bucket:
            threading.Thread(target=swallow, args=[server.accept()[0]], daemon=True).start()
            begin("upload")
            for _ in long_while():
                bucket.sendall(bytes(64 * 1024))
                time.sleep(0.1)


@functools.cache
def hold_descriptors():
    """A rank on a GPU has about as many."""
    return [os.open(os.devnull, os.O_RDONLY) for _ in range(900)]


def swallow(connection):
    with connection:
        while connection.recv(1 << 20):
            pass


def prints(culprit):
    if culprit == RANK:
        begin("prints")
        for number, _ in enumerate(long_while()):
            print(f"tokenized shard {number}", flush=True)
            time.sleep(0.5)


def calls_store(culprit):
    if culprit == RANK:
        begin("calls_store")
        for number, _ in enumerate(long_while()):
            store().set(f"shard {number}", bytes(8192))
            time.sleep(0.1)


def independent(culprit):
    """Each rank works through files of its own. None waits, and none prints."""
    begin("independent")
    for _ in long_while():
        scores = sorted(hash(str(number)) for number in range(10_000))
        torch.save(torch.tensor(scores), f"scores-{RANK}")
        compute(0.05)
        ones()[0].item()


def trains(culprit):
    for number in range(int(10 * LONG)):
        say(f"step {number} in process {os.getpid()} gives {step():.0f}")
        time.sleep(0.1)


def store():
    return dist.distributed_c10d._get_default_store()


def main():
    global main_group
    dist.init_process_group("nccl")
    if timeout:  # The default group keeps its long timeout, since ranks may start far apart.
        step()
        main_group = dist.new_group(timeout=timeout)
    play(globals(), step)
    dist.destroy_process_group()


main_group = None
timeout = datetime.timedelta(seconds=float(os.environ.get("TORCH_TIMEOUT", 0)))
if os.environ.get("RECORD"):
    from torch.distributed.elastic.multiprocessing.errors import record

    main = record(main)
if __name__ == "__main__":
    main()
