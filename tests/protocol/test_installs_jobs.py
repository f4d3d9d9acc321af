"""Installs that speak different protocols, on each way in. tests/agent/setup/test_layout_system.py has --ssh."""

import json
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from multiprocessing.connection import Connection

import pytest

import worker
from support.lab import HELLO, PATIENCE, ROOT
from support.raw import Raw
from tracker_proto import __version__
from tracker_proto import channel as wire
from tracker_proto.installs import Install, mismatch
from tracker_proto.v1 import tracker_pb2 as pb
from worker import bootstrap
from worker._common import install
from worker._common.rpc import grpc

NEWER = """
import tracker_proto.channel, worker._common.install as install
tracker_proto.channel.PROTOCOL, install.__version__, install._PATH = "99", "9.0.0", "/elsewhere"
install._origin = lambda: "/their/checkout"
"""
OURS = f"{__version__} (protocol {wire.PROTOCOL}) in {ROOT}"


def test_the_remedy_installs_the_newer_over_the_older():
    old, new = Install("2", "0.2.0", "/a", "/a b/python", "/old"), Install("10", "1.0", "/b", "/python", "/new one")
    for words in (mismatch("A", old, "B", new), mismatch("B", new, "A", old)):
        assert "run `'/a b/python' -m pip install '/new one'` where A runs" in words


@pytest.mark.parametrize(
    ("noted", "origin"),
    [
        ({"url": "file:///src/a%20b", "dir_info": {}}, "/src/a b"),
        (
            {"url": "https://git.invalid/t", "vcs_info": {"vcs": "git", "commit_id": "c0"}},
            "git+https://git.invalid/t@c0",
        ),
        (None, ""),
    ],
)
def test_the_origin_is_what_pip_has_noted(tmp_path, monkeypatch, noted, origin):
    (folder := tmp_path / "cluster_tracker-0.2.0.dist-info").mkdir()
    (folder / "direct_url.json").write_text(json.dumps(noted))
    monkeypatch.setattr(install, "_PATH", str(tmp_path))
    metadata.MetadataPathFinder().invalidate_caches()
    assert install._origin.__wrapped__() == origin


@pytest.mark.parametrize("way", ["gRPC", "the launcher's socket"])
def test_another_protocol_is_refused_with_both_installs_and_the_remedy(lab, way):
    if way == "gRPC":
        tracker = lab.serve(1)
        said = lab.worker(NEWER + HELLO, env={"TRACKER_CONNECT_TIMEOUT": 0}).ends(1).err
        tracker.expect(r"refused .* \(version\): the caller has cluster-tracker 9.0.0")
    else:
        said = lab.run(1, NEWER + HELLO).ends(1).err
        assert "its launcher has" in said
    for words in ("Rejected (version)", "9.0.0 (protocol 99) in /elsewhere", OURS, "-m pip install /their/checkout`"):
        assert words in said


def test_a_caller_that_sends_no_number_is_an_earlier_release_whatever_its_token(embed):
    with pytest.raises(grpc.RpcError) as caught:
        Raw(embed(1), **{wire.PROTOCOL_KEY: "", wire.TOKEN_KEY: ""}).call("Probe")
    assert dict(caught.value.trailing_metadata())[wire.REFUSAL_KEY] == "version"
    for words in ("0.1.0 (protocol 1)", OURS, f"pip install {ROOT}`"):
        assert words in caught.value.details()


def test_a_child_that_sends_no_number_is_refused_in_the_way_that_it_understands(lab):
    code = "open('ticket', 'w').write(os.environ['TRACKER_SEAT']); print(os.environ['TRACKER_LOCAL']); until('go')"
    job = lab.run(1, code)
    path, ticket = job.expect(r"\] (/\S+members)")[1], (lab.folder / "ticket").read_text()
    with socket.socket(socket.AF_UNIX) as child:
        child.connect(path)
        with Connection(child.detach()) as frames:
            frames.send_bytes(f"Session {ticket}".encode())
            frames.send_bytes(pb.Up(join={"role": "CHILD"}).SerializeToString())
            _, welcome, refused = (frames.poll(PATIENCE) and frames.recv_bytes() for _ in range(3))
    assert pb.Down.FromString(welcome).welcome.instance
    refusal = pb.Down.FromString(refused).refusal
    assert refusal.reason == "version"
    assert all(words in refusal.detail for words in ("0.1.0 (protocol 1) in the packages of", OURS, "-m pip install"))
    lab.touch()
    job.ends()


@pytest.mark.parametrize("is_far", [False, True], ids=["on loopback", "across a network"])
def test_an_earlier_tracker_is_named(monkeypatch, is_far):
    shown = []

    def refuse(requests, call):
        shown.append(dict(call.invocation_metadata()))
        call.set_trailing_metadata(
            [(wire.REFUSAL_KEY, "version" if wire.TOKEN_KEY in shown[-1] else "unauthenticated")]
        )
        call.abort(grpc.StatusCode.FAILED_PRECONDITION, "in its own words")

    methods = dict.fromkeys(["Session", "Probe"], grpc.stream_stream_rpc_method_handler(refuse))
    earlier = grpc.server(ThreadPoolExecutor(2), [grpc.method_handlers_generic_handler(wire.SERVICE, methods)])
    port = earlier.add_insecure_port("127.0.0.1:0")
    earlier.start()
    if is_far:
        monkeypatch.setattr("worker._client.connection.is_loopback", lambda host: False)
    try:
        with pytest.raises(worker.Rejected) as caught:
            bootstrap(f"127.0.0.1:{port}", token="s3cret", connect_timeout=0)
    finally:
        earlier.stop(0).wait(PATIENCE)
    assert caught.value.reason == "version"
    assert all(words in str(caught.value) for words in (OURS, "the tracker has 0.1.0", f"pip install {ROOT}`"))
    assert [wire.TOKEN_KEY in one for one in shown] == [not is_far]


def test_the_command_tells_its_version(lab):
    assert lab.start(sys.executable, "-m", "tracker", "--version").ends().out == f"cluster-tracker {__version__}\n"
