"""`tracker.launch` in a real notebook's kernel, with PyTorch, and with another Python."""

import re
import sys
from importlib import metadata

import pytest

from support.lab import PATIENCE, ROOT, is_alive


@pytest.fixture
def kernel(lab):
    manager, client = pytest.importorskip("jupyter_client.manager").start_new_kernel(200, cwd=str(lab.folder))
    yield manager, client
    client.stop_channels()
    manager.shutdown_kernel(now=True)


def run_cell(client, code, on_text=lambda text: None):
    """The reply, and what the cell has shown on each stream."""
    shown = {"stdout": "", "stderr": ""}

    def hear(message):
        if message["msg_type"] == "stream":
            shown[message["content"]["name"]] += message["content"]["text"]
            on_text(message["content"]["text"])

    return client.execute_interactive(code, output_hook=hear, timeout=3 * PATIENCE)["content"], shown


def test_in_a_notebook(lab, kernel):
    manager, client = kernel
    defines = """
import dataclasses, os, time, tracker
@dataclasses.dataclass
class Fit:
    rank: int
def train(how):
    print("pid", os.getpid())
    if how == "fails":
        raise KeyError(how)
    time.sleep(1000 * (how == "waits"))
    return Fit(int(os.environ["RANK"]))
"""
    assert run_cell(client, defines)[0]["status"] == "ok"
    reply, shown = run_cell(client, "assert tracker.launch(train, ['works'], n=2) == [Fit(0), Fit(1)]")
    assert (reply["status"], shown["stdout"].count("] pid")) == ("ok", 2)
    assert "the job has finished" in shown["stderr"]

    reply, _ = run_cell(client, "tracker.launch(train, ['fails'])")
    assert (reply["ename"], "raise KeyError(how)" in reply["evalue"]) == ("PeerFailed", True)
    assert "was the direct cause" in "".join(reply["traceback"])

    reply, shown = run_cell(
        client, "tracker.launch(train, ['waits'])", lambda text: "] pid" in text and manager.interrupt_kernel()
    )
    assert reply["ename"] == "KeyboardInterrupt"
    assert not is_alive(int(re.search(r"pid (\d+)", shown["stdout"])[1]))
    assert [one["outcome"] for one in lab.json("ls", "--all")] == ["stopped", "failed", "finished"]
    assert "It came from a notebook" in lab.tracker("report").ends().out


def test_the_example_survives_a_killed_rank_and_returns_its_losses(lab):
    torch = metadata.version("torch")
    example = lab.start(sys.executable, ROOT / "examples/launch_torch.py").ends()
    first, last = map(float, example.expect(r"^60 losses came back, from (\S+) to (\S+)$").groups())
    assert last < first / 1000
    assert [text.split()[1] for _, text in example.messages] == [f"{step}/60" for step in range(10, 61, 10)]
    story = lab.json("report")
    assert [(one["rank"], one["kind"]) for one in story["failures"]] == [(1, "signal")]
    assert story["progress"]["loss"] == last
    assert story["launches"][0]["packages"]["torch"].startswith(torch)


def test_another_python_is_named(lab):
    other = ROOT / f".venv-pythons/{'3.10' if sys.version_info[:2] != (3, 10) else '3.12'}/bin/python"
    if not other.exists():
        pytest.skip("needs make .venv-pythons/ready")
    said = (
        lab.start(sys.executable, "-c", "import tracker; tracker.launch(print)", env={"PYTHON_EXEC": other}).ends(1).err
    )
    assert re.search(rf"PeerFailed: .* this rank has Python 3\.\d+ \({other}\), and the caller has Python 3", said)
