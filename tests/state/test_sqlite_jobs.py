"""--state FILE. What both journals promise is in tests/state/test_journals_system.py."""

import contextlib
import fcntl
import functools
import os
import random
import shutil
import signal
import sqlite3
import stat
import time

import pytest

from support import journalled_job
from support.lab import HELLO, PATIENCE, ROOT, eventually, form
from tracker.logs.relay import _CURSOR_PREFIX
from tracker.state.journal import FORMAT

STATE = ("--state", "journal", "--log-file", "log")


def test_a_tracker_killed_again_and_again_resumes_the_same_job(lab):
    tracker = lab.serve(3, *STATE)
    first, pause = lab.published, random.Random(0)
    workers = lab.workers(2, journalled_job.CODE)
    lab.await_joined(2)
    for kill in range(4):
        tracker.kill()
        tracker = lab.serve(3, *STATE)
        if kill == 0:
            workers.append(lab.worker(journalled_job.CODE, task=2))
            workers[2].expect("^in")
        time.sleep(pause.uniform(0, 0.4))
    eventually(lambda: '"6.0"' in (lab.folder / "log").read_text(), "the sixth step")
    lab.touch()
    eventually(lambda: "last" in (lab.status()["waiting"] or {}).get("what", ""))
    tracker.signal(signal.SIGTERM)
    assert "to be resumed" in tracker.ends(143).err
    tracker = lab.serve(3, *STATE)
    assert lab.published == first
    lab.touch("release")
    assert journalled_job.check(workers, lab.folder / "log") > 5
    tracker.ends()
    assert stat.S_IMODE((lab.folder / "journal").stat().st_mode) == 0o600


def test_a_launcher_and_its_children_notice_only_a_pause(lab):
    tracker = lab.serve(2, *STATE)
    code = "with bootstrap() as group: print('before'); until('go'); group.barrier(); print('after')"
    launcher = lab.run(2, code, "--address-file", lab.address_file)
    eventually(lambda: len(tracker.messages) == 2)
    tracker.kill()
    lab.touch()
    lab.serve(2, *STATE).ends()
    (only_line,) = launcher.ends().err.splitlines()
    assert only_line.startswith("tracker: this launcher runs ranks 0-1 of 2")
    assert (
        sorted(text for _, text in lab.tracker("logs", "--file", "log").ends().messages)
        == ["after"] * 2 + ["before"] * 2
    )


@pytest.mark.parametrize(("code", "status"), [(HELLO, 0), ("bootstrap(); 1 / 0", 1)])
def test_an_ended_job_keeps_its_outcome_and_says_how_to_start_afresh(lab, code, status):
    tracker = lab.serve(1, *STATE)
    lab.worker(code)
    tracker.ends(status)
    assert f"to start afresh, delete {lab.folder / 'journal'}" in lab.serve(1, *STATE).ends(status).err


def test_workers_give_up_after_the_reconnect_timeout(lab):
    tracker = lab.serve(1, *STATE)
    (waiting,) = lab.idle_group(1, env={"TRACKER_RECONNECT_TIMEOUT": 1})
    tracker.kill()
    assert "did not come back within 1 s" in waiting.ends(1).err


@pytest.fixture
def journal(lab, embed):
    """The path of a finished job's journal."""
    tracker = embed(1, state=lab.folder / "journal")
    form(tracker, 1)[0].close()
    tracker.done.result(PATIENCE)
    tracker.stop()
    return lab.folder / "journal"


def sql(statement):
    def change(path):
        with contextlib.closing(sqlite3.connect(path)) as database, database:
            database.execute(statement)

    return change


