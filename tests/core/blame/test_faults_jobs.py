"""The failures of docs/diagnosis.md, with real processes."""

import re
import signal
import textwrap
import time

import pytest

from support.lab import HOST, IDLE, PATIENCE, PROMPTLY, eventually

QUICK = {"TRACKER_HEARTBEAT_TIMEOUT": 2}
# For jobs in which only the dead lose their connections, so that nobody has to be back in time.
NO_RETURN = ("--resume-timeout", 0.2)
BLAMES_2 = f"First failure: rank 2 on {HOST}: "


def test_everyone_names_the_same_exception_with_its_traceback_and_last_lines(lab):
    tracker = lab.serve(3, "--linger", "forever")
    workers = lab.workers(
        3,
        """
        group = bootstrap()
        if group.rank == 2:
            log_tracker("loading shard 7")
            raise OSError("bad shard")
        try: group.barrier()
        except worker.PeerFailed as error: print(error.rank, error.host, error.cause, error.restarting); raise
        """,
    )
    for survivor in workers[:2]:
        assert survivor.ends(1).out == f"2 {HOST} OSError: bad shard False\n"
        assert f"tracker: rank {workers.index(survivor)}: {BLAMES_2}" in survivor.err
    tracker.expect(f"^{BLAMES_2}OSError: bad shard\n  Traceback(.*\n)+  Its last lines:\n    loading shard 7")
    failure = lab.status()["failure"]
    assert (failure["rank"], failure["host"], failure["cause"]) == (2, HOST, "OSError: bad shard")
    assert 'raise OSError("bad shard")' in failure["traceback"]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_killed_or_frozen_worker_is_named(lab, number):
    tracker = lab.serve(3, *NO_RETURN) if number == signal.SIGKILL else lab.serve(3, "--resume-timeout", 1, env=QUICK)
    workers = lab.idle_group(3)
    workers[2].signal(number)
    for process in (tracker, *workers[:2]):
        assert f"{BLAMES_2}silence" in process.ends(1).err
    assert lab.published.state == "failed"


def test_the_death_is_blamed_rather_than_the_errors_it_causes(lab):
    tracker = lab.serve(3, "--resume-timeout", 1)
    lab.workers(
        3,
        """
        import socket
        with bootstrap() as group:
            server = socket.create_server(("127.0.0.1", 0))
            link = socket.create_connection(tuple(group.broadcast(server.getsockname(), root=2)))
            group.barrier()
            if group.rank == 2: os.kill(os.getpid(), 9)
            link.recv(1)
        """,
    )
    assert BLAMES_2 in tracker.ends(1).err
    assert "ranks 0-1: ConnectionResetError" in tracker.err


def test_a_forked_child_does_not_keep_its_dead_parent_alive(lab):
    tracker = lab.serve(1, "--heartbeat-timeout", 600, *NO_RETURN)
    lab.worker("bootstrap()\nif os.fork(): os.kill(os.getpid(), 9)\nuntil('go'); os._exit(0)")
    try:
        assert "First failure: rank 0" in tracker.ends(1).err
    finally:
        lab.touch()


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("bootstrap()", None),
        ("with bootstrap(): sys.exit(0)", None),
        ("with bootstrap(): sys.exit(3)", "exit status 3"),
        ("import threading\nthreading.Thread(target=lambda: (bootstrap(), 1 / 0)).start()", "ZeroDivisionError"),
        *(
            (
                f"import multiprocessing\ndef work(): bootstrap(); {ending}\n"
                f"if __name__ == '__main__': multiprocessing.get_context('{method}').Process(target=work).start()",
                cause,
            )
            for method in ("fork", "spawn")
            for ending, cause in (("", None), ("1 / 0", "(ZeroDivisionError|exit status 1)"))
        ),
    ],
)
def test_how_a_process_ends_decides_the_outcome(lab, embed, code, cause):
    tracker = embed(1, address_file=lab.address_file)
    lab.worker(code)
    error = tracker.done.exception(PATIENCE)
    assert re.match(f"First failure: rank 0 on {HOST}: {cause}", str(error)) if cause else error is None


