"""What it costs to watch a job.

python -m benchmarks.probe start | step SECONDS | debug TURNS | idle SECONDS [GPUS] | verdict RANKS
"""

import gc
import json
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
import venv
from pathlib import Path

import psutil

from tracker.core import recovery
from tracker.core.model import events
from tracker.core.model.rules import Rules
from tracker_proto.v1 import tracker_pb2 as pb
from worker._watch.state import Sign

RUN = (sys.executable, "-m", "tracker", "run")
_SEATS = 8
# The probe's thread holds the GIL for no longer than it runs, so its CPU time bounds what a step can lose.
_STEPS = """
import sys, threading, time, torch
torch.distributed.init_process_group("gloo")
layer = torch.nn.Linear(256, 256)
(probe,) = set(sys._current_frames()) - {threading.get_ident()}
clocks = lambda: (time.clock_gettime(time.pthread_getcpuclockid(probe)), time.monotonic())
cpu, started = clocks()
while time.monotonic() < started + SECONDS:
    layer(torch.ones(64, 256)).sum().backward()
    torch.distributed.all_reduce(layer.weight.grad)
print("figure", 100 * (clocks()[0] - cpu) / (clocks()[1] - started))
"""
# Steps of pure Python, which any hook or trace would slow most. Each turn is a process with --debug and one without.
_PYTHON_STEPS = """
import time
def step(): return sum(map(lambda number: number % 7, range(2000)))
def timed():
    started = time.thread_time()
    step()
    return time.thread_time() - started
print("figure", min(timed() for _ in range(2000)))
"""


def figures_of(*words: str) -> list[float]:
    output = subprocess.run([*RUN, *words], capture_output=True, text=True, check=True).stdout
    # The rest is torch's warnings.
    return [float(line.split()[-1]) for line in output.splitlines() if "] figure " in line]


def start() -> dict[str, float]:
    """The CPU time of an empty script, with the probe and without, in turns."""
    with tempfile.TemporaryDirectory() as folder:
        # An editable install makes many imports at each start, and a longer path would slow every one of them.
        venv.create(folder, symlinks=True)
        python = f"{folder}/bin/python -c 'import time; print(\"figure\", time.process_time())'"
        times = figures_of("sh", "-c", f"for n in $(seq 20); do {python}; PYTHONPATH= {python}; done")
    return {"seconds": statistics.median(times[0::2]) - statistics.median(times[1::2])}


def step(seconds: str) -> dict[str, float]:
    return {"share": max(figures_of(sys.executable, "-c", _STEPS.replace("SECONDS", seconds)))}


def debug(turns: str) -> dict[str, float]:
    """By how many percent --debug slows a step while nobody debugs."""
    python = shlex.join([sys.executable, "-c", _PYTHON_STEPS])
    times = figures_of("--debug", "sh", "-c", f"for n in $(seq {turns}); do {python}; TRACKER_DEBUGGER= {python}; done")
    return {"share": 100 * (min(times[0::2]) / min(times[1::2]) - 1)}


def mock_gpus(folder: Path, count: int) -> dict[str, str]:
    """The variables under which the real pynvml finds this many, in the tests' mock of NVML."""
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from support.nvml import Gpus

    return Gpus.make(folder, count).variables


def idle(seconds: str, gpus: str = "0") -> dict[str, float]:
    """The share of a core that a launcher takes, with its reading of the machine, while its ranks sleep."""
    os.environ |= mock_gpus(Path("gpus").absolute(), int(gpus)) if int(gpus) else {}
    where = "--address-file=address"
    tracker = subprocess.Popen([*RUN[:-1], "serve", f"-n{_SEATS}", "--host=127.0.0.1", where], stdout=subprocess.PIPE)
    agent = psutil.Popen([*RUN, f"-n{_SEATS}", where, sys.executable, "-c", "import time; print(); time.sleep(600)"])
    for _ in range(_SEATS):
        tracker.stdout.readline()
    time.sleep(2)
    agent.cpu_percent()
    time.sleep(float(seconds))
    share = agent.cpu_percent()
    for process in (tracker, agent):  # Run by hand, it has no measure.py to end them.
        process.terminate()
        process.wait(60)
    return {"share": share}


def verdict(size: str) -> dict[str, float]:
    """The core's time from the launchers' reports until it has named the rank, with every launcher answering."""
    ranks, culprit = int(size), int(size) // 2
    job = recovery.restore(Rules(ranks, ranks, preflight="off"), None, 0)
    wait = pb.Wait(op="all_reduce", group="0", number=10, age=60, members=[{"stop": ranks, "step": 1}])
    reports, ages = {}, {sign.value: 60 for sign in Sign}
    for first in range(0, ranks, _SEATS):
        join = pb.Join(incarnation=str(first), role=pb.Join.LAUNCHER, seats=_SEATS, rank=first)
        job.handle(events.Joined(join, "127.0.0.1"), 0)
        seats = [pb.Activity(seat=seat, ages=ages, wait=wait, pid=1) for seat in range(_SEATS)]
        if culprit in range(first, first + _SEATS):
            seats[culprit - first].ClearField("wait")
        reports[join.incarnation] = seats
    gc.freeze()
    gc.set_threshold(50_000)  # As `tracker serve` does.
    started, now, notices = time.process_time(), 0.0, []
    inbox = [(member, 0) for member in reports]
    while not notices:
        messages = [
            events.Received(member, pb.Up(seen={"request": n, "seats": reports[member]})) for member, n in inbox
        ]
        steps = [job.handle(event, now) for event in (*messages, events.Tick())]
        inbox = [
            (member, send.message.look.request) for step in steps for send in step.sends for member in send.members
        ]
        notices, now = [notice for step in steps for notice in step.notices], now + 0.05
    assert list(notices[0].stall.ranks) == [culprit]
    return {"seconds": time.process_time() - started}


if __name__ == "__main__":
    print(
        json.dumps({one.__name__: one for one in (start, step, debug, idle, verdict)}[sys.argv[1]](*sys.argv[2:])),
        flush=True,
    )
