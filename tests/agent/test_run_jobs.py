import json
import os
import re
import signal
import subprocess
import sys
import time

import psutil
import pytest

from support.lab import HELLO, HOST, ROOT, eventually, free_port, is_alive

WITH_GRANDCHILD = """
import subprocess
grandchild = subprocess.Popen(["sleep", "600"])
print("pids", os.getpid(), grandchild.pid)
"""


def pids(process, count):
    def found():
        return [int(pid) for _, text in process.messages if text.startswith("pids") for pid in text.split()[1:]]

    eventually(lambda: len(found()) == 2 * count)
    return found()


def test_the_readmes_example(lab):
    job = lab.tracker("run", "-n", 4, "--", sys.executable, ROOT / "examples/hello.py").ends()
    assert sorted(job.messages) == [(rank, f"ack:{rank}") for rank in range(4)]


def test_a_process_that_never_bootstraps_has_torchruns_variables(lab):
    job = lab.run(
        2, "import json; print(json.dumps(dict(os.environ)))", env={"TORCHELASTIC_USE_AGENT_STORE": True}
    ).ends()
    first, second = (json.loads(text) for _, text in sorted(job.messages))
    names = "RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE GROUP_RANK GROUP_WORLD_SIZE MASTER_ADDR"
    assert [second[name] for name in names.split()] == ["1", "2", "1", "2", "0", "1", "127.0.0.1"]
    assert second["TORCHELASTIC_USE_AGENT_STORE"] == "False"
    assert first["MASTER_PORT"] == second["MASTER_PORT"] != "0"
    assert first["TRACKER_SEAT_TOKEN"] not in job.err


def test_each_stream_is_relayed_in_order(lab):
    job = lab.run(
        2,
        "for n in range(30_000): print(n, file=sys.stderr if n % 2 else sys.stdout)\nprint('end', end='')",
        "--log-format",
        "json",
    )
    records = [record for record in map(json.loads, job.ends().out.splitlines()) if record["rank"] == 1]
    out, err = ([one["message"] for one in records if one["stream"] == name] for name in ("stdout", "stderr"))
    assert (out, err) == ([*map(str, range(0, 30_000, 2)), "end"], [*map(str, range(1, 30_000, 2))])


def test_launchers_and_bare_workers_share_a_tracker(lab):
    tracker = lab.serve(5)
    code = "with bootstrap() as g: g.barrier(); log_tracker(g.peers[int(os.environ['RANK'])].task_id)"
    launchers = [lab.run(2, code, "--address-file", lab.address_file, env={"TRACKER_TASK_ID": id_}) for id_ in "ac"]
    lab.worker("with bootstrap() as g: g.barrier(); log_tracker('b')", task="b")
    assert sorted(tracker.ends().messages) == list(enumerate(["a/0", "a/1", "b", "c/0", "c/1"]))
    assert [one.wait() for one in launchers] == [0, 0]


def test_serve_hosts_and_writes_the_address_file(lab):
    where = "--address-file", lab.address_file
    joiner = lab.run(1, HELLO, *where)
    host = lab.run(2, HELLO, "--serve", "--world-size", 3, "--host", "127.0.0.1", *where)
    assert (len(host.ends().messages), joiner.wait()) == (3, 0)


