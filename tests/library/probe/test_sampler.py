"""The sampler and its readers, and what the launcher makes of their samples."""

import json
import math
import queue
import sys
import threading
from multiprocessing.pool import ThreadPool
from types import SimpleNamespace

import pytest

from support.lab import eventually
from tracker.agent.system.clock import Clock
from tracker.agent.watch.probe_peer import ProbePeer
from worker._probe.channel import as_json
from worker._probe.frames import stack_of
from worker._probe.readers.base import Reader, View
from worker._probe.readers.program import Exceptions
from worker._probe.readers.stacks import Profiler, Stack
from worker._probe.sampler import READERS, Sampler
from worker._probe.waits import find_wait
from worker._watch.observer import Observer
from worker._watch.samples import Sample
from worker._watch.state import Sign


def samples(sampler, count):
    return [(sampler.tick(), sampler.sample())[1] for _ in range(count)]


def failing(method, errors=math.inf):
    calls = []

    def fail(self, *arguments):
        calls.append(method)
        if len(calls) <= errors:
            raise KeyError("hf_secret")

    return type("Failing", (Reader,), {"subject": "the weather", method: fail}), calls


@pytest.mark.parametrize("method", ["__init__", "tick", "report"])
def test_a_reader_that_raises_stops_only_itself_and_is_named_once(method):
    reader, calls = failing(method)
    taken = samples(Sampler([reader, *READERS]), 6)
    (stopped,) = [sample["stopped"] for sample in taken if "stopped" in sample]
    assert stopped["the weather"].startswith("KeyError at test_sampler.py:") and "hf_secret" not in str(stopped)
    assert len(calls) == (1 if method == "__init__" else 3)
    assert all(sample["stack"] and "still" in sample for sample in taken)


def test_a_reader_survives_an_error_that_passes():
    reader, calls = failing("report", errors=2)
    assert not any("stopped" in sample for sample in samples(Sampler([reader]), 6))
    assert len(calls) == 6


def test_a_rank_whose_stack_cannot_be_read_is_not_taken_to_be_outside_its_waits():
    observer = Observer(0, 1, 1, 0)
    for readers, is_readable in ((READERS, True), ([one for one in READERS if one is not Stack], False)):
        observer.hear(Sample.read(samples(Sampler(readers), 1)[0], [], 0), 0)
        assert observer.state(0).is_readable == is_readable


@pytest.mark.parametrize("number", [math.inf, -math.inf, math.nan, -1, 1e300])
def test_a_number_that_cannot_be_true_costs_only_itself(number):
    message = {"stack": [("a.py", 1, "f")], "still": number, "standing": 2.5, "wait": {"op": "send", "age": number}}
    for sent in (message, json.loads(as_json(message))):
        sample = Sample.read({**sent, "counts": {"0": number}}, [], 10)
        assert (sample.stack, sample.last[Sign.RAN], sample.wait.op) == ([("a.py", 1, "f")], 7.5, "send")
        assert (sample.last[Sign.ADVANCED], sample.wait.since, sample.counts) == (10, 10, {})


def test_a_stack_that_begins_in_a_function_as_a_greenlets_does_is_no_ending():
    taken = []
    (thread := threading.Thread(target=lambda: taken.extend(samples(Sampler(), 1)))).start()
    thread.join()
    assert taken[0]["stack"][-1][2] != "<module>"
    assert not (taken[0].get("is_leaving") or taken[0]["is_exiting"])


def test_an_exception_that_was_only_printed_is_not_uncaught(monkeypatch):
    def finaliser():
        yield 1 / 0

    try:
        next(finaliser())
    except ZeroDivisionError as error:  # Like the frame that Cython makes up, a generator's has no caller.
        monkeypatch.setattr(sys, "last_value", error.with_traceback(error.__traceback__.tb_next), raising=False)
    assert not samples(Sampler(), 1)[0].get("raised")


def test_the_launcher_hears_of_an_exit_and_never_takes_it_for_a_failure():
    peer = ProbePeer(SimpleNamespace(pid=1), {"pid": 1, "thread": 2, "is_helper": False}, Clock(), lambda *news: None)
    peer.hear({"is_answer": False, "is_exiting": False})
    assert not peer.is_exiting
    peer.hear({"is_answer": False, "is_exiting": True, "stack": [("train.py", 9, "step")]})
    assert (peer.is_exiting, peer.has_ended, peer.sample.is_leaving) == (True, False, False)
    peer.hear({"has_ended": True, "raised": {"cause": "KeyError", "age": 0, "is_uncaught": True}})
    assert (peer.uncaught.cause, peer.sample.is_leaving, peer.sample.stack) == ("KeyError", True, [])


def test_two_calls_on_one_line_are_not_one_call_that_spins():
    gate, view = queue.SimpleQueue(), View()
    (thread := threading.Thread(target=lambda: (gate.get(), gate.get()), daemon=True)).start()
    view.thread, glances = thread.ident, Profiler(view)

    def glance_until(is_done):
        view.now += 1
        eventually(lambda: glances.glance() or is_done())

    glance_until(lambda: stack_of(thread.ident)[0][2] == "<lambda>" and not glances.glance())
    gate.put(None)
    glance_until(lambda: view.stepped_at == 2)
    gate.put(None)
    assert view.stirred_at == 1


def test_an_exception_that_the_standard_library_waits_in_is_not_the_scripts():
    with ThreadPool(1) as pool:
        sampler = Sampler([Exceptions])

        def task(_):
            eventually(lambda: sys._current_exceptions()[threading.main_thread().ident] not in (None, (None,) * 3))
            return samples(sampler, 1)[0]

        assert "raised" not in next(pool.imap(task, [0]))


def test_the_helpers_of_jax_for_several_hosts_are_waits():
    file = "/site-packages/jax/experimental/multihost_utils.py"
    assert find_wait([(file, 1, "_pjit"), (file, 2, "process_allgather"), ("a.py", 3, "f")]) == (1, "a JAX computation")
