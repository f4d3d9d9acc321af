"""Who is named when a real framework hangs, in scripts that never import us. benchmarks/hang_table.py has the cases."""

import importlib.util
import os
from pathlib import Path

import pytest

from benchmarks import replay, trace_file
from benchmarks.hang_model import WARN
from benchmarks.hang_player import Options, play
from benchmarks.hang_table import IS_GPU_REAL, JOBS, can_stage
from benchmarks.hangs import select

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch")

# test_traces.py plays the whole table. These show that a live run still gives what the traces hold.
SAMPLE = (
    *("gloo-stalls/gil", "gloo-stalls/stop", "gloo-whole-job/loader", "gloo-garbled", "gloo-old-torch/ring"),
    *("nccl-mismatches/lone_gather", "nccl-off-healthy/upload", "nccl-goes-on", "mpi-mpich"),
    *("frameworks-lightning/sleep", "frameworks-jax-pair", "frameworks-xgboost", "plain-tasks", "plain-spawn"),
)
NCCL_JOBS = [job for job in JOBS if job.suite.startswith(("nccl", "ordinary")) and IS_GPU_REAL]
UNSTAGED = [
    pytest.param(job, id=f"{job.id}/{case.name}", marks=pytest.mark.skip(reason=f"{case.title}: {case.not_on_a_gpu}"))
    for job in NCCL_JOBS
    for case in job.cases
    if not can_stage(case)
]


def check(job, options):
    if job.missing:
        pytest.skip(f"needs {job.missing[0]}")
    wrong = [f"{one.case.name}: {'; '.join(one.mistakes)}\n{one.said}" for one in play(job, options) if one.mistakes]
    assert not wrong, "\n\n".join(wrong)


if IS_GPU_REAL:

    @pytest.mark.parametrize(
        "job", [*(job for job in NCCL_JOBS if any(map(can_stage, job.cases))), *UNSTAGED], ids=lambda job: job.id
    )
    def test_on_nccl(job):
        """`make test-gpu` runs this. Its traces are played on any machine from then on."""
        check(job, Options(traces=Path(os.environ.get("GPU_TRACES", trace_file.FOLDER / "gpu"))))


@pytest.mark.parametrize("job", select(SAMPLE), ids=lambda job: job.id)
def test_a_sample_of_the_table(job):
    check(job, Options())


def test_a_recorded_run_is_played_to_the_verdict_that_it_got(tmp_path):
    """Its program loads no torch. A long import would lengthen the patience, by an amount that each run reads anew."""
    check(*select(["plain-thread"]), Options(traces=tmp_path))
    trace = trace_file.load(*tmp_path.glob(f"*{trace_file.SUFFIX}"))
    stall, *_ = replay.play_case(trace, *trace.spans, hang_warn=WARN).reports()
    assert f"faulty_plain.py:{trace.marks['thread']} in work" in stall.headline


def test_workers_without_a_launcher_are_watched_inside_torch(lab):
    tracker = lab.serve(3, "--hang-warn", 4)
    code = """
        import torch, torch.distributed as dist, worker.torch
        dist.init_process_group("gloo", init_method="tracker://")
        for step in range(9):
            if (dist.get_rank(), step) == (1, 5): time.sleep(600)
            dist.all_reduce(torch.ones(1))
        """
    lab.workers(3, code, env={"GLOO_SOCKET_IFNAME": "lo"})
    tracker.expect(r"^Stalled: rank 1 .*py:10 in <module>: ranks 0, 2 wait for it in all_reduce", 200)


def test_another_threads_collectives_do_not_hide_a_hang(lab):
    code = """
        import threading, time, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        def report(group):
            while True: dist.all_reduce(torch.ones(1), group=group); time.sleep(0.2)
        threading.Thread(target=report, args=[dist.new_group()], daemon=True).start()
        if dist.get_rank() == 1: time.sleep(600)
        dist.all_reduce(torch.ones(1))
        """
    job = lab.run_plain(2, code, "--hang-warn", 4, env={"GLOO_SOCKET_IFNAME": "lo"})
    job.expect("^Stalled: rank 1 .* at train.py:7 .*rank 0 waits for it in all_reduce", 200)
