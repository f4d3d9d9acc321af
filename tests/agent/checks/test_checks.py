"""What a launcher finds out for the pre-flight check: its interfaces, its facts, and whether a dial gets through."""

import asyncio
import contextlib
import socket
import sys
import types
from types import SimpleNamespace

import pytest

from tracker.agent.checks import interfaces, network, preflight, sameness
from tracker.agent.checks.interfaces import Interface
from tracker.agent.checks.reads import Reads
from tracker_proto import limits
from tracker_proto.v1.preflight_pb2 import Dialled, Fact
from worker._probe.readers.base import View
from worker._probe.readers.modules import Modules

LO, ETH0, IB0 = Interface("lo", "127.0.0.1"), Interface("eth0", "10.0.0.1"), Interface("ib0", "10.1.0.1")
DOCKER, BRIDGE = Interface("docker0", "172.17.0.1"), Interface("br-5f", "172.18.0.1")
ETH0_V6, ETH01 = Interface("eth0", "fd00::1"), Interface("eth01", "10.2.0.1")
HERE, SECRET = "127.0.0.1", bytes(range(32))


@pytest.mark.parametrize(
    ("named", "resolved", "chosen"),
    [
        ("", ["10.0.0.1"], [ETH0]),
        ("", ["127.0.1.1", "10.0.0.1"], [Interface("lo", "127.0.1.1")]),
        ("", ["10.9.9.9", "fd00::1"], [ETH0_V6]),
        ("", ["10.9.9.9"], [LO]),
        ("", [], [LO]),
        ("docker0", ["10.0.0.1"], [DOCKER]),
        ("eth0,ib0", [], [ETH0, IB0]),
        ("eth0, ib0", [], [ETH0, Interface(" ib0")]),
        ("eth", [], [Interface("eth")]),
    ],
)
def test_gloos_choice(named, resolved, chosen):
    assert (
        interfaces.choose_as_gloo([LO, DOCKER, ETH0, IB0, ETH0_V6], {"GLOO_SOCKET_IFNAME": named}, resolved) == chosen
    )


@pytest.mark.parametrize(
    ("own", "named", "chosen"),
    [
        ([LO, DOCKER, ETH0, IB0], "", IB0),
        ([LO, DOCKER, ETH0, Interface("ib0", "10.1.0.1", is_running=False)], "", ETH0),
        ([LO, BRIDGE, ETH0], "", BRIDGE),
        ([LO, DOCKER], "", DOCKER),
        ([LO, ETH01, ETH0], "eth0", ETH01),
        ([LO, ETH01, ETH0], "=eth0", ETH0),
        ([LO, DOCKER, ETH0], "^docker", LO),
        ([LO, ETH0, ETH01], "^=lo,eth0", ETH01),
        ([LO, ETH0], "ib", Interface("ib")),
    ],
)
def test_nccls_choice(own, named, chosen):
    assert interfaces.choose_as_nccl(own, {"NCCL_SOCKET_IFNAME": named}) == chosen


def test_nccl_takes_an_interface_that_has_only_a_link_local_address_and_it_is_not_dialled(monkeypatch):
    addresses = {"eth0": (socket.AF_INET, "10.0.0.1"), "ib0": (socket.AF_INET6, "fe80::1%ib0")}
    listed = {name: [SimpleNamespace(family=family, address=address)] for name, (family, address) in addresses.items()}
    monkeypatch.setattr(interfaces.psutil, "net_if_addrs", lambda: listed)
    monkeypatch.setattr(interfaces.psutil, "net_if_stats", lambda: dict.fromkeys(listed, SimpleNamespace(isup=True)))
    monkeypatch.setattr(interfaces, "has_gpus", lambda: True)
    survey = interfaces.survey({"GLOO_SOCKET_IFNAME": "eth0"})
    assert survey.nccl.name == "ib0"
    assert [one.interface for one in preflight._endpoints(survey, is_gloo_ours=False)] == ["eth0"]


def test_nccls_file_gives_what_the_environment_lacks(tmp_path):
    (tmp_path / "conf").write_text("# NCCL_NET=IB\nNCCL_SOCKET_IFNAME==eth0\r\nNCCL_ALGO=Tree\n")
    variables = interfaces.with_nccl_files({"NCCL_CONF_FILE": str(tmp_path / "conf"), "NCCL_ALGO": "Ring"})
    assert [variables.get(f"NCCL_{name}") for name in ("NET", "SOCKET_IFNAME", "ALGO")] == [None, "=eth0", "Ring"]


# ---- Facts ----


