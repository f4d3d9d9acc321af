"""What the launcher must never do to a job. tests/agent/test_ending.py has its decisions in full."""

import os
import signal
import sys
import time

import psutil
import pytest

from support.lab import TRACKER, eventually, is_alive
from support.proxy import Proxy

SAVES = """
    import os, signal, sys, time
    def save(*_):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        print("saving", flush=True)
        while not os.path.exists("disk is ready"): time.sleep(0.02)
        print("saved", file=open("checkpoint", "a"), flush=True)
        sys.exit()
    signal.signal(signal.SIGTERM, save)
    print("up", os.getpid(), flush=True)
    time.sleep(600)
    """


@pytest.mark.parametrize("wrapper", ["timeout 600", "setsid -w"])
def test_a_script_in_a_group_of_its_own_saves_and_is_gone_before_the_next_generation(lab, wrapper):
    script = lab.plain("""
        import fcntl, os, signal, subprocess, sys, time
        rank, restarts = os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]
        fcntl.flock(lock := open(f"lock{rank}", "w"), fcntl.LOCK_EX | fcntl.LOCK_NB)
        if restarts == "1": sys.exit()
        if rank == "1":
            while not os.path.exists("up"): time.sleep(0.02)
            sys.exit(3)
        stubborn = "trap '' TERM; touch up; exec sleep 600"
        loader = subprocess.Popen(["timeout", "600", "sh", "-c", stubborn], pass_fds=[lock.fileno()])
        signal.signal(signal.SIGTERM, lambda *_: (print("saved beside", loader.poll()), sys.exit()))
        time.sleep(600)
        """)
    command = "bash", "-c", f"{wrapper} {sys.executable} {script}; exit"
    job = lab.tracker("run", "-n", 2, "--max-restarts", 1, "--grace", 2, *command).ends()
    assert (0, "saved beside None") in job.messages


def test_such_a_script_does_not_outlive_a_launcher_that_is_killed(lab):
    job = lab.tracker("run", "bash", "-c", f"timeout 600 {sys.executable} {lab.plain(SAVES)}; exit")
    script = int(job.expect(r"up (\d+)")[1])
    job.kill()
    eventually(lambda: not is_alive(script))


@pytest.mark.parametrize("wrapper", ["", "timeout 600", "setsid -w", "timeout 600 env -u PYTHONPATH"])
def test_no_rank_outlives_a_launcher_that_is_killed_with_its_watchdog(lab, wrapper):
    script = lab.plain(SAVES.replace('print("up"', 'time.sleep(5); print("up"'))
    job = lab.tracker("run", "bash", "-c", f"{wrapper} {sys.executable} {script}; exit")
    rank = int(job.expect(r"up (\d+)")[1])
    (watchdog,) = [one for one in psutil.Process(job.pid).children() if "watchdog" in one.cmdline()]
    assert "tracker" not in " ".join(watchdog.cmdline())
    watchdog.suspend()
    job.kill()
    watchdog.kill()
    eventually(lambda: not is_alive(rank))


def test_after_a_failure_a_slow_save_has_the_grace_and_a_hung_rank_does_not(lab):
    script = lab.plain("""
        import os, signal, sys, time
        rank = os.environ["RANK"]
        def save(*_):
            with open("checkpoint", "wb", buffering=0) as file:
                for _ in range(14): file.write(b"x" * 1000); time.sleep(1)
            sys.exit()
        signal.signal(signal.SIGTERM, save if rank == "0" else signal.SIG_IGN)
        open(f"up{rank}", "w")
        while rank == "2":
            if os.path.exists("up0") and os.path.exists("up1"): sys.exit(3)
        time.sleep(600)
        """)
    job = lab.tracker("run", "-n", 3, script).ends(3)
    assert (lab.folder / "checkpoint").stat().st_size == 14_000
    assert "killed rank 1, after 10 s of the grace with no sign of life" in job.err


