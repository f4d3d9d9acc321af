"""Exceptions from signal handlers, and deadlines that the tracker cannot keep."""

import signal

import pytest

import worker
from support.lab import PATIENCE, eventually, form, in_threads

ALARM = """
class Alarm(Exception): pass
def ring(*ignored): raise Alarm
signal.signal(signal.SIGALRM, ring)
"""


@pytest.mark.parametrize("is_over_meanwhile", [False, True])
def test_after_an_interrupted_collective_only_its_retry_works(lab, embed, is_over_meanwhile):
    tracker = embed(2, address_file=lab.address_file)
    code = f"""{ALARM}
with bootstrap() as group:
    if group.rank == 0:
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        try: group.allgather("a")
        except Alarm:
            if {is_over_meanwhile}: open("go", "w"); until("over")
        for other in (lambda: group.allgather("b"), group.barrier):
            try: print(other())
            except worker.TrackerError as error: print(str(error).partition(":")[0])
        open("go", "w")
    until("go")
    print(group.allgather("a"))
    open("over", "w")
    print(group.allgather("b"))
"""
    first, second = (one.ends().out.splitlines() for one in lab.workers(2, code))
    assert second == ["['a', 'a']", "['b', 'b']"]
    assert first == ["Collectives do not match"] * 2 + second
    assert tracker.done.result(PATIENCE) is None


def test_a_collective_that_met_a_lost_tracker_must_be_retried_too(lab):
    quick = {"TRACKER_HEARTBEAT_TIMEOUT": 1}
    tracker = lab.serve(1, "--resume-timeout", 0.5)
    code = """
        with bootstrap() as group:
            print("in", flush=True); until("go")
            try: group.allgather("a")
            except worker.TrackerLost: print("lost", flush=True)
            until("back")
            try: group.allgather("b")
            except worker.TrackerError as error: print(type(error).__name__)
            print(group.allgather("a"))
        """
    one = lab.worker(code, env=quick)
    one.expect("^in")
    tracker.signal(signal.SIGSTOP)
    lab.touch()
    one.expect("^lost")
    tracker.signal(signal.SIGCONT)
    one.expect("the tracker is back")
    lab.touch("back")
    assert one.ends().out.splitlines()[2:] == ["TrackerError", "['a']"]


def test_the_group_works_on_through_thousands_of_interrupts(lab):
    tracker = lab.serve(1)
    code = f"""{ALARM}
import random
with bootstrap() as group:
    draw, step, interrupts = random.Random(0), 0, 0
    calls = [lambda: group.store.add("n"), lambda: group.store.get("never"), lambda: (log_tracker("x"), flush_logs())]
    while interrupts < 2000:
        try:
            signal.setitimer(signal.ITIMER_REAL, draw.uniform(0.00001, 0.001))
            while interrupts % 4 == 3:
                values = group.allgather(step)
                step += 1
                assert values == [step - 1]
            while True: calls[interrupts % 4]()
        except Alarm: interrupts += 1
    assert int(group.store.get("n", timeout=30)) > 0 < step and flush_logs(30)
    signal.signal(signal.SIGALRM, lambda *_: sys.exit(3))
    signal.setitimer(signal.ITIMER_REAL, 0.01)
    while True: group.store.add("n")
"""
    assert lab.worker(code).ends(3).err == ""
    assert ": exit status 3" in tracker.ends(1).err


def test_a_handler_may_log_and_use_the_store_but_not_start_a_second_collective(lab, embed):
    tracker = embed(2, address_file=lab.address_file)
    code = """
        def save(*ignored):
            try: group.barrier(timeout=600)
            except worker.TrackerError as error: log_tracker(error)
            flush_logs(); group.store.set("handled", "")
        signal.signal(signal.SIGUSR1, save)
        with bootstrap() as group:
            if group.rank: group.store.get("handled")
            group.barrier()
        """
    workers = lab.workers(2, code)
    eventually(lambda: lab.status()["waiting"])
    workers[0].signal(signal.SIGUSR1)
    assert [one.wait() for one in workers] == [0, 0]
    tracker.done.result(PATIENCE)
    assert "is in a collective already" in tracker.records[0].message


def test_a_timeout_covers_the_wait_for_another_threads_collective(embed):
    first, second = form(embed(2), 2)
    waiting = in_threads(1, lambda _: first.barrier())[0]
    eventually(lambda: first._collectives._caller)
    with pytest.raises(worker.WaitTimeout, match="another thread's collective"):
        first.barrier(timeout=0.1)
    second.barrier()
    waiting.result(PATIENCE)


def test_callers_keep_their_own_deadlines_while_the_tracker_is_paused(lab):
    never = {"TRACKER_HEARTBEAT_TIMEOUT": 0}
    tracker = lab.serve(1, env=never)
    code = """
        with bootstrap() as group:
            print("in", flush=True); until("go")
            for call in (lambda: group.barrier(timeout=0.2), lambda: group.store.get("key", timeout=0.2)):
                try: call()
                except worker.WaitTimeout as error: print(error, error.missing, flush=True)
            group.barrier()
        """
    one = lab.worker(code, env=never)
    one.expect("^in")
    tracker.signal(signal.SIGSTOP)
    lab.touch()
    one.expect(r"^Timed out after 0.2 s in barrier.*paused.*\n.*a store call.*\['key'\]$")
    tracker.signal(signal.SIGCONT)
    one.ends()
    tracker.ends()


def test_a_joiner_keeps_its_own_deadline_while_the_tracker_is_paused(lab):
    never = {"TRACKER_HEARTBEAT_TIMEOUT": 0}
    tracker = lab.serve(2, env=never)
    one = lab.worker(env={**never, "TRACKER_TIMEOUT": 3})
    lab.await_joined(1)
    tracker.signal(signal.SIGSTOP)
    assert "JoinTimeout: The group did not form within 3 s. The tracker has not said" in one.ends(1).err
