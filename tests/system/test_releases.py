"""Mixed jobs: each part may be of an earlier release. `make test-all` installs those from this project's history."""

import sys
from pathlib import Path

import pytest

from support import journalled_job
from support.etcd import Etcd
from support.lab import HOST, ROOT, eventually, free_port

TODAY, OLD = Path(sys.executable).parent, ROOT / ".venv-b01de22/bin"
pytestmark = pytest.mark.skipif(not OLD.exists(), reason="needs `make .venv-b01de22/ready`")

WORK = """
with bootstrap() as group:
    assert group.allgather(group.rank) == list(range(group.world_size)) == [peer.rank for peer in group.peers]
    group.store.add("n"); group.barrier()
    assert group.store.get("n") == b"%d" % group.world_size
    try: group.store.get("never", timeout=0.1)
    except worker.WaitTimeout: log_tracker(f"generation {group.generation}", rank=group.rank); flush_logs()
    group.barrier()
    if (group.rank, group.generation) == (1, 0): raise KeyError("boom")
    group.barrier()
"""
RETRIED = f"""
for _ in range(2):
    try: exec({WORK!r}); break
    except (KeyError, worker.PeerFailed) as error: print(error)
"""


def serve(lab, release, size, *flags):
    where = "--host", "127.0.0.1", "--address-file", lab.address_file
    process = lab.start(release / "tracker", "serve", "-n", size, *where, *flags)
    process.expect("^export |standing by")
    return process


def start_worker(lab, release, code, task):
    variables = {"TRACKER_ADDRESS_FILE": lab.address_file, "TRACKER_TASK_ID": task}
    return lab.start(release / "python", lab.script(code), env=variables)


def check_story(tracker, size):
    lines = [(rank, text) for rank, text in tracker.ends().messages if text.startswith("generation")]
    assert sorted(lines) == [(rank, f"generation {n} rank={rank}") for rank in range(size) for n in range(2)]
    assert tracker.err.count("First failure") == tracker.err.count(f"First failure: rank 1 on {HOST}: KeyError") == 1


def test_the_release_is_what_runs(lab):
    assert "worker/_link.py" in lab.start(OLD / "python", "-c", "import worker._link as m; print(m)").ends().out


@pytest.mark.parametrize("serving", [TODAY, OLD], ids=["today's tracker", "its tracker"])
def test_workers_of_both_releases_share_a_job(lab, serving):
    tracker = serve(lab, serving, 4, "--max-restarts", 1)
    releases = [TODAY, OLD, TODAY, OLD] if serving == TODAY else [OLD, TODAY, OLD, TODAY]
    workers = [start_worker(lab, release, RETRIED, task) for task, release in enumerate(releases)]
    check_story(tracker, 4)
    assert all("boom" in one.ends().out for one in workers)


@pytest.mark.parametrize("serving", [TODAY, OLD], ids=["today's tracker", "its tracker"])
@pytest.mark.parametrize("library", [TODAY, OLD], ids=["today's library", "its library"])
def test_launchers_of_both_releases_share_a_job(lab, serving, library):
    tracker = serve(lab, serving, 4, "--max-restarts", 1)
    command = "run", "-n", 2, "--address-file", lab.address_file, "--", library / "python", lab.script(WORK)
    launchers = [
        lab.start(release / "tracker", *command, env={"TRACKER_TASK_ID": task})
        for task, release in enumerate([OLD, TODAY] if library == TODAY else [TODAY, OLD])
    ]
    check_story(tracker, 4)
    assert [one.wait() for one in launchers] == [0, 0]


@pytest.mark.parametrize("kind", ["sqlite", "etcd"])
def test_its_journal_is_resumed_by_todays_tracker(lab, kind):
    flags = "--port", free_port(), "--log-file", "log", "--state", Etcd(lab, 1).url if kind == "etcd" else "journal"
    old = serve(lab, OLD, 3, *flags)
    workers = [start_worker(lab, release, journalled_job.CODE, task) for task, release in enumerate([OLD, TODAY, OLD])]
    old.expect(r"\] 5\.0$")
    if kind == "sqlite":
        assert "in use" in lab.tracker("serve", "-n", 3, *flags).ends(2).err
    old.kill()
    tracker = serve(lab, TODAY, 3, *flags)
    tracker.expect("resuming the running job")
    lab.touch()
    lab.touch("release")
    assert journalled_job.check(workers, lab.folder / "log") >= 5
    tracker.ends()


@pytest.mark.parametrize(("serving", "asking"), [(TODAY, OLD), (OLD, TODAY)], ids=["its commands", "its tracker"])
def test_commands_look_in_on_the_other_release(lab, serving, asking):
    tracker = serve(lab, serving, 1)
    one = start_worker(lab, asking, "with bootstrap() as group: log_tracker('up'); group.store.get('never')", 0)
    eventually(lambda: tracker.messages)
    for command, words in (("status", "running"), ("logs", "up"), ("stacks", "store.get"), ("stop", "stopping")):
        assert words in lab.start(asking / "tracker", command, "--address-file", lab.address_file).ends().out
    assert (tracker.wait(), one.wait()) == (1, 1)


def test_its_pickled_errors_load_today(lab):
    values = "[worker.PeerFailed('m', 3), worker.Peer(0, 'h', None, None, {})]"
    lab.start(OLD / "python", "-c", f"import pickle, worker; pickle.dump({values}, open('p', 'wb'))").ends()
    code = """
        import pickle
        error, peer = pickle.load(open("p", "rb"))
        print(type(error) is worker.PeerFailed, error.rank, peer.host)
        """
    assert lab.python(code).ends().out == "True 3 h\n"


def test_a_value_that_its_tracker_would_refuse_is_refused_before_it_is_sent(lab):
    serve(lab, OLD, 1)
    code = (
        "with bootstrap() as group:\n    try: group.allgather(bytes(8 * 2**20))\n    except ValueError: group.barrier()"
    )
    start_worker(lab, TODAY, code, 0).ends()
