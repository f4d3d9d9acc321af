"""Writes to facts.json what rank 0 of two can see of NCCL. It runs wherever faulty_nccl.py does."""

import json
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
from faulty_nccl import compute, exchange, launch_holding_gil, ones, step
from staging import RANK

facts = {}


def until(condition):
    while not condition():
        time.sleep(0.02)


def dump(*flags):
    return json.loads(torch._C._distributed_c10d._dump_nccl_trace_json(*flags))


def note(name):
    count = dist.group.WORLD._get_sequence_number_for_group()
    facts[name] = {"count": count, "status": dump(False, False), "all": dump(True, False), "active": dump(True, True)}


def settle():
    """Waits until the watchdog has retired what is over."""
    torch.cuda.synchronize()
    statuses = lambda: dump(False, False)["pg_status"].values()  # noqa: E731
    until(lambda: all(one["last_completed_collective"] == one["last_enqueued_collective"] for one in statuses()))
    until(lambda: all(one["retired"] for one in dump().get("entries", ()) if one["state"] == "completed"))


def watch_the_wait(thread):
    """Lets the other rank come, once the waiting thread has used the CPU for a while."""
    clock = time.pthread_getcpuclockid(thread)
    used = time.clock_gettime(clock)
    until(lambda: time.clock_gettime(clock) > used + 0.3)
    facts["innermost"] = sys._current_frames()[thread].f_code.co_name
    note("waiting")
    Path("come").touch()


def wait_for_a_late_rank():
    if RANK == 0:
        threading.Thread(target=watch_the_wait, args=[threading.get_ident()]).start()
    else:
        until(Path("come").exists)
    step()


def replay_a_graph():
    loss, graph = ones(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        dist.all_reduce(loss)
    note("captured")
    for _ in range(3):
        graph.replay()


def fill_the_queue():
    ticks, is_over = [], threading.Event()
    threading.Thread(target=until, args=[lambda: ticks.append(1) or is_over.is_set()]).start()
    sys.setswitchinterval(600)  # Another thread now runs only if this one gives up the GIL.
    compute(2)
    work = dist.all_reduce(ones(), async_op=True)
    work.wait()
    before = len(ticks)
    for _ in range(5000):
        launch_holding_gil()
    facts["queue"] = {"others_ran": len(ticks) > before, "has_drained": work.is_completed()}
    is_over.set()


dist.init_process_group("nccl")
for stage in (step, wait_for_a_late_rank, exchange, replay_a_graph, fill_the_queue):
    stage()
    settle()
    note(f"after {stage.__name__}")
if RANK == 0:
    Path("facts.json").write_text(json.dumps(facts))
dist.destroy_process_group()
