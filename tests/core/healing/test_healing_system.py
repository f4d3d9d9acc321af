"""Healing across a network, and with real frameworks."""

import os
import re
import signal
import sys

import psutil
import pytest

from support.etcd import Etcd
from support.lab import ROOT, eventually, is_alive
from support.network import need

QUICK = {"TRACKER_HEARTBEAT_TIMEOUT": 3}
SAVES = """
    import os, signal, socket, sys, time
    name = f"{socket.gethostname()} {os.environ['WORLD_SIZE']}"
    signal.signal(signal.SIGTERM, lambda *_: (print(name, file=open("saved", "a"), flush=True), sys.exit()))
    print("up", name, os.getpid())
    while not os.path.exists("go"): time.sleep(0.05)
    """


def test_an_unmodified_job_goes_through_the_storm(lab):
    need("ip", "unshare", root=True)
    out = lab.start(sys.executable, ROOT / "examples/healing/storm.py").ends(seconds=480).out
    failures = re.findall(r"First failure: rank \d on (gpu\d): (FileNotFound|killed|hung|its launcher|silence)", out)
    assert failures == [
        *[("gpu4", "FileNotFound")] * 2,
        ("gpu2", "killed"),
        ("gpu3", "hung"),
        ("gpu2", "its launcher"),
        ("gpu2", "silence"),
    ]
    assert "(restart 6 of 8)" in out and "(restart 7" not in out
    assert out.count("restarting: nobody failed") == 2
    assert "{'gpu1': 0, 'gpu2': 0, 'gpu3': 0, 'gpu4': 1}" in out
    assert re.search(r"has (\d{2,}) of the \1 lines", out)
    healed, undisturbed = map(float, re.search(r"loss (\S+) after the storm, and (\S+)", out).groups())
    assert healed == pytest.approx(undisturbed, abs=1e-9)


@pytest.mark.parametrize("link", ["stays cut", "heals after the end"])
def test_by_default_a_cut_off_rank_writes_nothing_once_the_job_has_gone_on(lab, network, link):
    """Its storage is still within reach."""
    one, two = network.host("one", "10.77.0.1"), network.host("two", "10.77.0.2")
    script = lab.plain("""
        import os, time
        generation = os.environ["TORCHELASTIC_RESTART_COUNT"]
        print("up", os.environ["RANK"], os.getpid())
        for _ in range(10 if generation == "1" else 10**6):
            if os.environ["RANK"] == "0": print(generation, file=open("checkpoints", "a"), flush=True)
            time.sleep(0.05)
        """)
    tracker = lab.serve(2, "--min-workers", 1, "--last-call", 5, "--max-restarts", 1, host=None, prefix=one, env=QUICK)
    far, near = (
        lab.tracker("run", "--address-file", lab.address_file, script, prefix=host, env={"TRACKER_TASK_ID": task})
        for task, host in enumerate((two, one))
    )
    stale = int(tracker.expect(r"up 0 (\d+)")[1])
    network.cut("two")
    assert (tracker.wait(), near.wait()) == (0, 0)
    if link == "stays cut":
        far.signal(signal.SIGTERM)
    else:
        network.heal("two")
    assert far.wait() != 0 and not is_alive(stale)
    assert re.fullmatch("0+1{10}", (lab.folder / "checkpoints").read_text().replace("\n", ""))