def test_four_launchers_of_a_slurm_step_make_one_world_of_32(lab):
    step = {"SLURM_JOB_ID": 5, "SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 4, "SLURM_STEP_NODELIST": "127.0.0.[1-4]"}
    command = "run", "-n", 8, "--port", free_port(), "--", "sh", "-c", "echo $WORLD_SIZE $TRACKER_JOB $SLURM_PROCID"
    launchers = [lab.tracker(*command, env={**step, "SLURM_PROCID": task}) for task in (3, 2, 1, 0)]
    assert [one.wait() for one in launchers] == [0] * 4
    assert sorted(launchers[-1].messages) == [(rank, f"32 5-step0 {rank // 8}") for rank in range(32)]


@pytest.mark.parametrize(
    ("fault", "status", "cause"),
    [
        ("os._exit(7)", 7, "exit status 7"),
        ("os.kill(os.getpid(), 9)", 137, "killed by SIGKILL"),
        ("bootstrap(); os.kill(os.getpid(), 11)", 139, "killed by SIGSEGV"),
        ("bootstrap(); 1 / 0", 1, "ZeroDivisionError"),
        ("bootstrap().close(); sys.exit(4)", 4, "exit status 4"),
    ],
)
def test_the_culprits_status_is_returned_and_nothing_is_left(lab, fault, status, cause):
    job = lab.run(2, f"{WITH_GRANDCHILD}until('go')\nif os.environ['RANK'] == '1': {fault}\ntime.sleep(600)")
    started = pids(job, 2)
    lab.touch()
    assert job.ends(status).err.count(f"First failure: rank 1 on {HOST}: {cause}") == 1
    assert "Its last lines:\n    pids" in job.err
    eventually(lambda: not any(map(is_alive, started)))


def test_sigterm_comes_first_and_sigkill_after_the_grace(lab):
    code = """
        if os.environ["RANK"] == "1": until("ready"); sys.exit(3)
        signal.signal(signal.SIGTERM, lambda *_: print("saving"))
        open("ready", "w"); time.sleep(600)
        """
    assert lab.run(2, code, "--grace", 1).ends(3).messages == [(0, "saving")]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_children_never_outlive_the_launcher(lab, number):
    job = lab.run(2, f"{WITH_GRANDCHILD}time.sleep(600)")
    started = pids(job, 2)
    job.signal(number)
    assert job.wait() == (-9 if number == signal.SIGKILL else 128 + number)
    assert not re.search("^Traceback", job.err, re.M)
    eventually(lambda: not any(map(is_alive, started)))


def test_what_a_failed_child_left_behind_is_ended(lab):
    job = lab.run(1, f"{WITH_GRANDCHILD}sys.exit(3)").ends(3)
    eventually(lambda: not any(map(is_alive, pids(job, 1))))


def test_an_interrupted_launcher_is_named_and_the_others_end(lab):
    tracker = lab.serve(2)
    launchers = [lab.run(1, "print('up'); time.sleep(600)", "--address-file", lab.address_file) for _ in range(2)]
    eventually(lambda: len(tracker.messages) == 2)
    launchers[0].signal(signal.SIGTERM)
    assert [process.wait() for process in (*launchers, tracker)] == [143, 1, 1]
    assert "its launcher got SIGTERM" in launchers[1].err


def test_launchers_respawn_until_no_restart_is_left(lab):
    code = """
        with bootstrap() as group:
            print(os.environ["TORCHELASTIC_RESTART_COUNT"])
            group.barrier()
            if group.rank == 1 and group.generation < 2: sys.exit(5)
        """
    assert [text for rank, text in lab.run(2, code, "--max-restarts", 2).ends().messages if rank == 1] == [
        "0",
        "1",
        "2",
    ]
    assert lab.run(2, code, "--max-restarts", 1).ends(5).err.count("First failure") == 2


def test_children_go_on_without_the_tracker(lab):
    tracker = lab.serve(1)
    launcher = lab.run(1, "print('up'); until('go'); print('trained')", "--address-file", lab.address_file)
    tracker.expect("up$")
    tracker.kill()
    launcher.expect("Lost the tracker")
    lab.touch()
    assert "[rank 0] trained" in launcher.ends().err


def test_stop_ends_the_children(lab):
    job = lab.run(
        1, "print('up'); time.sleep(600)", "--serve", "--host", "127.0.0.1", "--address-file", lab.address_file
    )
    job.expect("up$")
    lab.ask("stop").ends()
    assert "stopped by `tracker stop`" in job.ends(1).err


def test_a_file_that_cannot_be_executed_is_the_named_cause(lab):
    (lab.folder / "job").write_text("#!/no/such/interpreter\n")
    (lab.folder / "job").chmod(0o755)
    assert "cannot start ./job" in lab.tracker("run", "-n", 2, "./job").ends(126).err


def test_a_request_for_a_checkpoint_is_passed_on(lab):
    job = lab.run(1, "signal.signal(signal.SIGUSR1, lambda *_: open('go', 'w')); print('up'); until('go')")
    job.expect("up$")
    job.signal(signal.SIGUSR1)
    job.ends()


def test_ctrl_c_interrupts_a_waiting_child_once(lab):
    code = """
        with bootstrap() as group:
            try: print("up"); group.store.get("never")
            except KeyboardInterrupt: time.sleep(0.7); print("saved")
        """
    job = lab.run(1, code)
    job.expect("up$")
    job.signal(signal.SIGINT)
    assert (0, "saved") in job.ends(130).messages
    assert "First failure" not in job.err


def test_no_filter_hides_why_a_rank_failed(lab):
    job = lab.run(1, "raise KeyError('hf_secret')", "--log-pipeline", r"level('error') | redact('hf_\w+')").ends(1)
    assert (job.out, "raise KeyError('[redacted]')" in job.err) == ("", True)


def test_a_slow_reader_neither_fails_the_job_nor_loses_a_line(lab):
    code = "bootstrap()\nfor n in range(30_000): print(n)\nos._exit(0)"
    job = lab.run(1, code, "--grace", 0, "--resume-timeout", 1, stdout=subprocess.PIPE)
    job.expect("the job has finished")
    time.sleep(5)
    assert len(job.popen.stdout.readlines()) == 30_000
    job.ends()


def test_the_status_of_a_culprit_that_is_slow_to_exit_is_kept(lab):
    lab.run(1, "import atexit; atexit.register(time.sleep, 30)\nwith bootstrap(): sys.exit(7)").ends(7)


def test_a_spare_launcher_that_was_not_needed_succeeds(lab):
    lab.serve(1, "--spares", 1)
    lab.idle_group(1)
    spare = lab.run(1, HELLO, "--address-file", lab.address_file)
    eventually(lambda: len(lab.status()["workers"]) == 2)
    lab.touch()
    spare.ends()


def test_a_failures_last_lines_are_its_last_and_of_its_own_generation(lab):
    code = """
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0": sys.stdout.write("".join(f"{n}\\n" for n in range(600_000)))
        sys.exit("the error of generation " + os.environ["TORCHELASTIC_RESTART_COUNT"])
        """
    _, first, second = lab.run(1, code, "--max-restarts", 1).ends(1).err.split("Its last lines:\n")
    assert "    599999\n    the error of generation 0\n" in first
    assert second.startswith("    the error of generation 1\ntracker: ")


def sleepers(marker):
    return [one.pid for one in psutil.process_iter(["cmdline"]) if one.info["cmdline"] == ["sleep", marker]]


def test_a_launcher_that_is_killed_while_it_starts_children_leaves_none(lab):
    """It dies at the worst moment: a child is running, and the watchdog has not been told its id."""
    marker = f"600.{os.getpid()}"
    code = f"""
        from tracker.agent.system.watchdog import Watchdog
        Watchdog.add = lambda *_: os.kill(os.getpid(), 9)
        sys.argv[1:] = ["run", "sleep", "{marker}"]
        import tracker.cli; tracker.cli.main()
        """
    lab.python(code).ends(-9)
    eventually(lambda: not sleepers(marker))


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGKILL])
def test_a_signal_to_the_watchdog_makes_no_orphan(lab, number):
    job = lab.run(1, f"{WITH_GRANDCHILD}time.sleep(600)")
    started = pids(job, 1)

    def watchdogs():
        return [one for one in psutil.Process(job.pid).children() if one.pid not in started]

    (watchdog,) = watchdogs()
    watchdog.send_signal(number)
    if number == signal.SIGKILL:
        eventually(lambda: [one for one in watchdogs() if one != watchdog and one.status() == "sleeping"])
    job.kill()
    eventually(lambda: not any(map(is_alive, started)))


