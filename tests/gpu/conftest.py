"""These tests run on real NCCL under `make test-gpu`, and otherwise on the stand-in."""

import sys
from pathlib import Path

import pytest

import support.lab
from benchmarks.hang_table import NCCL_VARIABLES

PATIENCE, TIMEOUT = 200, 600


def pytest_collection_modifyitems(items):
    for item in items:
        if Path(__file__).parent in item.path.parents:
            item.add_marker(pytest.mark.timeout(TIMEOUT))


@pytest.fixture
def run(lab, monkeypatch):
    """Starts `tracker run` on one of the benchmarks' scripts. On a machine with a GPU, the product is not installed."""
    monkeypatch.setattr(support.lab, "PATIENCE", PATIENCE)

    def start(flags, script, *words, **variables):
        command = sys.executable, support.lab.ROOT / "benchmarks/scripts" / script, *words
        return lab.start(sys.executable, "-m", "tracker", "run", *flags, "--", *command, env=NCCL_VARIABLES | variables)

    return start
