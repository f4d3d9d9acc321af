"""The probe does no harm. tests/system/test_pythons.py repeats this on every Python."""

import os
import stat

import pytest

from support import harmless
from support.lab import eventually


@pytest.mark.parametrize("name", harmless.SCRIPTS)
def test_a_healthy_script_prints_and_exits_as_it_would_without(lab, name):
    harmless.check(lab, name)


def test_wrong_and_oversized_messages_are_dropped(lab):
    code = r"""
        import json, os, socket, time
        def connect(hello):
            (link := socket.socket(socket.AF_UNIX)).connect(os.environ["TRACKER_AGENT"])
            link.sendall(hello + b"\n")
            return link
        for hello in (b"junk", b"[]", b'{"seat": "0:guess"}', b'{"seat": []}'):
            assert connect(hello).recv(1) == b""
        link = connect(json.dumps(dict(seat=os.environ["TRACKER_SEAT"], pid=1, thread=1, is_helper=False)).encode())
        sound = dict(stack=[], threads=[], wait=None, still=0, standing=0, counts={}, waiting_share=0,
                     has_framework=False, is_leaving=False, raised=None, is_answer=False)
        for key in sound:
            for value in (-1, 1e400, "\ud800", [[0]], {"age": 1, "op": 2, "cause": 3, "peer": -1}, {"a": 2**70}):
                link.sendall(json.dumps({**sound, key: value}).encode() + b"\n")
        link.sendall(b"{" * 100_000 + b"\n" + b'{"a":' * 100_000 + b"\n{" + b"x" * 20_000_000 + b"\n\xff\n")
        link.close()
        print("sent")
        while not os.path.exists("go"): time.sleep(0.02)
        """
    job = lab.run_plain(1, code)
    job.expect("sent$")
    assert "train.py" in lab.ask("stacks").ends().out
    lab.touch()
    assert "Traceback" not in job.ends().err


@pytest.mark.parametrize("is_killed", [False, True])
def test_the_sockets_folder_is_private_and_is_removed(lab, is_killed):
    job = lab.run(1, "print(os.environ['TRACKER_AGENT']); until('go')")
    folder = os.path.dirname(eventually(lambda: job.messages)[0][1])
    assert stat.S_IMODE(os.stat(folder).st_mode) == 0o700
    job.kill() if is_killed else lab.touch()
    eventually(lambda: not os.path.exists(folder))


def test_helpers_cannot_use_up_the_launchers_descriptors(lab):
    code = """
        import multiprocessing, resource, time; resource.setrlimit(resource.RLIMIT_NOFILE, (500, 500))
        for _ in range(60): multiprocessing.get_context("fork").Process(target=time.sleep, args=[600]).start()
        time.sleep(600)
        """
    job = lab.run_plain(2, code, "--hang-warn", 2, prefix=["prlimit", "--nofile=80:500"])
    job.expect("^Stalled: .* at train.py:4")
    assert "Traceback" not in job.err
