import os
import sys

import pytest


@pytest.fixture(autouse=True)
def tracker_on_path(monkeypatch):
    monkeypatch.setenv("PATH", os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]))
