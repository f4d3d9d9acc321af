"""Hangs and blame in scripts that never import us, and in bare workers."""

import re
import signal
import sys

import pytest

from support.lab import HOST, eventually

# Rank 2 is stuck on line 6, and the others wait for it on line 8 in a way that we do not know.
STUCK = """\
import ctypes, os, signal, threading, time
def load():
    print("stuck", os.getpid())
    os.environ.get("FAULT") == "stop" and signal.pthread_kill(threading.get_ident(), signal.SIGSTOP)
    os.environ.get("FAULT") == "gil" and ctypes.PyDLL(None).sleep(600)
    time.sleep(600)  # hf_secret
def reduce():
    threading.Event().wait()
for step in range(1, 30): print(f"step {step}/99 loss 0.5"); time.sleep(0.1)
load() if os.environ["RANK"] == "2" else reduce()
"""
NO_SPY = "from tracker import cli; from tracker.agent.watch import py_spy; py_spy.program = lambda: None; cli.main()"


def test_a_stuck_rank_is_named_everywhere_and_nothing_is_killed(lab):
    job = lab.run_plain(4, STUCK, "--hang-warn", 2, "--log-pipeline", r"redact('hf_\w+')")
    pid = int(job.expect(r"stuck (\d+)")[1])
    job.expect(rf"^Stalled: rank 2 on {HOST} for \d+ s at train.py:6 in load: it is probably .* ranks 0-1, 3 stand at")
    status = lab.status()
    assert (status["stall"]["ranks"], status["stall"]["where"]) == ([2], "train.py:6 in load")
    assert (status["phase"], status["stall"]["seconds"] >= 2, status["workers"][2]["pid"]) == ("running", True, pid)
    assert "Stalled: rank 2" in lab.ask("status").ends().out
    odd, alike = lab.ask("stacks").ends().out.strip().split("\n\n")
    assert odd.splitlines()[:3] == [
        "rank 2:",
        f'  File "{lab.folder}/train.py", line 6, in load',
        "    time.sleep(600)  # [redacted]",
    ]
    assert alike.startswith("ranks 0-1, 3:\n")
    assert (job.err.count("Stalled"), "hf_secret" in job.err) == (1, False)


@pytest.mark.parametrize(
    ("fault", "has_spy", "flags", "words"),
    [
        ("stop", True, (), "train.py:4 in load: it is stopped"),
        ("stop", True, ("--no-probe",), "train.py:4 in load: it is stopped"),
        ("stop", False, (), ": it is stopped"),
        ("gil", True, (), "train.py:5 in load"),
        ("gil", False, (), "train.py:5 in load"),
        ("sleep", True, ("--no-probe",), "train.py:6 in load"),
    ],
)
def test_a_process_that_cannot_speak_is_read_from_outside(lab, fault, has_spy, flags, words):
    command = ("-m", "tracker") if has_spy else ("-c", NO_SPY)
    script = sys.executable, lab.plain(STUCK)
    job = lab.start(sys.executable, *command, "run", "-n", 3, "--hang-warn", 4, *flags, *script, env={"FAULT": fault})
    assert words in job.expect("^Stalled: rank 2 .*")[0]


def test_an_idle_job_gets_a_note_which_is_no_stall_and_notifies_nobody(lab):
    code = "import os, time\nwhile not os.path.exists('done'): time.sleep(0.1)"
    job = lab.run_plain(1, code, "--hang-warn", 5, "--hang-timeout", 100, "--notify-command", "cat >> notified")
    job.expect(r"^Waiting: rank 0 .* at train.py:2 in <module>: it is idle there. If .* ends it in \d+ s")
    status = lab.status()
    assert (status["stall"], status["note"]["where"]) == (None, "train.py:2 in <module>")
    assert 100 < status["note"]["killed_in_seconds"] < 1000
    assert "Waiting: rank 0" in lab.ask("status").ends().out
    (lab.folder / "done").touch()
    assert "Stalled" not in job.ends().err
    notified = (lab.folder / "notified").read_text()
    assert notified and "Waiting" not in notified


def test_a_stopped_process_that_is_no_python_is_named_and_its_return_is_told(lab):
    job = lab.tracker("run", "--hang-warn", 1, "sh", "-c", "echo $$; kill -STOP $$; sleep 600")
    job.expect(f"^Stalled: rank 0 on {HOST} .*stopped by a signal")
    lab.start("kill", "-CONT", job.messages[0][1]).ends()
    job.expect("the job is moving again")


def test_a_hang_timeout_fails_the_job_with_the_stack_and_restarts_apply(lab):
    code = """
        with bootstrap() as group:
            group.barrier()
            if (group.rank, group.generation) == (1, 0): time.sleep(600)
            group.barrier("step")
        """
    job = lab.run(3, code, "--hang-timeout", 2, "--max-restarts", 1).ends()
    assert re.search(
        r"^First failure: rank 1 on \S+ hung .* ranks 0, 2 wait for it in barrier 'step'\n  File", job.err, re.M
    )
    assert "    if (group.rank, group.generation) == (1, 0): time.sleep(600)\n" in job.err


