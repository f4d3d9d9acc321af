import os
import sys
from pathlib import Path

import pytest

import support.lab
from support.slurm import slurm as slurm

# Three of these tests share as few as two cores, and beside a job of many ranks one import of torch can take 25 s.
PATIENCE, TIMEOUT = 200, 600


def pytest_collection_modifyitems(items):
    for item in items:
        if Path(__file__).parent in item.path.parents:
            item.add_marker(pytest.mark.timeout(TIMEOUT))


@pytest.fixture(autouse=True)
def more_patience(monkeypatch):
    monkeypatch.setattr(support.lab, "PATIENCE", PATIENCE)


@pytest.fixture(autouse=True)
def tracker_on_path(monkeypatch):
    monkeypatch.setenv("PATH", os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]))
