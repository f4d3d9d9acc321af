"""Who is named when a real framework hangs, in scripts that never import us."""

import importlib.util
import re
import sys

import pytest

from benchmarks import hangs
from support.lab import HOST, ROOT

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch")


def run_faulty(lab, size, case, *flags, **variables):
    command = sys.executable, hangs.SCRIPT, case
    return lab.tracker("run", "-n", size, *flags, *command, env={"GLOO_SOCKET_IFNAME": "lo", **variables})


def test_each_stall_is_pinned_on_its_rank_and_line():
    verdicts = hangs.stalls("tracker", [(case, number % 4) for number, case in enumerate(hangs.STALLS)])
    assert [verdict.text for verdict in verdicts if not verdict.is_right] == []


@pytest.mark.parametrize("case", hangs.ENDINGS)
def test_each_fault_that_cannot_heal_is_pinned_on_its_rank(case):
    verdict = hangs.ending("tracker", case, 2)
    assert verdict.is_right, verdict.text


def test_healthy_waits_are_not_killed():
    assert hangs.survives(list(hangs.HEALTHY), 0)


def test_the_rank_that_made_torch_time_out_is_the_cause(lab):
    job = run_faulty(lab, 2, "lock:1", TORCH_TIMEOUT=15).ends(1, 200)
    assert re.search(
        rf"^First failure: rank 1 on {HOST}: hung .*faulty_torch.py:{hangs.line_of('lock')} in", job.err, re.M
    )
    assert "rank 0: RuntimeError: Timed out waiting" in job.err


def test_a_rank_that_waits_for_its_data_loader_shows_the_loaders_stack(lab):
    job = run_faulty(lab, 2, "loader:1", "--hang-timeout", 4).ends(1, 200)
    assert re.search(
        rf"rank 1 on {HOST}: hung(.*\n)+  One of its processes:\n.*line {hangs.line_of('in the loader')},", job.err
    )


def test_a_straggler_is_reported_once(lab):
    job = run_faulty(lab, 3, "slow_rank:1", LONG_SECONDS=70).ends(0, 300)
    assert re.findall(r"^(?:Straggler|Stalled): rank \d", job.err, re.M) == ["Straggler: rank 1"]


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


@pytest.mark.parametrize("framework", ["trainer", "lightning", "jax", "xgboost"])
def test_a_stuck_rank_is_named_under(lab, framework):
    script = ROOT / f"benchmarks/scripts/stuck_{framework}.py"
    line = next(number for number, text in enumerate(script.read_text().splitlines(), 1) if text.endswith("# stuck"))
    variables = {"GLOO_SOCKET_IFNAME": "lo", "JAX_PLATFORMS": "cpu", "HF_HUB_OFFLINE": 1}
    job = lab.tracker("run", "-n", 3, "--hang-timeout", 6, sys.executable, script, env=variables).ends(1, 350)
    assert re.search(rf"^First failure: rank 1 on {HOST}: hung for \d+ s at \S+{script.name}:{line} in ", job.err, re.M)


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
