"""These tests run on real NCCL under `make test-gpu`, and otherwise on the stand-in."""

import sys

import pytest

import support.lab
from benchmarks.hang_table import NCCL_VARIABLES


@pytest.fixture
def run(lab):
    """Starts `tracker run` on one of the benchmarks' scripts. On a machine with a GPU, the product is not installed."""

    def start(flags, script, *words, **variables):
        command = sys.executable, support.lab.ROOT / "benchmarks/scripts" / script, *words
        return lab.start(sys.executable, "-m", "tracker", "run", *flags, "--", *command, env=NCCL_VARIABLES | variables)

    return start