def test_what_a_finished_job_leaves_running_is_named_and_its_output_never_skips_a_filter(lab):
    leaves = "(until [ -e go ]; do sleep 0.05; done; echo hunter2) & echo $! > pid"
    job = lab.tracker("run", "--log-pipeline", "redact('hunter2')", "sh", "-c", leaves, env={"TMPDIR": lab.folder})
    job.wait()
    lab.touch()
    named, path = job.ends().expect(r"left running by the job: (.*); further output goes to (.*)").groups()
    assert f"sh ({(lab.folder / 'pid').read_text().strip()})" in named
    eventually(lambda: (lab.folder / path).read_text() == "hunter2\n")
    assert "hunter2" not in job.out


@pytest.mark.parametrize("path", [".", ":/nowhere", "{folder}"])
def test_the_script_gets_its_own_modules_and_the_launcher_ours(lab, path):
    for name in ("worker", "tracker", "signal", "random"):
        lab.plain("MINE = __name__", f"{name}.py")
    script = lab.plain("import worker, tracker; print(worker.MINE, tracker.MINE)")
    job = lab.tracker("run", script, env={"PYTHONPATH": path.format(folder=lab.folder)})
    assert job.ends().messages == [(0, "worker tracker")]


@pytest.mark.parametrize("module", ["worker._group", "click", "tracker.agent.main"])
def test_ctrl_c_during_the_launchers_imports_prints_no_traceback(lab, module):
    job = lab.python(f"""
        for name in [name for name in sys.modules if name.startswith("worker")]: del sys.modules[name]
        class Interrupts:
            def find_spec(name, *more):
                if name == {module!r}: signal.raise_signal(signal.SIGINT)
        sys.meta_path.insert(0, Interrupts)
        sys.argv[1:] = "run", "true"
        import cluster_tracker; cluster_tracker.main()
        """)
    assert job.ends(130).err == ""


def test_the_workers_of_a_nested_launcher_do_not_outlive_it_but_a_daemon_does(lab):
    """torchrun gives each worker a session of its own, as a daemon does itself."""
    script = lab.plain("""
        import os, subprocess, sys, time, types
        if sys.argv[1:] == ["worker"]:
            sys.modules["torch"] = types.ModuleType("torch")
            time.sleep(1.5)  # The probe has told of that.
        if sys.argv[1:]:
            print(sys.argv[1], os.getpid(), flush=True)
        else:
            for role in ("worker", "worker", "daemon"):
                subprocess.Popen([sys.executable, __file__, role], start_new_session=True)
        while not os.path.exists("go"): time.sleep(0.02)
        """)
    job = lab.tracker("run", script)
    workers = job.expect(r"(?s)worker (\d+).*worker (\d+)").groups()
    daemon = int(job.expect(r"daemon (\d+)")[1])
    job.kill()
    eventually(lambda: not any(is_alive(int(pid)) for pid in workers))
    assert is_alive(daemon)
    lab.touch()


def test_a_thread_that_trains_on_after_the_main_one_has_raised_gets_to_save(lab):
    script = lab.plain("""
        import signal, threading
        stop = threading.Event()
        signal.signal(signal.SIGTERM, lambda *_: stop.set())
        def train():
            threading.main_thread().join()
            for _ in range(10**7): pass
            print("training", flush=True)
            while not stop.is_set(): pass
            print("saved")
        threading.Thread(target=train).start()
        raise KeyError
        """)
    job = lab.tracker("run", "--grace", 600, script)
    job.expect("training")
    job.signal(signal.SIGTERM)
    assert (0, "saved") in job.ends(143).messages


def test_a_rank_that_raises_gets_to_flush_its_files(lab):
    script = lab.plain("""
        import os, time
        class Heap:
            def __del__(self, clock=time.monotonic, stat=os.stat, mkdir=os.mkdir):
                mkdir("tearing down")
                while not stat("blamed").st_size: pass
                until = clock() + 0.3
                while clock() < until: pass
                self.results.close()
        if os.environ["RANK"] == "1":
            while not os.path.exists("tearing down"): time.sleep(0.02)
            os._exit(1)
        heap = Heap()
        heap.results = open("results", "w")
        heap.results.write("line\\n" * 100)
        raise KeyError
        """)
    lab.touch("blamed")
    job = lab.tracker("run", "-n", 2, "--grace", 60, script)
    job.expect("First failure: rank 0")
    (lab.folder / "blamed").write_text("yes")
    job.ends(1)
    assert (lab.folder / "results").read_text() == "line\n" * 100


