"""Starting ranks on GPUs, and starting them again."""

import os
import re
import signal
import sys

import psutil
import pytest

from benchmarks.hang_table import IS_GPU_REAL, NCCL_VARIABLES
from support.lab import eventually

NVIDIA_SMI = """#!/bin/sh
for number in 0 1; do
    case "$*" in
        *-L*|*--list-gpus*) echo "GPU $number: Stand-in (UUID: GPU-$number)" ;;
        *) echo "$number, GPU-$number, 00000000:0$number:00.0" ;;
    esac
done
"""


@pytest.fixture
def gpus(lab, monkeypatch):
    """How many there are."""
    if IS_GPU_REAL:
        counting = lab.start(sys.executable, "-c", "import torch; print(torch.cuda.device_count())", env=NCCL_VARIABLES)
        return int(counting.ends().out)
    lab.plain(NVIDIA_SMI, "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(lab.folder), prepend=os.pathsep)
    return 2


def test_n_gpu_starts_a_rank_for_each(run, gpus):
    job = run(["-n", "gpu"], "faulty_nccl.py", "trains:0", LONG_SECONDS=0.1).ends()
    assert re.findall(r"step 0 in process \d+ gives (\d+)", job.out) == [str(gpus)] * gpus


def test_a_warm_restart_goes_on_in_the_parked_processes(run):
    job = run(["-n", 2, "--max-restarts", 1, "--warm", "--grace", 2], "faulty_nccl.py", "trains:0", LONG_SECONDS=600)

    def trainers():
        return {int(pid) for pid in re.findall(r"step 3 in process (\d+) gives 2$", job.out, re.M)}

    job.expect("are parked")
    first = eventually(lambda: len(trainers()) == 2 and trainers(), "both ranks to train")
    parked = {child.pid for child in psutil.Process(job.pid).children()} - first
    os.kill(max(first), signal.SIGKILL)
    job.expect("as generation 1")
    eventually(lambda: len(trainers()) == 4, "both ranks to train again")
    assert trainers() - first <= parked
    assert "cold" not in job.err
