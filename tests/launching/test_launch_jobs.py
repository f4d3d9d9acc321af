"""`tracker.launch`. Its callers are scripts with no `__main__` guard, whose assertions are part of each test."""

import os
import signal
import sys
import tempfile

import pytest

from support.lab import eventually, is_alive

PRELUDE = """\
import os, signal, sys, threading, time
import tracker
def rank():
    return int(os.environ["RANK"])
def until(name):
    while not os.path.exists(name): time.sleep(0.02)
def raised(*arguments, **keywords):
    try:
        tracker.launch(*arguments, **keywords)
    except Exception as error:
        return error
"""
WAITS = """
def wait():
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        print("pid", os.getpid(), "of", os.getppid())
        until("go")
    except KeyboardInterrupt:
        print("saving")
        until("saved")
        print("saved")
"""


@pytest.fixture
def temporary():
    """A short path, or the launcher would not use it for its sockets."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        yield folder


@pytest.fixture
def call(lab, temporary):
    def start(code, env=()):
        script = lab.plain(PRELUDE + lab.plain(code).read_text(), "caller.py")
        return lab.start(sys.executable, script, env={"TMPDIR": temporary, **dict(env)})

    return start


def test_results_come_back_in_rank_order_from_the_last_generation(lab, call, temporary):
    lab.plain("OFFSET = 100", "beside.py")
    lab.plain("raise SystemExit('this is not ours')", "worker.py")
    code = """
        import beside
        SCALE = 1
        class Result:
            def __init__(self, value): self.value = value
            def scaled(self): return SCALE * self.value
        def train(base, *, size):
            restarts = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
            print("token", os.environ["HF_TOKEN"])
            if rank() == 1 and not restarts:
                until("returned")
                os.kill(os.getpid(), signal.SIGKILL)
            open("returned", "w").close()
            return Result(base + beside.OFFSET + 10 * restarts + rank()), b"x" * size * (rank() == 0) * restarts
        secret = {"HF_TOKEN": "hf_q3Zr81Lm4Tx7Kd92"}
        results = tracker.launch(train, (1000,), {"size": 200_000_000}, n=2, max_restarts=1, job="fit", env=secret)
        assert [type(result) for result, _ in results] == [Result] * 2
        SCALE = 2  # The class is still the script's own.
        assert [result.scaled() for result, _ in results] == [2220, 2222]
        assert results[0][1].count(b"x") == 200_000_000
        assert not {"grpc", "click", "worker"} & set(sys.modules) and "HF_TOKEN" not in os.environ
    """
    under_slurm = {"SLURM_JOB_ID": 7, "SLURM_JOB_NODELIST": "localhost", "PET_NNODES": 2}
    assert set(call(code, under_slurm).ends().messages) == {(0, "token [hidden]"), (1, "token [hidden]")}
    story = lab.json("report", "fit")
    assert (story["command"], story["outcome"], len(story["failures"])) == ("tracker.launch(train)", "finished", 1)
    assert story["launches"][0]["line"] == f"PET_NNODES=2 {sys.executable} {lab.folder}/caller.py"
    assert os.listdir(temporary) == []


def test_secrets_among_the_callers_arguments_are_hidden(lab):
    given, passed = "hf_q3Zr81Lm4Tx7Kd92", "Zk3Qw9Lm2Xv7Bn4Rt8Yp"
    code = f"tracker.launch(lambda one, api_key: print(one, api_key), sys.argv[2:], dict(api_key='{passed}'))"
    caller = lab.start(sys.executable, lab.plain(PRELUDE + code, "caller.py"), "--hf-token", given)
    assert caller.ends().messages == [(0, "[hidden] [hidden]")]


def test_a_module_that_launches_as_it_is_imported_starts_no_jobs_without_end(lab, call):
    module = """
        import os, tracker
        def train(): pass
        if (depth := int(os.environ.get("DEPTH", 0))) < 2:
            tracker.launch(train, env={"DEPTH": depth + 1})
    """
    lab.plain(module, "experiment.py")
    assert "launch is called by a module that the ranks import" in call("import experiment").ends(1).err
    assert len(lab.json("ls", "--all")) == 1


def test_a_forked_child_does_not_replace_its_ranks_result(call):
    code = """
        import atexit
        def train():
            for end in (sys.exit, str):
                if not (child := os.fork()):
                    until("returned")
                    atexit._clear()
                    return end()
                atexit.register(os.waitpid, child, 0)
            atexit.register(lambda: open("returned", "w").close())
            return "losses"
        assert tracker.launch(train) == ["losses"]
    """
    call(code).ends()


def test_every_way_to_fail_raises_one_of_the_librarys_errors(call):
    code = """
        class Diverged(Exception):
            def __init__(self, step):
                super().__init__(f"nan at step {step}")
                self.step = step
        def train():
            if rank() == 1:
                raise Diverged(7)
            until("never")
        error = raised(train, n=2)
        assert (type(error), error.rank, error.kind) == (tracker.PeerFailed, 1, "exception"), error
        assert (type(error.__cause__), error.__cause__.step) == (Diverged, 7)
        assert 'caller.py", line' in error.traceback and "raise Diverged(7)" in error.traceback, error

        error = raised(lambda: {"model": [threading.Lock()]}, max_restarts=3)
        assert type(error) is tracker.PeerFailed and "its result['model'][0]: cannot pickle" in str(error), error
        error = raised(lambda: os._exit(0) if rank() else sys.exit(), n=2)
        assert error.rank == 1 and "no result has come" in str(error), error
        error = raised(print, min_workers=9)
        assert type(error) is ValueError and "--min-workers" in str(error), error
    """
    assert "restarting" not in call(code).ends().err


def test_threads_and_a_running_loop_each_get_their_own_results_and_the_stand_in_gets_the_lines(call):
    code = """
        import asyncio, contextlib, io
        def meet(name, other):
            print("é", name)
            open(name, "w").close()
            until(other)
            return name, rank()
        async def main():
            calls = (asyncio.to_thread(tracker.launch, meet, [*names], n=2) for names in ("ab", "bc"))
            later = list(map(asyncio.create_task, calls))
            await asyncio.sleep(0)
            return [tracker.launch(meet, ("c", "a")), *await asyncio.gather(*later)]
        with contextlib.redirect_stdout(io.StringIO()) as shown:
            assert asyncio.run(main()) == [[("c", 0)], [("a", 0), ("a", 1)], [("b", 0), ("b", 1)]]
        assert sorted(line[-3:] for line in shown.getvalue().splitlines()) == ["é a", "é a", "é b", "é b", "é c"]
    """
    assert call(code).ends().out == ""


def test_a_killed_caller_leaves_no_rank_and_no_file_even_if_it_has_forked(lab, call, temporary):
    forks = """