def test_a_request_for_a_checkpoint_harms_no_tracker_and_no_launcher_that_waits(lab):
    tracker = lab.serve(2)
    early = lab.run(1, HELLO, "--address-file", lab.address_file)
    lab.await_joined(1)
    for process in (early, tracker):
        process.signal(signal.SIGUSR1)
    lab.worker()
    assert (early.wait(), tracker.wait()) == (0, 0)


def test_each_role_counts_its_own_ranks(lab):
    tracker, code = lab.serve(3), "print(*map(os.getenv, ('ROLE_NAME', 'ROLE_RANK', 'ROLE_WORLD_SIZE', 'WORLD_SIZE')))"
    for seats, role in ((2, "trainer"), (1, "rollout")):
        lab.run(seats, code, "--role", role, "--address-file", lab.address_file)
    assert sorted(text for _, text in tracker.ends().messages) == ["rollout 0 1 3", "trainer 0 2 3", "trainer 1 2 3"]


def test_mpis_launchers_that_cannot_meet_are_refused(lab):
    mpi = {"OMPI_COMM_WORLD_RANK": 0, "OMPI_COMM_WORLD_SIZE": 2}
    assert "--standalone" in lab.tracker("run", "touch", "ran", env=mpi).ends(2).err
    assert not (lab.folder / "ran").exists()
    lab.tracker("run", "--standalone", "true", env=mpi).ends()


@pytest.mark.parametrize("tie", [(), ("--role", "other"), ("--job", "one")])
def test_launchers_with_different_programs_are_one_job_only_if_something_says_so(lab, tie):
    where = "--hosts", "127.0.0.1,127.0.0.2", "--port", free_port()
    first = lab.tracker("run", *where, *(tie if "--job" in tie else ()), "echo", "a")
    first.expect("listening")
    second = lab.tracker("run", *where, *tie, "echo", "b")
    if not tie:
        assert "runs another command" in second.ends(1).err
        lab.tracker("run", *where, "echo", "a")
    assert sorted(text for _, text in first.ends().messages) == ["a", "b" if tie else "a"]


def test_blocks_in_a_row_each_join_the_group(lab):
    code = "for n in range(12):\n    with bootstrap() as group: assert group.allgather(n) == [n] * 3"
    lab.run(3, code).ends()


def test_a_helper_that_floods_a_finished_jobs_output_does_not_keep_it_alive(lab):
    code = """
        import subprocess
        print(subprocess.Popen(["timeout", "60", "yes", "x" * 999], start_new_session=True).pid, file=open("pid", "w"))
        """
    job = lab.run(1, code, "--grace", 600, stdout=subprocess.DEVNULL).ends()
    os.killpg(int((lab.folder / "pid").read_text()), signal.SIGKILL)
    assert "left running by the job: a detached process" in job.err


def test_a_process_whose_output_is_redirected_gets_its_grace(lab):
    code = """
        signal.signal(signal.SIGTERM, lambda *_: (time.sleep(1), open("saved", "w"), sys.exit()))
        open("up", "w"); time.sleep(600)
        """
    job = lab.tracker("run", "sh", "-c", f"{sys.executable} {lab.script(code)} > out 2>&1; true")
    lab.await_file("up")
    job.signal(signal.SIGTERM)
    job.ends(143)
    assert (lab.folder / "saved").exists()
