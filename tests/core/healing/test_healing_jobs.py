"""Exclusion, growth, health checks and planned ends. A launcher's --advertise makes it a host of its own."""

import os
import signal
import sys

import psutil
import pytest

from support.lab import IDLE, eventually, is_alive

REPORTS = """
print("up", os.environ["WORLD_SIZE"], os.environ["TORCHELASTIC_RESTART_COUNT"], os.getpid())
until("go")
"""
AGREES_AND_SAVES = """
asked = []
signal.signal(signal.SIGTERM, lambda *_: asked.append(True))
with bootstrap() as group:
    print("up", group.generation)
    while not (asked or os.path.exists("go")): time.sleep(0.02)
    if asked:
        time.sleep(1)
        group.barrier()
        print("saved", group.generation)
"""


def launch(lab, number, code, *flags, **env):
    where = "--address-file", lab.address_file, "--advertise", f"127.0.0.{number}"
    return lab.run(1, code, *where, *flags, env={"TRACKER_TASK_ID": number, **env})


def said(process, start):
    return [text for _, text in sorted(process.messages) if text.startswith(start)]


def await_said(process, start, times):
    eventually(lambda: len(said(process, start)) >= times, f"{start!r} {times} times")


def with_a_spare(lab, code, *flags):
    tracker = lab.serve(2, "--spares", 1, *flags)
    launchers = [launch(lab, number, code, HOST=number) for number in (1, 2)]
    tracker.expect("formed")
    launchers.append(launch(lab, 3, code, HOST=3))
    eventually(lambda: len(lab.status()["workers"]) == 3)
    return tracker, launchers


def test_a_spare_replaces_the_host_that_always_fails(lab):
    code = f"until('start')\nif os.environ['HOST'] == '2': sys.exit(3){REPORTS}"
    tracker, (good, bad, spare) = with_a_spare(lab, code, "--max-restarts", 3)
    lab.touch("start")
    assert "Rejected (excluded): 127.0.0.2 is left out of this job, because it was blamed for 2" in bad.ends(1).err
    await_said(tracker, "up 2 2", 2)
    status = lab.status()
    assert (status["restarts"], status["excluded"]) == (2, ["127.0.0.2"])
    assert [worker["host"] for worker in status["workers"]] == ["127.0.0.1", "127.0.0.3"]
    lab.touch()
    assert [process.wait() for process in (tracker, good, spare)] == [0, 0, 0]


def test_a_bug_that_follows_its_rank_costs_one_host_at_most(lab):
    code = "until('start')\nif os.environ['RANK'] == '1': raise KeyError('batch')\ntime.sleep(600)"
    tracker, _ = with_a_spare(lab, code, "--max-restarts", 4, "--min-workers", 1, "--linger", "forever")
    lab.touch("start")
    tracker.expect("the job has failed")
    assert tracker.err.count("excluding") == 1
    assert "followed its rank to 127.0.0.3, so it is the program's" in tracker.err
    assert "in 1 s, as failures come in quick succession" in tracker.err
    assert lab.status()["excluded"] == []


def test_an_operator_excludes_a_host_and_the_journal_remembers(lab):
    flags = "--state", "journal"
    tracker, launchers = with_a_spare(lab, REPORTS, *flags)
    assert "give one of 127.0.0.1, 127.0.0.2, 127.0.0.3" in lab.ask("exclude", "gpu9").ends(1).err
    lab.ask("exclude", "127.0.0.1").ends()
    assert "excluded by `tracker exclude`" in launchers[0].ends(1).err
    await_said(tracker, "up 2 0", 4)
    assert "too few would be left" in lab.ask("exclude", "127.0.0.2").ends(1).err
    tracker.kill()
    lab.serve(2, "--spares", 1, *flags)
    status = lab.status()
    assert (status["generation"], status["restarts"], status["excluded"]) == (1, 0, ["127.0.0.1"])
    assert "Rejected (excluded)" in launch(lab, 1, REPORTS).ends(1).err
    lab.ask("exclude", "--undo", "127.0.0.1").ends()
    launch(lab, 1, REPORTS)
    eventually(lambda: len(lab.status()["workers"]) == 3)


def test_a_host_that_returns_is_taken_in_without_a_restart(lab):
    tracker = lab.serve(2, "--min-workers", 1, "--last-call", 1, "--max-restarts", 1, "--grow")
    stays, leaves = (launch(lab, number, REPORTS) for number in (1, 2))
    await_said(tracker, "up 2 0", 2)
    leaves.signal(signal.SIGTERM)
    await_said(tracker, "up 1 1", 1)
    back = launch(lab, 2, REPORTS)
    await_said(tracker, "up 2 1", 2)
    lab.touch()
    assert [process.wait() for process in (tracker, stays, back, leaves)] == [0, 0, 0, 143]
    assert tracker.err.count("First failure") == 1