@pytest.mark.parametrize(
    ("spoil", "size", "words"),
    [
        (lambda path: path.write_text("my notes"), 1, "not a tracker's journal"),
        (sql("PRAGMA application_id = 7"), 1, "not a tracker's journal"),
        (sql(f"PRAGMA user_version = {FORMAT + 1}"), 1, "newer"),
        (sql("UPDATE records SET value = x'00'"), 1, "damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:1500]), 1, "damaged"),
        (lambda path: None, 2, "belongs to another job"),
    ],
)
def test_an_unfit_journal_is_refused_and_left_untouched(embed, journal, spoil, size, words):
    spoil(journal)
    before = journal.read_bytes()
    with pytest.raises(ValueError, match=words):
        embed(size, state=journal)
    assert journal.read_bytes() == before


def test_an_unfit_journal_ends_the_command_with_status_2(lab, journal):
    assert "belongs to another job" in lab.tracker("serve", "-n", 2, "--port", 0, *STATE).ends(2).err


def test_a_journal_in_use_is_refused(lab, embed):
    tracker = embed(1, state=lab.folder / "journal")
    assert "in use by another tracker" in lab.tracker("serve", "-n", 1, *STATE).ends(2).err
    form(tracker, 1)[0].close()
    assert tracker.done.result(PATIENCE) is None


def test_what_format_1_stored_still_opens(lab):
    """A running job of two ranks, stopped by SIGTERM."""
    from tracker.core import recovery
    from tracker.core.model.rules import Rules
    from tracker.state import open_journal
    from worker._common import address_file

    stored = shutil.copytree(ROOT / "tests/fixtures/format-1", lab.folder / "stored")
    with contextlib.closing(open_journal(str(stored / "journal"))) as journal:
        job = recovery.restore(Rules(2, 2), journal.lead(), 0)
    assert (job.phase.value, job.group.store.values, job.group.rounds.next) == ("running", {"count": b"2"}, 1)
    assert [owner.join.task_id for owner in job.group.seats.owners] == ["0", "1"]
    assert sorted(lab.tracker("logs", "--file", stored / "log").ends().messages) == [(0, "ack:0"), (1, "ack:1")]
    assert address_file.read(str(stored / "address")).job == "stored"


def test_a_spare_outlasts_its_own_timeout_and_a_restart(lab):
    tracker = lab.serve(1, "--spares", 1, *STATE)
    lab.idle_group(1)
    spare = lab.worker(env={"TRACKER_TIMEOUT": 1})
    eventually(lambda: len(lab.status()["workers"]) == 2)
    time.sleep(2.5)
    tracker.kill()
    spare.expect("waiting for the tracker")
    lab.serve(1, "--spares", 1, *STATE)
    eventually(lambda: len(lab.status()["workers"]) == 2)


def test_two_jobs_that_share_a_log_file_keep_all_their_lines(lab):
    code = """
        with bootstrap():
            open(str(os.getppid()), "w"); until("go")
            for n in range(100): log_tracker(n); flush_logs()
        """
    jobs = [lab.run(1, code, "--state", name, "--log-file", "log") for name in ("one", "two")]
    for job in jobs:
        lab.await_file(str(job.pid))
    lab.touch()
    assert [job.wait() for job in jobs] == [0, 0]
    saved = lab.tracker("logs", "--file", "log").ends()
    assert (sorted(int(text) for _, text in saved.messages), saved.err) == (sorted([*range(100)] * 2), "")


COUNTS = """
with bootstrap() as group:
    for n in range(50): group.store.add("n")
    print("added", flush=True); until("go")
    print(group.store.add("n"))
"""


def test_a_journal_behind_a_symbolic_link_resumes(lab):
    (lab.folder / "link").symlink_to("journal")
    tracker = lab.serve(1, "--state", "link")
    one = lab.worker(COUNTS)
    one.expect("^added")
    assert "in use" in lab.tracker("serve", "-n", 1, "--state", "journal").ends(2).err
    tracker.kill()
    lab.serve(1, "--state", "link")
    lab.touch()
    assert one.ends().out == "added\n51\n"


def test_a_journal_that_has_lost_commits_answers_nobody_and_says_why(lab):
    tracker = lab.serve(2, *STATE)
    counter, idler = lab.worker(COUNTS), lab.worker(COUNTS.replace("range(50)", "range(0)"))
    counter.expect("^added")
    counter.signal(signal.SIGSTOP)  # Only it knows better, and it comes back last.
    tracker.kill()
    os.truncate(lab.folder / "journal-wal", (lab.folder / "journal-wal").stat().st_size // 2)
    lab.touch()
    tracker = lab.serve(2, *STATE)
    eventually(lambda: "running" in [one["state"] for one in lab.status()["workers"]])
    counter.signal(signal.SIGCONT)
    for process in (tracker, counter, idler):
        assert "journal is behind what the workers were told" in process.ends(1).err
    assert counter.out == idler.out == "added\n"


def test_the_database_itself_is_not_locked(lab, embed):
    embed(1, state=lab.folder / "journal")
    with open(lab.folder / "journal") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    with open(lab.folder / "journal-lock") as file, pytest.raises(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def test_a_journal_that_the_first_release_has_locked_is_refused(embed, journal):
    with open(journal) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        with pytest.raises(ValueError, match="in use"):
            embed(1, state=journal)


def test_a_journal_that_is_only_busy_is_not_called_damaged(embed, journal, monkeypatch):
    monkeypatch.setattr(sqlite3, "connect", functools.partial(sqlite3.connect, timeout=0.05))
    with contextlib.closing(sqlite3.connect(journal, isolation_level=None)) as other:
        other.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE")
        with pytest.raises(ValueError, match="database is locked") as caught:
            embed(1, state=journal)
    assert "delete" not in str(caught.value)


def test_the_log_cursors_of_earlier_generations_leave_the_journal(lab):
    code = """
        with bootstrap() as group:
            log_tracker("up"); flush_logs()
            assert group.generation == 2
            open("flushed", "w"); until("go")
        """
    job = lab.run(1, code, "--max-restarts", 2, *STATE)
    lab.await_file("flushed")  # A line is printed before its cursor is committed, and acknowledged only after.
    assert job.messages.count((0, "up")) == 3
    with contextlib.closing(sqlite3.connect(lab.folder / "journal")) as journal:
        keys = [key for (key,) in journal.execute("SELECT key FROM records") if key.decode().startswith(_CURSOR_PREFIX)]
    assert 1 <= len(keys) <= 3  # This child's, and perhaps the launcher's and the child's of the generation before.
