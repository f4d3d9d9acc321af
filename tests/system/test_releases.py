"""Mixed jobs: each part may be of an earlier release. `make test-all` installs those from this project's history."""

import json
import sys
from pathlib import Path

import pytest

from support import journalled_job
from support.etcd import Etcd
from support.lab import HOST, ROOT, eventually, free_port

TODAY, FIRST, LAST = Path(sys.executable).parent, ROOT / ".venv-b01de22/bin", ROOT / ".venv-0716cd0/bin"
pytestmark = pytest.mark.skipif(
    not (FIRST.exists() and LAST.exists()), reason="needs `make .venv-b01de22/ready .venv-0716cd0/ready`"
)


def named(value):
    return (
        ("today" if value == TODAY else value.parent.name.removeprefix(".venv-")) if isinstance(value, Path) else None
    )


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


def check_story(lab, tracker, size, serving):
    lines = [(rank, text) for rank, text in tracker.ends().messages if text.startswith("generation")]
    assert sorted(lines) == [(rank, f"generation {n} rank={rank}") for rank in range(size) for n in range(2)]
    assert tracker.err.count("First failure") == tracker.err.count(f"First failure: rank 1 on {HOST}: KeyError") == 1
    if serving == TODAY:
        assert [failure["kind"] for failure in lab.json("report")["failures"]] == ["exception"]


@pytest.mark.parametrize(("release", "module"), [(FIRST, "worker._link"), (LAST, "tracker.core.standing")], ids=named)
def test_the_release_is_what_runs(lab, release, module):
    found = lab.start(release / "python", "-c", f"import {module} as m; print(m.__file__)").ends().out
    assert Path(found.strip()).resolve().is_relative_to(release.parent.resolve())


# Each job has all three releases in it, and the first that is listed has the rank that fails.
@pytest.mark.parametrize(
    ("serving", "releases"),
    [
        (TODAY, [FIRST, LAST, TODAY]),
        (TODAY, [LAST, TODAY, FIRST]),
        (FIRST, [TODAY, FIRST, LAST]),
        (LAST, [TODAY, FIRST, LAST]),
    ],
    ids=named,
)
def test_workers_of_all_releases_share_a_job(lab, serving, releases):
    tracker = serve(lab, serving, 3, "--max-restarts", 1)
    workers = [start_worker(lab, release, RETRIED, task) for task, release in zip((1, 0, 2), releases, strict=True)]
    check_story(lab, tracker, 3, serving)
    assert all("boom" in one.ends().out for one in workers)


# Each pair is a launcher's release and its children's. The first pair has the rank that fails.
@pytest.mark.parametrize(
    ("serving", "pairs"),
    [
        (TODAY, [(FIRST, TODAY), (TODAY, FIRST), (LAST, LAST)]),
        (TODAY, [(LAST, TODAY), (TODAY, LAST), (FIRST, FIRST)]),
        (TODAY, [(TODAY, FIRST), (TODAY, TODAY)]),
        (FIRST, [(TODAY, FIRST), (FIRST, TODAY), (TODAY, TODAY)]),
        (LAST, [(TODAY, LAST), (LAST, TODAY), (TODAY, TODAY)]),
    ],
    ids=named,
)
def test_launchers_of_all_releases_share_a_job(lab, serving, pairs):
    tracker = serve(lab, serving, 2 * len(pairs), "--max-restarts", 1)
    run = "run", "-n", 2, "--address-file", lab.address_file, "--"
    launchers = [
        lab.start(release / "tracker", *run, library / "python", lab.script(WORK), env={"TRACKER_TASK_ID": task})
        for task, (release, library) in enumerate(pairs)
    ]
    check_story(lab, tracker, 2 * len(pairs), serving)
    assert [one.wait() for one in launchers] == [0] * len(pairs)