def fork():
    until("fork")
    if not os.fork():
        print("forked", flush=True)
        until("go")
        os._exit(0)
threading.Thread(target=fork).start()
tracker.launch(wait, grace=0.1)
"""
    caller = call(WAITS + forks)
    pids = [int(pid) for pid in caller.expect(r"pid (\d+) of (\d+)").groups()]
    try:
        lab.touch("fork")
        caller.expect("forked")
        assert os.listdir(temporary)
        caller.kill()
        eventually(lambda: not any(map(is_alive, pids)) and not os.listdir(temporary), "all to be gone")
    finally:
        lab.touch()
    assert lab.json("ls", "--all")[0]["outcome"] == "stopped"


@pytest.mark.parametrize("how", ["the caller alone", "its whole group", "twice"])
def test_an_interrupt_lets_the_ranks_save_and_a_second_does_not(lab, call, how):
    caller = call(f"{WAITS}try: tracker.launch(wait)\nexcept KeyboardInterrupt: print('interrupted')")
    pids = [int(pid) for pid in caller.expect(r"pid (\d+) of (\d+)").groups()]
    (os.killpg if how == "its whole group" else os.kill)(caller.pid, signal.SIGINT)
    caller.expect("giving 1 worker")
    caller.signal(signal.SIGINT) if how == "twice" else lab.touch("saved")
    assert caller.ends().out.endswith("interrupted\n")
    assert ((0, "saved") in caller.messages) == (how != "twice")
    assert not any(map(is_alive, pids))


def test_a_job_that_is_stopped_or_loses_its_launcher_says_so(lab, call):
    caller = call(f"{WAITS}for _ in 'ab': print(repr(raised(wait, grace=0)), flush=True)")
    caller.expect("pid")
    lab.tracker("stop").ends()
    caller.expect("TrackerLost..The job was stopped by `tracker stop`")
    os.kill(int(caller.expect(r"TrackerLost.*\n.*pid \d+ of (\d+)")[1]), signal.SIGKILL)
    assert "launcher was killed by signal 9" in caller.ends().out
