"""What the launcher reads of a GPU, and says of its failures. Without one, the real pynvml reads a mock of NVML."""

import re
import sys
from pathlib import Path

import pytest

import support.lab
from benchmarks.hang_table import IS_GPU_REAL, NCCL_VARIABLES
from support.lab import eventually
from support.nvml import Gpus

SCRIPT = Path(__file__).with_name("gpu_faults.py")


@pytest.fixture
def machine(lab, monkeypatch):
    """Gives the variables of a machine with one GPU."""
    monkeypatch.setattr(support.lab, "PATIENCE", 200)
    if IS_GPU_REAL:
        first = NCCL_VARIABLES.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        return lambda name="": NCCL_VARIABLES | {"CUDA_VISIBLE_DEVICES": first, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    return lambda name="gpus": NCCL_VARIABLES | Gpus.make(lab.folder / name, 1).variables


def tracker(lab, *words, **options):
    return lab.start(sys.executable, "-m", "tracker", *words, **options)


def play(lab, case, variables):
    """Returns the GPU's status from before the failure, and the failure."""
    where = "--serve", "--host", "127.0.0.1", "--address-file", lab.address_file, "--linger", 600
    tracker(lab, "run", *where, "--", sys.executable, SCRIPT, case, env=variables).expect("ready")

    def listed():
        gpus = [gpu for host in lab.status()["hosts"] for gpu in host["gpus"]]
        return [gpu for gpu in gpus if gpu["ranks"] or IS_GPU_REAL]  # In a container, the driver's ids are not ours.

    (gpu,) = eventually(listed, "the GPU to be read")
    lab.touch()
    return gpu, eventually(lambda: lab.status()["failure"], "the failure")


def test_running_out_names_the_gpu_and_whoever_else_holds_it(lab, machine):
    variables = machine()
    lab.start(sys.executable, SCRIPT, "holds", env=variables).expect("ready")
    gpu, failure = play(lab, "too_much", variables)
    assert gpu["uuid"].startswith("GPU-") and 0 < gpu["memory_used"] < gpu["memory_total"]
    assert (failure["kind"], failure["counts_against_host"]) == ("gpu_out_of_memory", True)
    assert re.match(
        rf"out of GPU memory on GPU {gpu['index']} \({gpu['uuid']}\): .*process \d+ held .*CUDA out of memory",
        failure["cause"],
    )


def test_an_error_of_the_programs_is_no_fault_of_the_gpu(lab, machine):
    gpu, failure = play(lab, "index_past_the_end", machine())
    assert (failure["kind"], gpu["fault"]) == ("exception", None)
    assert "device-side assert" in failure["cause"]
    assert IS_GPU_REAL or "Xid 43, which usually means a bug in the program" in failure["cause"]


@pytest.mark.skipif(IS_GPU_REAL, reason="an ECC error cannot be staged on a real GPU")
def test_an_ecc_error_in_the_watchdog_leaves_its_host_out_at_once(lab, machine):
    job = lab.serve(2, "--min-workers", 1, "--max-restarts", 3)
    for number in (1, 2):
        where = "--address-file", lab.address_file, "--advertise", f"127.0.0.{number}"
        variables = machine(f"gpus{number}") | {"TRACKER_TASK_ID": number}
        bad = tracker(lab, "run", *where, "--", sys.executable, SCRIPT, "ecc", env=variables)
    eventually(lambda: sum(bool(gpu["ranks"]) for host in lab.status()["hosts"] for gpu in host["gpus"]) == 2)
    lab.touch()
    assert "127.0.0.2 is left out of this job, because it has a faulty GPU" in bad.ends(1).err
    job.expect(
        r"^First failure: rank 1 on 127.0.0.2: GPU fault on GPU 0 \(GPU-0abc\): 1 uncorrectable ECC error\. .*"
        "killed by SIGABRT: CUDA error: uncorrectable ECC error encountered"
    )
    assert (lab.status()["restarts"], lab.status()["failure"]["kind"]) == (1, "gpu_fault")