def test_without_grow_the_refusal_names_it(lab):
    lab.serve(2, "--min-workers", 1, "--last-call", 0)
    lab.idle_group(1)
    assert "with --grow" in launch(lab, 2, REPORTS).ends(1).err


def test_workers_without_a_launcher_hear_that_nobody_failed(lab):
    tracker = lab.serve(2, "--min-workers", 1, "--last-call", 0.5, "--grow")
    code = """
        while True:
            try:
                with bootstrap() as group:
                    log_tracker(f"size {group.world_size}")
                    while group.world_size == 1: group.barrier(); time.sleep(0.05)
                break
            except worker.PeerFailed as error:
                print(error.restarting, error.rank, error)
        """
    first = lab.worker(code)
    tracker.expect("size 1")
    lab.worker(code).ends()
    assert first.ends().out.startswith("True -1 Restarting: nobody failed, but the group forms again to take in 1 more")
    assert "First failure" not in tracker.ends().err


@pytest.mark.parametrize("who", ["hosts", "joins", "restart", "stop"])
def test_ranks_can_agree_and_save_in_a_planned_end(lab, who):
    host = launch(lab, 1, AGREES_AND_SAVES, "--serve", "--host", "127.0.0.1", "--world-size", 2)
    joiner = launch(lab, 2, AGREES_AND_SAVES)
    await_said(host, "up 0", 2)
    if who in ("restart", "stop"):
        lab.ask(who).ends()
    else:
        (host if who == "hosts" else joiner).signal(signal.SIGTERM)
    if who == "restart":
        await_said(host, "up 1", 2)
        lab.touch()
    statuses = {"hosts": [143, 1], "joins": [1, 143], "restart": [0, 0], "stop": [1, 1]}[who]
    assert [host.wait(), joiner.wait()] == statuses
    assert said(host, "saved") == ["saved 0"] * 2
    if who != "restart":
        assert host.err.endswith("tracker: ranks 0-1 ended in time\n")
        assert joiner.err.endswith("tracker: rank 1 ended in time\n")


def test_a_scheduler_that_signals_every_launcher_cuts_no_grace_short(lab):
    tracker = lab.serve(2)
    launchers = [launch(lab, number, AGREES_AND_SAVES) for number in (1, 2)]
    await_said(tracker, "up 0", 2)
    launchers[0].signal(signal.SIGTERM)
    launchers[1].expect("asking every rank to end")
    launchers[1].signal(signal.SIGTERM)
    assert said(tracker.ends(1), "saved") == ["saved 0"] * 2


@pytest.mark.parametrize("wrapper", [[], ["sh", "-c", '"$@"; true', "-"]], ids=["itself", "behind a shell"])
def test_a_ranks_helpers_are_spared_until_it_has_ended(lab, wrapper):
    script = lab.plain("""
        import os, signal, subprocess, sys, time
        loader = subprocess.Popen(["sleep", "600"])
        def save(*_):
            time.sleep(0.7)
            print("loader", loader.poll())
            sys.exit()
        signal.signal(signal.SIGTERM, save if os.environ["RANK"] == "0" else signal.SIG_IGN)
        print("up", loader.pid)
        time.sleep(600)
        """)
    job = lab.tracker("run", "-n", 2, "--grace", 2, *wrapper, sys.executable, script)
    await_said(job, "up", 2)
    job.signal(signal.SIGTERM)
    assert said(job.ends(143), "loader") == ["loader None"]
    assert job.err.endswith("tracker: rank 0 ended in time; rank 1 did not end within the 2 s of --grace\n")
    eventually(lambda: not any(is_alive(int(text.split()[1])) for text in said(job, "up")))


def test_a_launcher_that_was_frozen_past_its_generation_kills_at_once(lab):
    """The failure lies unread in its socket, and looks fresh when it wakes."""
    tracker = lab.serve(2, "--min-workers", 1, "--last-call", 1, "--max-restarts", 1)
    code = f"signal.signal(signal.SIGTERM, lambda *_: open('stale', 'w')){REPORTS}"
    _, frozen = (launch(lab, number, code, "--grace", 1, "--on-lost-tracker", "continue") for number in (1, 2))
    await_said(tracker, "up 2 0", 2)
    frozen.signal(signal.SIGSTOP)
    os.kill(int(said(tracker, "up")[0].split()[-1]), signal.SIGKILL)
    await_said(tracker, "up 1 1", 1)
    frozen.signal(signal.SIGCONT)
    assert "killed this machine's processes at once" in frozen.ends(1).err
    assert not (lab.folder / "stale").exists()


