import importlib.util
import sys

import pytest

from support.lab import ROOT, free_port

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="needs jax")
PSUM = """
import jax, numpy, worker.jax
group = worker.jax.initialize()
assert (jax.process_index(), jax.process_count()) == (group.rank, 3)
if group.rank == int(os.environ.get("FAULTY", -1)): raise KeyError("boom")
total = jax.pmap(lambda x: jax.lax.psum(x, "all"), axis_name="all")(numpy.array([10 ** group.rank]))
log_tracker(total.addressable_shards[0].data.item())
"""


@pytest.fixture(autouse=True)
def only_the_cpu(monkeypatch):
    """Otherwise JAX may look for a TPU's metadata server."""
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")


def test_a_psum_across_processes(lab):
    tracker = lab.serve(3)
    assert [one.wait() for one in lab.workers(3, PSUM)] == [0] * 3
    assert sorted(tracker.ends().messages) == [(rank, "111") for rank in range(3)]


def test_the_example_learns_its_weights(lab):
    job = lab.tracker("run", "-n", 2, sys.executable, ROOT / "examples/train_jax.py").ends()
    assert job.out.count("weights [1. 2. 3.]") == 2


@pytest.mark.parametrize("faulty", [0, 2])
def test_a_rank_that_raises_is_named_and_nobody_hangs(lab, faulty):
    tracker = lab.serve(3)
    assert all(one.wait() for one in lab.workers(3, PSUM, env={"FAULTY": faulty}))
    tracker.ends(1).expect(rf"First failure: rank {faulty} on \S+ KeyError")


@pytest.mark.parametrize("leave", ["sys.exit(3)", "exit(3)", "leave(3)"])
def test_a_rank_that_exits_with_a_status_does_not_wait_for_jaxs_shutdown(lab, leave):
    code = (
        PSUM.replace("group = ", "leave = sys.exit\ngroup = ").replace('raise KeyError("boom")', leave)
        + "try: sys.exit(4)\nexcept SystemExit: pass"
    )
    lab.run(3, code, env={"FAULTY": 1}).ends(3).expect(r"First failure: rank 1 on \S+ exit status 3")
    lab.run(3, code).ends()


def test_a_bare_initialize_in_any_module_fails_with_the_line_to_add(lab):
    lab.plain("import jax; jax.distributed.initialize()", "setting_up.py")
    job = lab.tracker("run", "-n", 2, lab.plain("import setting_up"), env={"TPU_SKIP_MDS_QUERY": 1}).ends(1)
    job.expect(r"^First failure: .*should be defined.* call worker.jax.initialize\(\) in its place")


def test_jax_that_takes_slurms_tasks_for_its_processes_fails_with_the_line_to_add(lab):
    slurm = {"JOB_ID": 1, "STEP_NODELIST": "localhost", "NTASKS": 3, "PROCID": 0, "LOCALID": 0}
    variables = {f"SLURM_{name}": value for name, value in slurm.items()} | {"JAX_COORDINATOR_PORT": free_port()}
    script = lab.plain("""
        import os, jax
        os.environ["SLURM_PROCID"] = str(min(int(os.environ["RANK"]), 1))  # As if ranks 1 and 2 had a second launcher.
        jax.distributed.initialize()
        """)
    job = lab.tracker("run", "-n", 3, script, env=variables).ends(134)
    assert "train.py:4: a bare jax.distributed.initialize()" in job.err
    job.expect(r"SIGABRT. jax.distributed.initialize\(\) cannot learn the ranks; call worker.jax.initialize")