@pytest.mark.parametrize("wait", ["group.barrier()", "group.store.get('key')"])
@pytest.mark.parametrize("fault", ["time.sleep(600)", "__import__('ctypes').PyDLL(None).sleep(600)"])
def test_workers_without_a_launcher_are_watched_too(lab, wait, fault):
    tracker = lab.serve(3, "--hang-warn", 2)
    lab.workers(3, f"group = bootstrap()\nif group.rank == 1: {fault}\n{wait}")
    said = tracker.expect(r"^Stalled: rank 1 .*ranks? [02].* for it in (barrier|the store)")[0]
    assert "ctypes" in fault or ".py:7 in <module>" in said


def test_a_thread_that_waits_for_a_key_is_no_stall(lab):
    code = """
        import threading
        with bootstrap() as group:
            threading.Thread(target=group.store.get, args=["stop"], daemon=True).start()
            for step in range(12): time.sleep(0.4); group.barrier()
            group.store.set("stop", "")
        """
    assert "Stalled" not in lab.run(2, code, "--hang-warn", 3).ends().err


def test_a_job_that_was_suspended_as_a_whole_is_not_stalled(lab):
    job = lab.run_plain(
        2, "import os, time\nfor n in range(40): print('pid', os.getpid()); time.sleep(0.1)", "--hang-warn", 3
    )
    pids = eventually(lambda: len(found := set(re.findall(r"pid (\d+)", job.out))) == 2 and found)
    lab.start("sh", "-c", 'kill -STOP "$@"; sleep 5; kill -CONT "$@"', "-", job.pid, *pids).ends()
    assert "Stalled" not in job.ends().err


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_rank_that_waits_for_its_own_process_shows_that_stack_too(lab, method):
    code = f"""
        import multiprocessing, time
        def read_shard(): print("stuck"); time.sleep(600)
        if __name__ == "__main__":
            (loader := multiprocessing.get_context("{method}").Process(target=read_shard)).start()
            loader.join()
        """
    lab.run_plain(1, code).expect("stuck")
    assert re.search(r"loader.join\(\)\n(.*\n)*  One of its processes:\n.*in read_shard", lab.ask("stacks").ends().out)


@pytest.mark.parametrize("wrapper", [(), ("sh", "-c", '"$@"; exit $?', "-")], ids=["direct", "behind sh"])
def test_the_cause_is_the_real_exception_or_the_stack_of_a_crash(lab, wrapper):
    raising = lab.plain("try: {}['handled']\nexcept KeyError: pass\nraise ValueError('bad shard')")
    job = lab.tracker("run", *wrapper, sys.executable, raising).ends(1)
    assert f"First failure: rank 0 on {HOST}: ValueError: bad shard\n  At train.py:3 in <module>." in job.err
    assert (job.err.count('train.py", line 3'), "handled" in job.err) == (1, False)
    crashing = lab.plain("import ctypes\ndef decode(): ctypes.string_at(0)\ndecode()", "crash.py")
    job = lab.tracker("run", *wrapper, sys.executable, crashing).ends(139)
    assert re.search(r'Segmentation fault\n(.*\n)+.*crash.py", line 2 in decode', job.err)
    assert "reporter.py" not in job.err


def test_an_exception_that_a_wrapper_survives_fails_nothing(lab):
    lab.tracker("run", "sh", "-c", f"{sys.executable} -c '1 / 0'; sleep 1.5").ends()


def test_a_failure_dates_from_its_raise_and_the_living_are_looked_at(lab):
    code = """
        import os, time
        def wait_for(name):
            while not os.path.exists(name): time.sleep(0.02)
        rank = int(os.environ["RANK"])
        open(f"up{rank}", "w")
        for other in range(3): wait_for(f"up{other}")
        if rank == 0: wait_for("closed"); time.sleep(1); raise ConnectionResetError("by peer")
        if rank == 1: time.sleep(600)
        try: raise ValueError("bad shard")
        finally: open("closed", "w"); time.sleep(3)
        """
    job = lab.run_plain(3, code, "--linger", "forever")
    job.expect(r"^First failure: rank 2 on \S+ ValueError: bad shard\n(.*\n)+  The others:\n    rank 1: at train.py:9")
    assert 'train.py", line 9' in lab.ask("stacks", "--rank", 1).ends().out
    job.signal(signal.SIGTERM)


def test_a_rank_that_leaves_before_a_collective_is_the_cause(lab):
    tracker = lab.serve(2)
    lab.workers(2, "with bootstrap() as group:\n    if group.rank == 0: group.barrier()")
    assert f"First failure: rank 1 on {HOST}: left early, with status 0, while rank 0" in tracker.ends(1).err


def test_a_loop_that_prints_between_waits_for_a_device_is_not_stalled(lab):
    code = """
        import linecache, sys, time, types
        sys.modules["jax"], result = sys, types.SimpleNamespace(block_until_ready=time.sleep)
        for step in range(14): result.block_until_ready(0.5); print(step)
        """
    assert "Stalled" not in lab.run_plain(1, code, "--hang-timeout", 3, "--hang-warn", 3).ends().err
