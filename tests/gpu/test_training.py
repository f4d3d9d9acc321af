"""The checks of how GPUs are used. Without a real one, they run on the mock of NVML."""

import re

import pytest

from benchmarks.hang_table import IS_GPU_REAL
from benchmarks.training_table import CASES, WINDOW
from support.nvml import Gpus

# Each of these fills a GPU or needs it idle. `make test-gpu` therefore runs this file alone, after the others.
ON_MOCK = ("leak-1-gpus", "all_on_the_first-2-gpus")  # The others are played as traces.
ON_GPUS = [case for case in CASES if case.gpus and (IS_GPU_REAL or case.id in ON_MOCK)]


@pytest.mark.parametrize("case", ON_GPUS, ids=lambda case: case.id)
def test_a_program_gets_the_warning_that_is_due_and_no_other(lab, run, case):
    variables = {"CUDA_VISIBLE_DEVICES": ",".join(map(str, range(case.gpus))), "PYTHONPATH": None}
    if IS_GPU_REAL:
        import torch

        if torch.cuda.device_count() < case.gpus:
            pytest.skip(f"it needs {case.gpus} GPUs")
        variables = {"CUDA_VISIBLE_DEVICES": variables["CUDA_VISIBLE_DEVICES"]}
    else:
        variables |= Gpus.make(lab.folder / "gpus", case.gpus).variables
    job = run(["-n", case.ranks, "--slow-window", WINDOW], case.script, case.name, **variables).ends()
    assert re.search("the job has finished(.*)", job.err)[1] == f", with 1 warning ({case.kind})" * bool(case.kind)