@pytest.mark.parametrize(
    ("release", "kind"), [(FIRST, "sqlite"), (FIRST, "etcd"), (LAST, "sqlite"), (LAST, "etcd")], ids=named
)
def test_its_journal_is_resumed_by_todays_tracker(lab, release, kind):
    flags = "--port", free_port(), "--log-file", "log", "--state", Etcd(lab, 1).url if kind == "etcd" else "journal"
    old = serve(lab, release, 3, *flags)
    workers = [start_worker(lab, one, journalled_job.CODE, task) for task, one in enumerate([FIRST, TODAY, LAST])]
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


def test_a_failure_in_the_last_releases_journal_and_record_is_carried_on(lab):
    flags = "--port", free_port(), "--state", "journal", "--max-restarts", 1
    old = serve(lab, LAST, 1, *flags)
    start_worker(lab, LAST, "with bootstrap(): raise KeyError('first')", 0).ends(1)
    eventually(lambda: [one["event"] for one in lab.json("report")["events"]] == ["failure", "restarting"])
    old.kill()
    tracker = serve(lab, TODAY, 1, *flags)
    assert lab.status()["failure"]["cause"] == "KeyError: 'first'"
    start_worker(lab, TODAY, "with bootstrap(): sys.exit(3)", 0).ends(3)
    tracker.ends(1)
    told = lab.json("report")
    assert (told["outcome"], [failure["kind"] for failure in told["failures"]]) == ("failed", [None, "exit"])
    its_own = json.loads(lab.start(LAST / "tracker", "report", "--json").ends().out)
    assert (its_own["phase"], its_own["events"]) == ("failed", told["events"])


def test_the_last_releases_record_reads_as_it_did_and_says_what_it_cannot_know(lab):
    job = lab.start(LAST / "tracker", "run", "--", "sh", "-c", "echo up; exec sleep 600")
    job.expect("up$")
    eventually(lambda: lab.json("ls"))
    lab.tracker("stop").ends()
    job.ends(1)
    then, now = (lab.start(release / "tracker", "report").ends().out for release in (LAST, TODAY))
    assert {line for line in then.splitlines() if "Useful" not in line} <= set(now.splitlines())
    assert "Useful   at most" in now and "No step was recorded" in now
    assert lab.json("report")["outcome"] == "stopped"


@pytest.mark.parametrize(
    ("serving", "asking"), [(TODAY, FIRST), (FIRST, TODAY), (TODAY, LAST), (LAST, TODAY)], ids=named
)
def test_commands_look_in_on_the_other_release(lab, serving, asking):
    tracker = serve(lab, serving, 1)
    one = start_worker(lab, asking, "with bootstrap() as group: log_tracker('up'); group.store.get('never')", 0)
    eventually(lambda: tracker.messages)
    for command, words in (("status", "running"), ("logs", "up"), ("stacks", "store.get"), ("stop", "stopping")):
        assert words in lab.start(asking / "tracker", command, "--address-file", lab.address_file).ends().out
    assert (tracker.wait(), one.wait()) == (1, 1)


@pytest.mark.parametrize("release", [FIRST, LAST], ids=named)
def test_its_pickled_errors_load_today(lab, release):
    values = "[worker.PeerFailed('m', 3), worker.Peer(0, 'h', None, None, {})]"
    lab.start(release / "python", "-c", f"import pickle, worker; pickle.dump({values}, open('p', 'wb'))").ends()
    code = """
        import pickle
        error, peer = pickle.load(open("p", "rb"))
        print(type(error) is worker.PeerFailed, error.rank, repr(error.kind), peer.host)
        """
    assert lab.python(code).ends().out == "True 3 '' h\n"


def test_a_value_that_its_tracker_would_refuse_is_refused_before_it_is_sent(lab):
    serve(lab, FIRST, 1)
    code = (
        "with bootstrap() as group:\n    try: group.allgather(bytes(8 * 2**20))\n    except ValueError: group.barrier()"
    )
    start_worker(lab, TODAY, code, 0).ends()
