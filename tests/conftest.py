import contextlib
import os
import signal
import sys

import hypothesis
import pytest

import support.lab
from support.lab import Lab
from support.network import Network
from support.slurm import slurm as slurm
from tracker import Tracker
from worker import _process
from worker._common import console

hypothesis.settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=150)
hypothesis.settings.load_profile("seeded")

_SURROUNDINGS = (
    "TRACKER",
    "SLURM",
    "TPU_",
    "OMPI_",
    "PMI",
    "LWS_",
    "MEGASCALE",
    "KUBERNETES",
    "JOB_",
    "TORCHELASTIC",
    "PET_",
    "PBS_",
    "LSB_",
    "LSF_",
    "AWS_BATCH",
    "SM_",
    "XDG_STATE",
    "CUDA_",
)
_REAL_HOME = os.path.expanduser("~")
# Tests of frameworks share as few as two cores, and beside a job of many ranks one import of torch can take 25 s.
_LONG_PATIENCE, _LONG_TIMEOUT = 200, 600


def _is_system(item):
    return item.path.stem.endswith("_system") or item.path.parent.name == "gpu"


def pytest_collection_modifyitems(items):
    for item in filter(_is_system, items):
        item.add_marker(pytest.mark.timeout(_LONG_TIMEOUT))


def pytest_configure():
    """`nohup` and a shell's `&` make these ignored, and the tests' processes would inherit that."""
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="count a skipped test as a failure")
    parser.addoption("--public-grpc", action="store_true", help="run every test with TRACKER_PUBLIC_GRPC")
    parser.addoption("--rewrite", action="store_true", help="rewrite transcripts and generated docs from the code")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--no-skips"):
        report.outcome, report.longrepr = "failed", f"skipped: {report.longrepr[2]}"
    return report


@pytest.fixture(autouse=True)
def clean_surroundings(monkeypatch, tmp_path, request):
    """No scheduler's variables, and a home of the test's own."""
    for name in list(os.environ):
        if name.startswith(_SURROUNDINGS) or name in (
            "RANK",
            "WORLD_SIZE",
            "LOCAL_RANK",
            "NO_COLOR",
            "PYTHONUNBUFFERED",
            "PYTHONDONTWRITEBYTECODE",
            "OMP_NUM_THREADS",
        ):
            monkeypatch.delenv(name)
    if request.config.getoption("--public-grpc"):
        monkeypatch.setenv("TRACKER_PUBLIC_GRPC", "on")
    if _is_system(request.node):
        monkeypatch.setattr(support.lab, "PATIENCE", _LONG_PATIENCE)
        monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    yield
    for group in list(_process.groups):
        group._leave(None, hurried=True)
    console.drain()


@pytest.fixture
def real_home():
    """For pip, whose configuration lives there."""
    return _REAL_HOME


@pytest.fixture
def lab(tmp_path):
    with Lab(tmp_path) as opened:
        yield opened


@pytest.fixture
def network():
    with Network() as made:
        yield made


@pytest.fixture
def embed():
    """Starts a tracker on loopback in this process. Its records collect in `.records`."""
    with contextlib.ExitStack() as trackers:

        def start(size, **options):
            records = []
            tracker = Tracker(size, **{"host": "127.0.0.1", "on_log": records.append, **options})
            trackers.callback(tracker._stop, "by the test", hurry=True)
            tracker.records, tracker.done = records, tracker.run()
            tracker.wait_until_ready()
            return tracker

        yield start
