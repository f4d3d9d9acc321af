import os
import sys

import pytest

from support.network import Network


@pytest.fixture
def network():
    with Network() as made:
        yield made


@pytest.fixture(autouse=True)
def tracker_on_path(monkeypatch):
    monkeypatch.setenv("PATH", os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]))