@pytest.mark.parametrize("policy", ["continue", "kill"])
def test_a_cut_off_rank_never_saves_over_the_next_generation(lab, network, policy):
    one, two = network.host("one", "10.77.0.1"), network.host("two", "10.77.0.2")
    flags = "--min-workers", 1, "--last-call", 2, "--max-restarts", 1, "--grow"
    tracker = lab.serve(2, *flags, host=None, prefix=one, env=QUICK)
    command = "run", "--on-lost-tracker", policy, "--address-file", lab.address_file, sys.executable, lab.plain(SAVES)
    launchers = [lab.tracker(*command, prefix=host, env=QUICK) for host in (one, two)]
    stale = int(tracker.expect(r"up two 2 (\d+)")[1])
    network.cut("two")
    tracker.expect("a group of 1 formed as generation")
    assert is_alive(stale) == (policy == "continue")
    network.heal("two")
    eventually(lambda: tracker.out.count("up two 2") == 2)
    assert not is_alive(stale)
    assert "two" not in (lab.folder / "saved").read_text()
    lab.touch()
    assert [process.wait() for process in (tracker, *launchers)] == [0, 0, 0]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_job_in_etcd_outlives_its_first_machine(lab, network, number):
    (lab.folder / "hosts").write_text("".join(f"10.77.0.{n} gpu{n}\n" for n in (1, 2, 3)))
    hosts = [network.host(f"gpu{n}", f"10.77.0.{n}", hosts_file="hosts") for n in (1, 2, 3)]
    etcd = Etcd(lab, 1, host="10.77.0.9", prefix=network.host("store", "10.77.0.9"))
    flags = "--state", etcd.url, "--min-workers", 2, "--last-call", 3, "--max-restarts", 1, "--grow"
    code = """
        with bootstrap() as group:
            group.barrier()
            log_tracker(f"generation {group.generation} of {group.world_size}")
            until("go")
        """

    # The others must follow etcd to the new leader, since no heartbeat will end their streams in time.
    env = {"TRACKER_HOSTS": "gpu[1-3]", "TRACKER_HEARTBEAT_TIMEOUT": 600}

    def launch(n):  # With no home in common, and so no token.
        return lab.run(1, code, *flags, prefix=hosts[n], env={**env, "HOME": lab.folder / str(n)})

    first, *others = map(launch, range(3))
    eventually(lambda: first.out.count("generation 0 of 3") == 3)
    if number == signal.SIGKILL:
        network.cut("gpu1")
    first.signal(number)
    eventually(lambda: sum(one.out.count("generation 1 of 2") for one in others) == 2)
    assert all("First failure: rank 0 on gpu1" in one.err for one in others)
    network.heal("gpu1")
    others.append(launch(0))
    eventually(lambda: sum(one.out.count("generation 2 of 3") for one in others) == 3)
    lab.touch()
    assert [one.wait() for one in others] == [0, 0, 0]


def test_a_warm_restart_of_ddp_goes_on_in_the_parked_processes(lab):
    command = "run", "-n", 2, "--max-restarts", 1, "--serve", "--address-file", lab.address_file, "--host", "127.0.0.1"
    script = sys.executable, ROOT / "examples/healing/train.py"
    job = lab.tracker(*command, "--warm", *script, "--pause=0.1", "--steps=10000")
    job.expect("are parked")
    parked = {child.pid for child in psutil.Process(job.pid).children()}
    os.kill(lab.status()["workers"][1]["pid"], signal.SIGKILL)
    job.expect("as generation 1")
    steps = job.out.count("] step")
    eventually(lambda: job.out.count("] step") > steps + 2)
    assert {worker["pid"] for worker in lab.status()["workers"]} <= parked
    assert "cold" not in job.err


def test_a_launcher_that_is_cut_off_while_its_ranks_save_rejoins(lab, network):
    one, two = network.host("one", "10.77.0.1"), network.host("two", "10.77.0.2")
    tracker = lab.serve(2, host=None, prefix=one, env=QUICK)
    slow = SAVES.replace("lambda *_: (", "lambda *_: (print('saving'), time.sleep(3), ")
    command = "run", "--grace", 5, "--address-file", lab.address_file, lab.plain(slow)
    launchers = [lab.tracker(*command, prefix=host, env=QUICK) for host in (one, two)]
    eventually(lambda: tracker.out.count("] up") == 2)
    lab.ask("restart", prefix=one).ends()
    tracker.expect(r"two\] saving")
    network.cut("two")
    launchers[1].expect("waiting up to 60 s for the tracker")
    network.heal("two")
    eventually(lambda: tracker.out.count("] up") == 4)
    lab.touch()
    assert [process.wait() for process in (tracker, *launchers)] == [0, 0, 0]


def test_a_launcher_kills_by_the_trackers_timeouts_and_rejoins(lab, network):
    """By its own, it would take ten minutes to notice."""
    one, two = network.host("one", "10.77.0.1"), network.host("two", "10.77.0.2")
    tracker = lab.serve(1, "--max-restarts", 1, "--heartbeat-timeout", 3, "--resume-timeout", 1, host=None, prefix=one)
    command = "run", "--on-lost-tracker", "kill", "--address-file", lab.address_file, lab.plain(SAVES)
    launcher = lab.tracker(*command, prefix=two, env={"TRACKER_HEARTBEAT_TIMEOUT": 600})
    stale = int(tracker.expect(r"up two 1 (\d+)")[1])
    network.cut("two")
    launcher.expect("waiting up to 60 s for the tracker")
    assert not is_alive(stale)
    network.heal("two")
    eventually(lambda: tracker.out.count("] up") == 2)
    lab.touch()
    assert [tracker.wait(), launcher.wait()] == [0, 0]