def test_a_worker_that_holds_the_gil_is_not_declared_dead(lab):
    tracker = lab.serve(1, "--heartbeat-timeout", 1.5, "--resume-timeout", 0.5)
    lab.worker("import ctypes\nwith bootstrap() as group: ctypes.PyDLL(None).sleep(3); group.barrier()").ends()
    tracker.ends()


def test_a_paused_tracker_blames_nobody(lab):
    tracker = lab.serve(3, "--resume-timeout", 1, env=QUICK)
    workers = lab.workers(3, "with bootstrap(): print('in', flush=True); until('go')", env=QUICK)
    for one in workers:
        one.expect("^in")
    tracker.signal(signal.SIGSTOP)
    for one in workers:
        one.expect("Lost the tracker")  # The pause has outlasted both timeouts.
    tracker.signal(signal.SIGCONT)
    for one in workers:
        one.expect("the tracker is back")
    time.sleep(1)  # A resume timeout that had been left running would end now.
    assert [one["state"] for one in lab.status()["workers"]] == ["running"] * 3
    lab.touch()
    assert "the job has finished" in tracker.ends().err


def test_a_worker_killed_while_the_group_forms_frees_its_seat(lab, embed):
    tracker = embed(2, address_file=lab.address_file)
    first = lab.worker(task=1)
    lab.await_joined(1)
    first.kill()
    lab.await_joined(0)
    lab.workers(2)
    assert (tracker.done.result(PATIENCE), len(tracker.records)) == (None, 2)


def test_a_duplicate_id_does_not_harm_a_running_job(lab, embed):
    tracker = embed(2, address_file=lab.address_file)
    lab.idle_group(2)
    assert "Rejected (duplicate)" in lab.worker(task=1).ends(1).err
    lab.touch()
    assert tracker.done.result(PATIENCE) is None


def test_on_failure_exits_native_code_or_calls_back(lab, embed):
    embed(3, address_file=lab.address_file)
    stuck = lab.worker("import ctypes\nbootstrap(on_failure='exit'); ctypes.CDLL(None).sleep(600)", task=0)
    told = lab.worker("bootstrap(on_failure=lambda error: open(f'told {error.rank}', 'w')); until('told 2')", task=1)
    lab.worker("bootstrap(); 1 / 0", task=2)
    assert BLAMES_2 in stuck.ends(1).err
    told.ends()


def test_a_lost_tracker_makes_calls_raise_and_training_goes_on(lab):
    tracker = lab.serve(1, *NO_RETURN)
    survivor = lab.worker("""
        group = bootstrap(on_failure="exit")
        print("in", flush=True)
        try: group.store.get("never")
        except worker.TrackerLost: log_tracker("still training")
        """)
    survivor.expect("^in")
    tracker.kill()
    assert "[rank 0] still training" in survivor.ends().err


def test_a_worker_of_an_earlier_run_is_not_taken_for_a_new_trackers(lab):
    old = lab.serve(1, "--resume-timeout", 30)
    stray = lab.worker("group = bootstrap()\nwhile True: log_tracker('old'); group.check(); time.sleep(0.05)")
    old.expect("old$")
    old.kill()
    new = lab.serve(1, "--port", lab.port)
    assert "TrackerLost" in stray.ends(1).err
    assert "another tracker instance" in stray.err
    assert (lab.status()["joined"], new.out) == (0, "")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_the_tracker_and_tells_the_workers(lab, number):
    tracker = lab.serve(1)
    (told,) = lab.idle_group(1)
    tracker.signal(number)
    assert "Traceback" not in tracker.ends(128 + number).err
    assert f"TrackerLost: The job was stopped by {number.name}" in told.ends(1).err


