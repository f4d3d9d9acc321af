"""The probe does no harm. tests/library/probe/test_pythons_system.py repeats this on every Python."""

import os
import re
import stat
import sys

import pytest

from support import harmless, probed
from support.lab import HOST, eventually


@pytest.mark.parametrize("name", harmless.SCRIPTS)
def test_a_script_prints_writes_and_exits_as_under_plain_python(lab, name):
    harmless.check(lab, name)


@pytest.mark.parametrize("name", probed.ENDINGS)
def test_a_script_is_said_to_end_only_when_it_does(lab, name):
    probed.check_ending(lab, name)


@pytest.mark.parametrize(
    "close",
    [
        "os.closerange(3, 64)",
        "ctypes.CDLL(None).close(63)\nwhile len(os.listdir('/proc/self/task')) > 1: time.sleep(0.02)",
    ],
    ids=["from Python", "natively"],
)
def test_no_dump_reaches_a_file_that_gets_the_probes_descriptor(lab, close):
    code = f"""import ctypes, os, signal, time\nassert os.path.exists("/proc/self/fd/63")\n{close}
while os.open("data", os.O_CREAT | os.O_WRONLY) < 63: pass
signal.raise_signal(signal.SIGURG)
ctypes.string_at(0)"""
    with probed.Probed(lab, code, prefix=["prlimit", "--nofile=64", "--core=0"]) as script:
        script.process.ends(-11)
    assert (lab.folder / "data").read_text() == ""


def test_a_script_that_handles_sigurg_is_not_sent_it(lab):
    code = """
        import signal, time
        signal.signal(signal.SIGURG, print)
        print("handles", flush=True)
        time.sleep(600)
        """
    with probed.Probed(lab, "import time; time.sleep(600)") as script:
        assert script.ask()["takes_signal"]
    with probed.Probed(lab, code) as script:
        script.process.expect("handles")
        assert not script.ask()["takes_signal"]


def test_a_rank_whose_work_runs_in_a_second_thread_is_not_blamed_for_a_peers_death(lab):
    code = """
        import os, threading, time
        def work():
            print("works", os.getpid())
            while not os.path.exists("go"): time.sleep(0.02)
            if os.environ["RANK"] == "1": os.kill(os.getpid(), 9)
            os._exit(1)
        threading.Thread(target=work).start()
        """
    job = lab.run_plain(2, code, "--hang-warn", 2)
    job.expect("^Waiting")  # By now the launcher has long seen that both main threads have ended.
    lab.touch()
    assert f"First failure: rank 1 on {HOST}: killed by SIGKILL" in job.ends(137).err


def test_the_launcher_says_once_which_reader_has_stopped_and_the_others_go_on(lab):
    code = """
        import sys, time, types
        sys.modules["torch.distributed.distributed_c10d"] = types.SimpleNamespace(_world="of another version")
        time.sleep(600)
        """
    job = lab.run_plain(2, code)
    job.expect("stopped reading torch's counts of collectives, after AttributeError at torch_groups.py")
    assert re.search(r'ranks 0-1:\n.*train.py", line 4', lab.ask("stacks").ends().out)
    assert job.err.count("stopped reading torch's flight recorder") == 1


@pytest.mark.parametrize("flags", [(), ("--no-probe",)])
def test_a_new_user_namespace_needs_a_fork_or_no_probe(lab, flags):
    if lab.start("unshare", "--user", "true").wait():
        pytest.skip("needs user namespaces")
    fork = "" if flags else "if os.fork(): exit(bool(os.wait()[1]))"
    code = f"import ctypes, os\n{fork}\nassert ctypes.CDLL(None).unshare(0x10000000) == 0"
    lab.tracker("run", *flags, sys.executable, lab.plain(code)).ends()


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
        sound = dict(stack=[], threads=[], wait=None, still=0, standing=0, counts={}, glances=[], loop=None,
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
    job.expect("^Waiting: .* at train.py:4")
    assert "Traceback" not in job.err
