"""Blame while the tracker or a launcher is down or paused."""

import signal
import time

import pytest

from support.lab import HOST

QUICK = {"TRACKER_HEARTBEAT_TIMEOUT": 2}
STATE = ("--state", "journal")


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_the_earlier_of_two_exceptions_is_the_cause(lab, number, first):
    tracker = lab.serve(2, *STATE)
    code = f"""
        with bootstrap() as group:
            print("in", flush=True); until("go")
            if group.rank != {first}: until("raised"); time.sleep(1); open("both", "w")
            open("raised", "w"); raise KeyError(group.rank)
        """
    for one in lab.workers(2, code):
        one.expect("^in")
    tracker.signal(number)
    lab.touch()
    lab.await_file("both")
    if number == signal.SIGKILL:
        tracker = lab.serve(2, *STATE)
    tracker.signal(signal.SIGCONT)
    assert f"First failure: rank {first} on {HOST}: KeyError: {first}" in tracker.ends(1).err


def test_workers_that_end_cleanly_during_a_pause_are_not_blamed(lab):
    tracker = lab.serve(2, "--resume-timeout", 1, "--linger", "forever", env=QUICK)
    workers = lab.workers(2, "with bootstrap():\n    print('in', flush=True); until('go')", env=QUICK)
    for one in workers:
        one.expect("^in")
    tracker.signal(signal.SIGSTOP)
    for one in workers:
        one.expect("Lost the tracker")
    lab.touch()
    assert [one.wait() for one in workers] == [0, 0]
    tracker.signal(signal.SIGCONT)
    tracker.expect("the tracker was away, and has not heard from ranks 0-1 .* cannot know whether they finished")
    assert "First failure" not in tracker.err
    assert lab.status()["failure"]["rank"] is None


HOLDS_THE_GIL = """
import ctypes
with bootstrap() as group:
    print("in", flush=True)
    if group.rank == 1: ctypes.PyDLL(None).system(b"until [ -e go ]; do sleep 0.1; done")
    try: group.barrier()
    except worker.PeerFailed as error: print(error.rank)
"""


def test_a_worker_that_holds_the_gil_across_a_resume_is_not_called_the_cause(lab):
    tracker = lab.serve(2, *STATE, "--resume-timeout", 1, env=QUICK)
    workers = lab.workers(2, HOLDS_THE_GIL)
    workers[1].expect("^in")
    tracker.kill()
    tracker = lab.serve(2, *STATE, "--resume-timeout", 1, env=QUICK)
    assert "has not heard from rank 1 " in tracker.ends(1).err
    assert "First failure" not in tracker.err
    assert workers[0].ends().out == "in\n-1\n"


def test_under_a_launcher_such_a_worker_goes_on(lab):
    tracker = lab.serve(2, *STATE, "--resume-timeout", 1, env=QUICK)
    launcher = lab.run(2, HOLDS_THE_GIL, "--address-file", lab.address_file)
    tracker.expect(r"rank 1 \S+ in")
    tracker.kill()
    tracker = lab.serve(2, *STATE, "--resume-timeout", 1, env=QUICK)
    time.sleep(3.5)  # Both timeouts pass, after which a worker without a launcher is given up.
    lab.touch()
    tracker.ends()
    launcher.ends()


FAILS_IN_TURN = """
    import atexit, os, signal, sys, time
    def raises(): raise OSError("bad shard")
    def exits(): sys.exit(3)
    def vanishes(): open(f"failed{rank}", "w"); os._exit(3)
    def is_killed(): open(f"failed{rank}", "w"); os.kill(os.getpid(), signal.SIGKILL)
    def raises_and_lingers():
        atexit.register(time.sleep, 0.7)
        raises()
    rank = int(os.environ["RANK"])
    time.sleep(1.5)  # Its probe has spoken by then.
    print("in", flush=True)
    while not os.path.exists(f"go{rank}"): time.sleep(0.01)
    atexit.register(open, f"failed{rank}", "w")
    [SECOND, FIRST][rank]()
    """


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        ("raises", "raises_and_lingers", "OSError: bad shard"),
        ("raises", "vanishes", "OSError: bad shard"),
        ("exits", "raises_and_lingers", "exit status 3"),
        ("vanishes", "raises_and_lingers", "exit status 3"),
        ("is_killed", "raises_and_lingers", "killed by SIGKILL"),
    ],
)
def test_failures_keep_their_order_when_the_launcher_hears_of_them_late(lab, first, second, cause):
    job = lab.run_plain(2, FAILS_IN_TURN.replace("FIRST", first).replace("SECOND", second))
    for rank in (0, 1):
        job.expect(rf"rank {rank} \S+ in")
    job.signal(signal.SIGSTOP)
    for rank, seconds in ((1, 3), (0, 1.5)):
        lab.touch(f"go{rank}")
        lab.await_file(f"failed{rank}")
        time.sleep(seconds)
    job.signal(signal.SIGCONT)
    job.expect(rf"^First failure: rank 1 on \S+ {cause}")