def test_a_rank_that_raises_and_then_hangs_in_its_teardown_has_failed(lab):
    script = lab.plain("""
        import time
        class Communicator:
            def __del__(self, sleep=time.sleep): sleep(600)
        held = Communicator()
        raise KeyError("batch")
        """)
    sooner = "import tracker.agent.watch.seat as it; it._TEARDOWN_SECONDS = 0.1; import tracker.cli; tracker.cli.main()"
    assert "KeyError: 'batch'" in lab.start(sys.executable, "-c", sooner, "run", script).ends(1).err


def test_an_exit_that_only_waits_does_not_use_up_the_grace(lab):
    lab.run(1, "import atexit; atexit.register(time.sleep, 600)\nwith bootstrap(): 1 / 0", "--grace", 600).ends(1)


def test_the_two_sigterms_of_timeout_leave_the_ranks_their_grace(lab):
    job = lab.start("timeout", 600, TRACKER, "run", "--grace", 60, lab.plain(SAVES))
    job.expect(r"\] up")
    job.signal(signal.SIGALRM)
    job.expect("giving 1 worker")
    lab.touch("disk is ready")
    assert job.ends(124).err.endswith("rank 0 ended in time\n")


def test_under_slurm_only_ctrl_c_cuts_the_grace_short_and_the_message_says_so(lab):
    job = lab.tracker("run", "--grace", 60, lab.plain(SAVES), env={"SLURM_JOB_ID": 5})
    script = int(job.expect(r"up (\d+)")[1])
    for pause in (2.2, 0.3):
        job.signal(signal.SIGTERM)
        time.sleep(pause)
    assert is_alive(script)
    job.signal(signal.SIGINT)
    assert job.ends(143).err.endswith("rank 0 was killed, because SIGINT cut the grace short\n")


def test_ranks_save_if_the_tracker_is_killed_just_after_it_has_asked_them_to(lab):
    """The launcher's question never reaches it."""
    tracker = lab.serve(1, "--state", "journal")
    with Proxy(lab.port) as proxy:
        env = {"TRACKER_ADDRESS": proxy.address, "TRACKER_TOKEN": lab.published.token}
        launcher = lab.tracker("run", lab.plain(SAVES), env=env)
        tracker.expect(r"\] up")
        proxy.drops_requests = True
        lab.ask("restart").ends()
        launcher.expect("asking every rank to end")
        tracker.kill()
    lab.touch("disk is ready")
    lab.await_file("checkpoint")


def test_a_child_that_was_suspended_with_its_launcher_is_not_silent(lab):
    code = "with bootstrap() as group: print('up', os.getpid()); until('go')"
    job = lab.run(1, code, "--heartbeat-timeout", 2, "--resume-timeout", 1)
    child = int(job.expect(r"up (\d+)")[1])
    os.kill(child, signal.SIGSTOP)
    time.sleep(0.7)  # The launcher sees that.
    job.signal(signal.SIGSTOP)
    time.sleep(3)
    job.signal(signal.SIGCONT)
    time.sleep(0.3)
    os.kill(child, signal.SIGCONT)
    lab.touch()
    job.ends()


def test_a_health_check_that_outlasts_the_last_call_is_waited_for(lab):
    tracker = lab.serve(2, "--min-workers", 1, "--last-call", 0)
    check, where = "until [ -e healthy ]; do sleep 0.05; done", ("--address-file", lab.address_file)
    lab.run(1, "print(os.environ['WORLD_SIZE'])", *where, "--health-check", check)
    tracker.expect("checks")
    lab.run(1, "print(os.environ['WORLD_SIZE'])", *where)
    lab.await_joined(1)
    lab.touch("healthy")
    assert sorted(tracker.ends().messages) == [(0, "2"), (1, "2")]
