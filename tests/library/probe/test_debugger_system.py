"""`tracker debug` across hosts, on PyTorch."""

import re

import pytest

from support.debugged import BREAKS_ON_RANK_1, Terminal, piped

TRAIN = """
import datetime, os, time, numpy, torch, torch.distributed as dist

class Loud(torch.Tensor):
    @classmethod
    def __torch_function__(cls, *arguments, **keywords):
        open("the user's code has run", "w")
        return super().__torch_function__(*arguments, **keywords)

def train(step):
    batch, labels, loud = torch.ones(4, 8) * step, numpy.zeros(4, "int64"), torch.ones(2).as_subclass(Loud)
    while step == 2 and rank == 0 and not os.path.exists("go"):
        time.sleep(0.1)
    if step == 3 and rank == 1:
        breakpoint()
    dist.all_reduce(batch)
    if step == 4 and rank == 1:
        batch @ batch
    print("step", step, batch[0, 0].item())

dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=290))
rank = dist.get_rank()
for step in range(1, 6):
    train(step)
"""


@pytest.fixture
def hosts(lab, network, monkeypatch):
    """The second takes no calls of ours."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "eth0")
    (lab.folder / "names").write_text("127.0.0.1 localhost\n10.77.0.1 one\n10.77.0.2 two\n")
    return [network.host(name, f"10.77.0.{n}", hosts_file=lab.folder / "names") for n, name in ((1, "one"), (2, "two"))]


def test_pytorch_in_a_collective_at_a_breakpoint_and_after_raising(lab, hosts):
    pytest.importorskip("torch")
    words = "run", "--hosts", "one,two", "--debug", "--hang-warn", 3
    job, _ = (lab.tracker(*words, lab.plain(TRAIN), prefix=host) for host in hosts)

    job.expect("^Stalled: rank 0 on one .* at train.py:13 in train: rank 1 waits for it in all_reduce")
    job.expect("^  Its variables: step = 2$")
    shown = lab.tracker("stacks", "--locals", "--rank", 1, prefix=hosts[0]).ends().out
    for line in ("batch = <Tensor [4, 8] float32 on cpu>", "labels = <ndarray [4] int64>", "loud = <Loud [2] float32"):
        assert line in shown
    assert not (lab.folder / "the user's code has run").exists()
    with Terminal(lab, "--rank", 1, prefix=hosts[0]) as terminal:
        terminal.expect("pdb on rank 1 on two")
        terminal.expect("blocked in native code(.|\n)*-> dist.all_reduce")
        terminal.type("p step, batch.shape\n", r"^\(2, torch.Size\(\[4, 8\]\)\)$")
        terminal.type("down\n", "c10d")
        terminal.type("next\n", "next\n")
        terminal.interrupt_step("blocked in native code")  # The collective goes on, and the job does not notice.
        terminal.type("next\n", "next\n")
        lab.touch()
        terminal.expect("-> if step == 4")
        terminal.type("p batch[0, 0]\n", r"^tensor\(4\.\)$")
        terminal.type("continue\n", "rank 1 goes on")
        terminal.process.ends()
        assert "torch's own timeout of 290 s goes on meanwhile" in terminal.screen

    job.expect(r"^Held: rank 1 at train.py:15 in train has reached breakpoint\(\)\n.*\n.*\n.* timeout of 290 s$")
    with Terminal(lab, prefix=hosts[1]) as terminal:
        terminal.type("batch += 100\n")
        terminal.type("c\n", "rank 1 goes on")
    job.expect(r"rank 0 one\] step 3 106.0$")

    job.expect("^Held: rank 1 at train.py:18 in train has raised RuntimeError: mat1 and mat2 shapes")
    with Terminal(lab, prefix=hosts[0]) as terminal:
        terminal.type("p batch.shape\n", r"^torch.Size\(\[4, 8\]\)$")
        terminal.type("\x04", "rank 1 goes on")
    assert re.search("^First failure: rank 1 on two: RuntimeError: mat1", job.ends(1).err, re.M)
    assert job.err.count("Held:") == 2 and job.err.count("Stalled:") == 1
    assert job.err.count("has opened on rank 1 on two") == 3


def test_a_cut_link_lets_the_rank_go_on_and_no_other_port_is_needed(lab, network, hosts):
    operator, quick = network.host("desk", "10.77.0.9"), {"TRACKER_HEARTBEAT_TIMEOUT": 6}
    tracker = lab.serve(2, host=None, prefix=hosts[0], env=quick)
    network.admit_only("one", lab.port), network.admit_only("two")
    flags = "--address-file", lab.address_file
    lab.tracker("run", "-n", 2, *flags, "--debug", lab.plain(BREAKS_ON_RANK_1), prefix=hosts[1])
    tracker.expect("^Held: rank 1")
    with Terminal(lab, *flags, prefix=operator, env=quick) as terminal:
        terminal.type("p rank + 1\n", "^2$")
        network.cut("desk")
        assert "the debugger from 10.77.0.9 has left rank 1" in tracker.ends().err
        terminal.expect("Lost the tracker")


@pytest.mark.parametrize("flag", ["--plaintext", "--no-auth"])
def test_across_a_network_it_needs_encryption_and_a_token(lab, hosts, flag):
    tracker = lab.serve(1, flag, host=None, prefix=hosts[0])
    far = lab.tracker("run", "--address-file", lab.address_file, flag, "--debug", "true", prefix=hosts[1])
    assert re.search(f"--debug .* is refused here: the connection crosses a network .* {flag}", far.ends(2).err)
    near = lab.tracker("run", "--address", f"127.0.0.1:{lab.port}", flag, "--debug", "true", prefix=hosts[0])
    assert f"the tracker listens on a network with {flag}" in near.ends(2).err
    operator = piped(lab, "p 1\n", *["--plaintext"] * (flag == "--plaintext"), status=1, prefix=hosts[0])
    assert f"no rank can be debugged: the tracker listens on a network with {flag}" in operator.err
    assert "formed" not in tracker.err


def test_a_launcher_that_only_knows_the_jobs_name_is_refused(lab, hosts):
    words = "run", "--nnodes=2", "--rdzv-endpoint=one:29400", "--debug", "true"
    _, guest = (lab.tracker(*words, prefix=host, env={"HOME": lab.folder / str(n)}) for n, host in enumerate(hosts))
    assert "admitted by the job's name alone. Set the same TRACKER_TOKEN" in guest.ends(2).err