@pytest.fixture
def facts_of(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(line, environment=None, **files):
        for name, data in {"train_py": b"pass\n", **files}.items():
            (tmp_path / name.replace("_", ".")).write_bytes(data)
        facts = sameness.before_start(line.split(), "default", environment or {})
        return {"": facts.program} | {fact.name: fact.value for fact in facts.facts if fact.name}

    return read


@pytest.mark.parametrize("option", ["--config c.yaml", "--config=./c.yaml", "config=c.yaml", "@c.yaml", "c.yaml"])
def test_a_named_file_travels_as_a_digest_however_it_was_saved(facts_of, option):
    plain, windows, other = (
        facts_of(f"python train.py {option}", c_yaml=data)
        for data in (b"lr: 1\n", b"\xef\xbb\xbflr: 1\r\n", b"lr: 2\n")
    )
    assert plain == windows != other
    assert len(plain["c.yaml"]) == 16


@pytest.mark.parametrize("argument", ["--stats s.json", "s.json", "--dump=s.yaml", "--scores s.csv"])
def test_a_file_that_may_be_an_output_is_not_compared_before_the_start(facts_of, argument):
    line = f"python train.py {argument}"
    assert facts_of(line, s_json=b"1", s_yaml=b"1", s_csv=b"1") == facts_of("python train.py")
    assert list(sameness.if_read(line.split(), "default")) == [argument.replace("=", " ").split()[-1]]


def test_only_a_file_that_is_read_before_it_is_written_counts_as_read(tmp_path):
    read, written, untouched = paths = [tmp_path / name for name in "abc"]
    for path in paths:
        path.write_text("earlier")
    with contextlib.closing(Reads(map(str, [*paths, tmp_path / "missing"]))) as reads:
        written.write_text("later")
        for path in (read, written, read):
            path.read_text()
        untouched.stat()
        assert (reads.take(), reads.take()) == ([str(read)], [])


def test_what_is_a_hosts_own_or_a_secret_is_left_out(facts_of):
    line = "python train.py --host n1 --node-rank 1 --seed 4 --api-key 1234 --out r.json run.log --data big.bin --in ."
    files = {"r_json": b"{}", "run_log": b"x", "big_bin": bytes(limits.COMPARED_FILE_BYTES + 1)}
    assert facts_of(line, {"NCCL_SOCKET_IFNAME": "eth1", "NCCL_IB_HCA": "mlx5_1"}, **files) == facts_of(
        "python train.py"
    )


@pytest.mark.parametrize("option", ["--passwd", "--db-pass", "--apikey", "--pin", "--api-keys 1", "--opts DB.PASSWORD"])
def test_a_secret_that_is_a_number_is_no_fact(facts_of, option):
    assert facts_of(f"python train.py {option} 483920 https://me:made-up@host/?a=1") == facts_of("python train.py")


def test_a_hosts_share_moment_and_hardware_are_left_out_however_they_are_spelled(facts_of):
    own = "--start 10 --end 20 --pid 7 --run-name 1231 --nodeRank 2 --numWorkers 4 --n-jobs 8 -j 8 --ngpus 4 --mem 16"
    common = "python train.py --lr-end 0.01 --batchSize 32"
    assert facts_of(f"{common} {own} --apiKey 1234") == facts_of(common)
    assert {"--lr-end", "--batchSize"} <= facts_of(common).keys()


def test_numbers_and_nccls_variables_are_compared_by_their_meaning(facts_of):
    first = facts_of("python train.py --lr 1e-3 --bias -1", {"NCCL_ALGO": "ring"})
    assert first == facts_of("python train.py --bias=-1.0 --lr 0.5 --lr=0.001", {"NCCL_ALGO": "Ring"})
    assert (first["--lr"], first["NCCL_ALGO"], first["NCCL_PROTO"]) == ("0.001", "RING", "unset")


@pytest.mark.parametrize(
    ("line", "program"),
    [("python -u ./train.py a.py", "train.py"), ("python -m lab.train a.py", "lab.train"), ("/bin/app -x", "app")],
)
def test_the_program_is_the_script_and_not_its_interpreter(facts_of, line, program):
    assert facts_of(line)[""] == program


def test_loaded_modules_become_versions_and_digests(tmp_path):
    (tmp_path / "site-packages/plain-1.5.dist-info").mkdir(parents=True)
    (tmp_path / "lab").mkdir()
    (tmp_path / "lab/model.py").write_text("pass")
    modules = [
        ("numpy", f"{tmp_path}/site-packages/numpy/__init__.py", "2.1"),
        ("plain", f"{tmp_path}/site-packages/plain.py", ""),
        ("lab.model", f"{tmp_path}/lab/model.py", ""),
    ]
    numpy, plain, model = sameness.once_loaded(["train.py"], "", "", modules).facts
    assert (numpy.value, plain.value, model.kind, model.name) == ("2.1", "1.5", Fact.FILE, "lab/model.py")


def test_the_probe_reports_each_module_once_and_wakes_no_lazy_one(monkeypatch):
    class Lazy(types.ModuleType):
        def __getattribute__(self, name):
            raise AssertionError(f"it was asked for {name}")

    def report():
        reader.report(sample := {})
        return sample.get("loaded", {}).get("modules", [])

    reader, lazy, loading = Modules(View()), Lazy("lazy"), types.ModuleType("loading")
    while report():
        pass
    lazy.__file__, lazy.__version__ = "/lab/lazy.py", "3"
    loading.__file__, loading.__spec__ = "/lab/loading.py", types.SimpleNamespace(_initializing=True)
    with monkeypatch.context() as patch:
        for name, module in {"lazy": lazy, "loading": loading, "blocked": None}.items():
            patch.setitem(sys.modules, name, module)
        first, loading.__spec__ = report(), None
        later = [report(), report()]
    assert [first, *later] == [[("lazy", "/lab/lazy.py", "3")], [("loading", "/lab/loading.py", "")], []]


# ---- Dials ----


def with_listener(work):
    async def run():
        with contextlib.closing(network.DialListener(SECRET)) as listener:
            return await work(listener, await listener.open(HERE))

    return asyncio.run(run())


def test_a_listener_answers_only_its_secret_and_leaves_its_port_free():
    async def work(listener, port):
        outcomes = [await network.call(HERE, port, secret, 30) for secret in (SECRET, bytes(32))]
        listener.close()
        outcomes.append(await network.call(HERE, port, SECRET, 30))
        with socket.socket() as successor:  # Without SO_REUSEADDR, as a script may.
            successor.bind((HERE, port))
        return outcomes

    assert with_listener(work) == [Dialled.REACHED, Dialled.STRANGER, Dialled.REFUSED]


def test_strays_are_bounded_get_nothing_and_keep_no_launcher_out():
    async def work(listener, port):
        strays = [await asyncio.open_connection(HERE, port) for _ in range(limits.CHECK_CALLS + 20)]
        strays[-1][1].write(b"GET / HTTP/1.1\r\nHost: x\r\n\r\n")
        outcome, held = await network.call(HERE, port, SECRET, 30), len(listener.calls)
        listener.close()
        answers = await asyncio.gather(*(reader.read() for reader, _ in strays), return_exceptions=True)
        for _, writer in strays:
            writer.close()
        return (
            outcome,
            held <= limits.CHECK_CALLS,
            [answer for answer in answers if isinstance(answer, bytes) and answer],
        )

    assert with_listener(work) == (Dialled.REACHED, True, [])


def test_a_listener_that_is_only_slow_is_not_known():
    with socket.create_server((HERE, 0)) as frozen:
        assert asyncio.run(network.call(HERE, frozen.getsockname()[1], SECRET, 0.05)) == Dialled.UNKNOWN


def test_an_address_of_the_callers_own_is_never_dialled(monkeypatch):
    monkeypatch.delattr(network, "call")
    dials = (network.dial(host, 1, SECRET, {DOCKER.address}, 30) for host in (DOCKER.address, "127.0.1.1", ""))
    assert [*map(asyncio.run, dials)] == [Dialled.OWN_ADDRESS, Dialled.OWN_ADDRESS, Dialled.NO_ADDRESS]


def test_every_model_of_gpu_on_a_host_is_a_fact(tmp_path, monkeypatch):
    monkeypatch.setattr(sameness, "_DRIVER", str(tmp_path))
    (tmp_path / "version").write_text("NVRM version: NVIDIA UNIX x86_64 Kernel Module  580.65.06  Sun Jul 27 2025\n")
    for bus, model in enumerate(["H100", "A100", "H100"]):
        (folder := tmp_path / f"gpus/0000:0{bus}:00.0").mkdir(parents=True)
        (folder / "information").write_text(f"Model: \t\t NVIDIA {model}\nGPU Excluded:\t No\n")
    facts = {fact.kind: fact.value for fact in sameness.before_start(["true"], "default", {}).facts}
    assert (facts[Fact.DRIVER], facts[Fact.GPU]) == ("580.65.06", "NVIDIA A100 and NVIDIA H100")
