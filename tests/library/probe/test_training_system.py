"""The probe's side of the checks, on real torch. tests/core/training has a recorded run for each rule."""

import re
import sys

import pytest

from support.lab import ROOT

PYTHONS = {"torch": sys.executable, "torch 2.5": ROOT / ".venv-old-torch/bin/python"}
WRONG = ROOT / "benchmarks/scripts/wrong_torch.py"


@pytest.mark.parametrize("python", PYTHONS.values(), ids=PYTHONS)
def test_training_is_the_same_with_and_without_us(lab, python):
    script = ROOT / "tests/support/scripts/trains_alike.py"
    plain = lab.start(python, script).ends()
    ours = lab.tracker("run", "--", python, script).ends()
    assert [line for _, line in ours.messages if line] == list(filter(None, plain.out.splitlines()))
    assert "alive [False, False, False, False, False]" in plain.out
    assert len(ours.complaints) == len(plain.err.splitlines()) and "stopped reading" not in ours.err
    assert "with 1 warning (same_order)" in ours.err  # So the hooks were at work.


def test_on_the_oldest_torch_each_of_several_faults_is_named(lab):
    job = lab.tracker("run", "-n", 2, "--slow-window", 3, "--", PYTHONS["torch 2.5"], WRONG, "three_faults")
    kinds = re.search(r"has finished, with \d warnings \((.*)\)", job.ends().err)[1].split(", ")
    assert {"unsynced", "same_order"} <= set(kinds) <= {"unsynced", "same_order", "input_bound"}


def test_batches_are_compared_across_launchers_and_the_job_is_stopped(lab):
    tracker = lab.serve(2, "--slow-window", 2, "--stop-on", "same_data")
    launchers = [
        lab.tracker("run", "--address-file", lab.address_file, WRONG, "no_sampler", env={"STEPS": 10**6})
        for _ in range(2)
    ]
    for process in (tracker, *launchers):
        assert "Failed: --stop-on same_data ends the job, because ranks 0-1 repeat" in process.ends(1).err
