import contextlib
import re
import socket
import sys
import time

import pytest

from support.lab import ROOT, eventually
from tracker.xgboost import RabitTracker

xgboost = pytest.importorskip("xgboost")
EXAMPLE = ROOT / "examples/train_xgboost.py"
TRAIN = "from train_xgboost import train; train()"


def unmodified(lab, arguments, task, body=TRAIN, **options):
    context = f"xgboost.collective.CommunicatorContext(**{arguments}, dmlc_task_id='{task}')"
    code = f"import xgboost\nwith {context}:\n    {body}"
    return lab.start(sys.executable, "-uc", code, env={"PYTHONPATH": EXAMPLE.parent}, **options)


def door(tracker, host="127.0.0.1"):
    return {"dmlc_tracker_uri": host, "dmlc_tracker_port": int(tracker.expect(r"may connect to port (\d+)")[1])}


def models(*processes):
    return [digest for one in processes for digest in re.findall(r"model (\w+)", one.ends().out)]


def test_every_route_gives_the_model_of_xgboosts_own_tracker(lab):
    found = []
    for kind in (xgboost.tracker.RabitTracker, RabitTracker):
        rabit = kind(3, "127.0.0.1", sortby="task")
        rabit.start()
        found += models(*[unmodified(lab, rabit.worker_args(), task) for task in range(3)])
        rabit.wait_for(60)
        rabit.free()
    tracker = lab.serve(3, "--xgboost-port", 0)
    found += models(*[unmodified(lab, door(tracker), task) for task in range(3)])
    assert [rank for rank, text in tracker.ends().messages if "train-rmse" in text] == [0] * 5
    found += models(lab.tracker("run", "-n", 3, sys.executable, EXAMPLE))
    lab.serve(3)
    found += models(
        *(lab.start(sys.executable, EXAMPLE, env={"TRACKER_ADDRESS_FILE": lab.address_file}) for _ in range(3))
    )
    assert found == found[:1] * 15


def test_unmodified_workers_get_order_status_a_freed_seat_and_a_harmless_refusal(lab):
    tracker = lab.serve(2, "--xgboost-port", 0)
    wait = "import os, time\n    while not os.path.exists('go'): time.sleep(0.05)\n    "

    def start(task):
        return unmodified(lab, door(tracker), task, rf"{wait}xgboost.collective.communicator_print(r'{task} C:\users')")

    doomed = start(2)
    lab.await_joined(1)
    doomed.kill()
    lab.await_joined(0)
    workers = [start(10), start(2)]
    lab.await_joined(2)
    with socket.create_connection(tuple(door(tracker).values())) as stray:
        stray.sendall(b"GET / HTTP/1.1\r\n")
        assert "XGBoostError" in start(3).ends(1).err
    assert [worker["state"] for worker in lab.status()["workers"]] == ["unknown"] * 2
    lab.touch()
    assert sorted(tracker.ends().messages) == [(0, r"2 C:\users"), (1, r"10 C:\users")]
    assert [one.wait() for one in workers] == [0, 0]


@pytest.mark.parametrize("restarted", [False, True])
def test_an_abort_works(lab, restarted):
    flags = "--xgboost-port", 0, "--state", "journal"
    tracker = lab.serve(2, *flags)
    workers = [unmodified(lab, door(tracker), task, "print('in'); import time; time.sleep(600)") for task in range(2)]
    for one in workers:
        one.expect("^in")
    if restarted:
        tracker.kill()
        lab.serve(2, *flags)
    lab.ask("stop").ends()
    assert [one.wait() for one in workers] == [255, 255]


def test_a_signalled_error_is_the_first_failure(lab):
    rabit = RabitTracker(1, "127.0.0.1")
    rabit.start()
    unmodified(lab, rabit.worker_args(), 0, "xgboost.collective.signal_error(); import time; time.sleep(600)").ends(255)
    with pytest.raises(ValueError, match=r"First failure: rank 0 .* XGBoost signalled an error"):
        rabit.wait_for(60)


def test_the_stand_ins_errors_are_value_errors():
    with pytest.raises(ValueError, match="sortby"):
        RabitTracker(1, "127.0.0.1", sortby="rack")
    rabit = RabitTracker(1, "127.0.0.1", timeout=2)
    rabit.start()
    for call, words in (
        (rabit.start, "already"),
        (lambda: rabit.wait_for(1), "Timeout waiting for the tracker"),
        (rabit.wait_for, "did not form"),
    ):
        with pytest.raises(ValueError, match=words):
            call()
    rabit.free()
    rabit.free()