def test_the_ranks_of_a_launcher_that_is_stopped_are_gone_before_it_is_replaced(lab):
    tracker = lab.serve(2, "--min-workers", 1, "--last-call", 2, "--max-restarts", 1, "--heartbeat-timeout", 4)
    code = f"""import fcntl
lock, is_later = open("checkpoint", "w"), os.environ["TORCHELASTIC_RESTART_COUNT"] != "0"
fcntl.flock(lock, fcntl.LOCK_NB | (fcntl.LOCK_EX if is_later else fcntl.LOCK_SH)){REPORTS}"""
    stays, stopped = (launch(lab, number, code) for number in (1, 2))
    await_said(tracker, "up 2 0", 2)
    stopped.signal(signal.SIGSTOP)
    await_said(tracker, "up 1 1", 1)
    lab.touch()
    assert (stays.wait(), tracker.wait()) == (0, 0)


def test_ranks_that_are_frozen_while_the_tracker_is_paused_go_on_when_it_wakes(lab):
    tracker = lab.serve(1, "--max-restarts", 1, "--heartbeat-timeout", 3)
    counts = "import itertools\nfor n in itertools.takewhile(lambda n: not os.path.exists('go'), itertools.count()):"
    launcher = launch(lab, 1, REPORTS.replace('until("go")', f"{counts} print(n); time.sleep(0.05)"))
    await_said(tracker, "up", 1)
    rank = psutil.Process(int(said(tracker, "up")[0].split()[-1]))
    tracker.signal(signal.SIGSTOP)
    eventually(lambda: rank.status() == psutil.STATUS_STOPPED)
    missed = int(launcher.expect(r"^\[rank 0\] (\d+)$")[1])
    lab.touch()
    tracker.signal(signal.SIGCONT)
    assert "processes go on" in launcher.ends().err and len(said(tracker.ends(), "up")) == 1
    counted = [int(text) for _, text in tracker.messages[1:]]
    assert counted == list(range(len(counted))) and missed in counted


def test_ranks_go_on_when_the_tracker_is_dead_for_good(lab):
    tracker = lab.serve(1, "--max-restarts", 1)
    launcher = launch(lab, 1, REPORTS)
    await_said(tracker, "up", 1)
    tracker.kill()
    launcher.expect("This machine's processes go on")
    lab.touch()
    launcher.ends()


def test_a_launcher_without_a_tracker_ends_the_rest_when_one_child_fails(lab):
    tracker = lab.serve(2)
    code = "print('up', os.getpid())\nif os.environ['RANK'] == '0': until('go'); sys.exit(7)\ntime.sleep(600)"
    launcher = lab.run(2, code, "--address-file", lab.address_file)
    await_said(tracker, "up", 2)
    tracker.kill()
    launcher.expect("Lost the tracker")
    lab.touch()
    assert "one of them has failed" in launcher.ends(7).err


def test_on_lost_tracker_kill(lab):
    tracker = lab.serve(1)
    launcher = launch(lab, 1, REPORTS, "--on-lost-tracker", "kill")
    await_said(tracker, "up", 1)
    tracker.kill()
    assert "--on-lost-tracker kill" in launcher.ends(1).err
    assert not is_alive(int(said(tracker, "up")[0].split()[-1]))


def test_a_machine_that_fails_its_health_check_makes_way_for_a_spare_at_once(lab):
    flags = "--spares", 1, "--max-restarts", 1, "--last-call", 600, "--log-pipeline", "redact('hunter2')"
    tracker = lab.serve(1, *flags)
    check = "test ! -e broken || { echo 'GPU 3 has fallen off the bus' hunter2; exit 9; }"
    sick = launch(lab, 1, "print('up'); until('broken'); sys.exit(1)", "--health-check", check)
    await_said(tracker, "up", 1)
    launch(lab, 2, REPORTS, "--health-check", "echo >> checks")
    eventually(lambda: len(lab.status()["workers"]) == 2)
    lab.touch("broken")
    assert "Rejected (unhealthy)" in sick.ends(1).err
    await_said(tracker, "up 1 1", 1)
    assert "127.0.0.1 stays out: its health check failed: exit status 9\n    GPU 3 has fallen off" in tracker.err
    assert "hunter2" not in tracker.err
    assert lab.status()["unhealthy"] == ["127.0.0.1"]
    assert (lab.folder / "checks").read_text() == "\n\n"  # Once more when the spare is called on.


def test_a_health_check_that_hangs_is_killed(lab):
    job = lab.run(1, REPORTS, "--health-check", "sleep 600 & echo $! > pid; wait", "--health-check-timeout", 0.5)
    assert "its health check did not end within 0.5 s" in job.ends(1).err
    assert not job.messages
    eventually(lambda: not is_alive(int((lab.folder / "pid").read_text())))


def test_a_health_check_can_be_interrupted(lab):
    job = lab.run(1, REPORTS, "--health-check", "touch checking; sleep 600")
    lab.await_file("checking")
    job.signal(signal.SIGINT)
    job.ends(130)


def test_a_restart_is_refused_while_no_group_runs(lab):
    lab.serve(2)
    lab.worker(IDLE)
    assert "Cannot restart: no group is running" in lab.ask("restart").ends(1).err