@pytest.mark.parametrize("size", [None, 3, 2], ids=["connecting", "forming", "in a barrier"])
def test_ctrl_c_ends_any_wait(lab, embed, size):
    if size:
        embed(size, address_file=lab.address_file)
        lab.worker(IDLE)
    code = """
        signal.signal(signal.SIGINT, signal.default_int_handler)
        group = bootstrap(); print("waiting", flush=True); group.barrier()
        """
    waiter = lab.worker(code if size else PROMPTLY + textwrap.dedent(code))
    waiter.expect("waiting")
    waiter.signal(signal.SIGINT)
    assert waiter.ends(-signal.SIGINT, seconds=10).err.endswith("KeyboardInterrupt\n")


RESILIENT = """
while True:
    try:
        with bootstrap() as group:
            print("generation", group.generation, "rank", group.rank, "of", group.world_size, flush=True)
            assert group.store.add("seen", 1) <= group.world_size
            if group.generation == 0: group.store.get("never")
            break
    except worker.PeerFailed as error:
        assert error.restarting
"""


def test_bare_workers_restart_and_keep_their_ranks(lab):
    tracker = lab.serve(3, "--max-restarts", 1, *NO_RETURN)
    workers = lab.workers(3, RESILIENT)
    workers[1].expect("generation 0")
    workers[1].kill()
    workers[1] = lab.worker(RESILIENT, task=1)
    assert [one.ends().out.splitlines()[-1] for one in workers] == [f"generation 1 rank {n} of 3" for n in range(3)]
    assert "First failure: rank 1" in tracker.ends().err


def test_a_spare_steps_in_and_an_unused_one_hears_finished(lab):
    tracker = lab.serve(2, "--max-restarts", 1, "--spares", 2, *NO_RETURN)
    workers = lab.workers(2, RESILIENT)
    workers[1].expect("generation 0")
    spares = [lab.worker(RESILIENT, task) for task in ("s1", "s2")]
    eventually(lambda: len(lab.status()["workers"]) == 4)
    workers[1].kill()
    tracker.ends()
    used, unused = sorted(spares, key=lambda spare: spare.wait())
    assert (used.out, "Rejected (finished)" in unused.err) == ("generation 1 rank 1 of 2\n", True)


def test_the_group_shrinks_to_min_workers(lab):
    tracker = lab.serve(2, "--max-restarts", 1, "--min-workers", 1, "--last-call", 2, *NO_RETURN)
    workers = lab.workers(2, "import worker._client.dial; print('loaded', flush=True); until('go')" + RESILIENT)
    for one in workers:
        one.expect("^loaded")  # However slowly they start, both then join within the last call.
    lab.touch()
    workers[0].expect("generation 0 rank 0 of 2")
    workers[0].kill()
    assert workers[1].ends().out.endswith("generation 1 rank 0 of 1\n")
    tracker.ends()


def test_stacks_shows_the_odd_rank_first_and_lists_the_frozen(lab, embed):
    embed(4, address_file=lab.address_file)
    workers = lab.workers(
        4,
        """
        def read_shard(): print("stuck", flush=True); time.sleep(600)
        group = bootstrap()
        read_shard() if group.rank == 2 else group.barrier()
        """,
    )
    workers[2].expect("stuck")
    eventually(lambda: (lab.status()["waiting"] or {}).get("missing") == [2])
    workers[3].signal(signal.SIGSTOP)
    odd, alike, frozen = lab.ask("stacks").ends().out.split("\n\n")
    assert (odd.splitlines()[0], alike.splitlines()[0]) == ("rank 2:", "ranks 0-1:")
    assert "in read_shard" in odd
    assert frozen.startswith("rank 3: no answer")
    assert "ranks 0-1" not in lab.ask("stacks", "--rank", 2).ends().out


def test_a_stuck_worker_of_an_earlier_generation_keeps_no_finished_job_alive(lab):
    tracker = lab.serve(2, "--max-restarts", 1)
    lab.workers(2, "if bootstrap().rank: time.sleep(600)\n1 / 0")
    tracker.expect("restarting")
    lab.workers(2)
    tracker.ends()