@pytest.mark.parametrize(("fault", "cause"), [("1 / 0", "ZeroDivisionError"), ("os.kill(os.getpid(), 9)", "silence")])
def test_the_communicator_gives_real_blame(lab, fault, cause):
    tracker = lab.serve(3)
    code = f"""
        import numpy, worker.xgboost
        from xgboost import collective
        with worker.xgboost.communicator() as group:
            assert collective.get_rank() == group.rank
            collective.allreduce(numpy.ones(1), collective.Op.SUM)
            if group.rank == 1: {fault}
            collective.allreduce(numpy.ones(1), collective.Op.SUM)
        """
    workers = lab.workers(3, code)
    tracker.ends(1).expect(rf"First failure: rank 1 on \S+ {cause}")
    assert all(one.wait() for one in workers)


def test_the_port_admits_only_allowed_networks_and_seated_machines(lab, network):
    one, two = network.host("one", "10.77.0.1"), network.host("two", "10.77.0.2")
    tracker = lab.serve(2, "--xgboost-port", 0, host=None, prefix=one)
    stranger = unmodified(lab, door(tracker, "10.77.0.1"), 0, prefix=two)
    eventually(lambda: "--xgboost-allow" in tracker.err)
    stranger.kill()
    by_file = {"TRACKER_ADDRESS_FILE": lab.address_file}
    assert len(set(models(*[lab.start(sys.executable, EXAMPLE, env=by_file, prefix=host) for host in (one, two)]))) == 1
    tracker = lab.serve(2, "--xgboost-port", 0, "--xgboost-allow", "10.77.0.0/24", host=None, prefix=one)
    near, far = (
        unmodified(lab, door(tracker), 0, prefix=one),
        unmodified(lab, door(tracker, "10.77.0.1"), 1, prefix=two),
    )
    assert len(set(models(near, far))) == 1


def test_the_communicator_outlives_a_tracker_with_a_journal(lab):
    tracker = lab.serve(1, "--state", "journal")
    code = """
        import worker.xgboost, xgboost
        with worker.xgboost.communicator() as group:
            group.barrier(); print("in", flush=True); until("go")
            xgboost.collective.communicator_print("after")
        """
    lab.worker(code).expect("^in")
    tracker.kill()
    tracker = lab.serve(1, "--state", "journal")
    lab.touch()
    assert tracker.ends().messages == [(0, "after")]


def test_the_stand_ins_errors_have_the_originals_types_and_name_no_flag():
    def story(kind):
        with socket.create_server(("127.0.0.1", 0)) as taken:
            patient, early = kind(1, "127.0.0.1", timeout=1), kind(1, "127.0.0.1")
            time.sleep(1.3)
            started = time.monotonic()
            patient.start()
            early.start()
            for call in (
                lambda: kind(1, "127.0.0.1", taken.getsockname()[1]),
                lambda: kind(1, "a..b"),
                lambda: kind(0, None),
                patient.wait_for,
                early.free,
            ):
                with pytest.raises((ValueError, OSError)) as caught:
                    call()
                yield caught.value
            assert time.monotonic() - started > 0.9
            with contextlib.suppress(ValueError):
                patient.free()

    for theirs, ours in zip(list(story(xgboost.tracker.RabitTracker)), list(story(RabitTracker)), strict=True):
        assert isinstance(ours, (socket.gaierror, type(theirs))) and isinstance(ours, ValueError)
        assert not re.search(r"(?<!\w)-[-n]", str(ours))
        matched = r"Failed to bind socket|Failed to accept connection|Poll timeout"
        assert set(re.findall(matched, str(theirs))) == set(re.findall(matched, str(ours)))


def test_a_program_that_ends_while_a_daemon_thread_waits_is_quiet(lab):
    code = """
        import threading
        from tracker.xgboost import RabitTracker
        rabit = RabitTracker(2, "127.0.0.1"); rabit.start()
        threading.Thread(target=rabit.wait_for, daemon=True).start()
        """
    assert [one.ends().err for one in [lab.python(code) for _ in range(4)]] == [""] * 4


@pytest.mark.parametrize(("name", "addresses"), [(f"{'n' * 60}.long.name", "10.77.0.{}"), ("first", "fd77::{}")])
def test_the_ring_forms_whatever_the_first_host_is_called(lab, network, name, addresses):
    (lab.folder / "names").write_text(f"{addresses.format(1)} {name}\n{addresses.format(2)} two\n")
    hosts = [network.host(host, addresses.format(n), hosts_file="names") for n, host in enumerate(("one", "two"), 1)]
    launchers = [lab.tracker("run", "--hosts", f"{name},two", EXAMPLE, prefix=host) for host in hosts]
    first, second = models(*launchers)
    assert first == second


def test_dask_trains_through_the_stand_in(lab):
    pytest.importorskip("distributed")
    out = lab.start(sys.executable, ROOT / "examples/train_dask.py").ends().out
    assert re.search(r"^tracker\.xgboost\n(?s:.*)\[rank 0 \S+\] .*train-rmse(?s:.*)^5 trees", out, re.M)
