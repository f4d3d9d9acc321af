import importlib.util
import sys

import pytest

from support.lab import ROOT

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
