"""The two upgrade functions, on what earlier releases have stored. test_migrate_jobs.py has the commands."""

import contextlib
import json
import pickle
import sqlite3
import time

import pytest

import worker
from support import stored
from support.stored import FIXTURES, RECORDING, RELEASES
from tracker.core.blame import causes
from tracker.records import events, hosts, story
from tracker.state import migrate, open_journal
from tracker.state.journal import FORMAT
from tracker_proto.v1 import journal_pb2 as journal
from tracker_proto.v1 import tracker_pb2 as pb
from worker._common import address_file


def opened(path):
    with contextlib.closing(open_journal(str(path))) as one:
        return one.lead()


def as_stored(path):
    with contextlib.closing(sqlite3.connect(path)) as database:
        return dict(database.execute("SELECT CAST(key AS TEXT), value FROM records"))


def decoded(kind, records, prefix):
    return [kind.FromString(records[key]) for key in sorted(records) if key.startswith(prefix)]


def symptom_of(**report):
    causes.classify(exit_ := pb.Exit(**report), ())
    return exit_.symptom


def test_every_release_among_the_fixtures_is_tested():
    assert {path.parents[1].name for path in FIXTURES.glob("*/*/etcd.txt")} == set(RELEASES)


@pytest.mark.parametrize(("job", "moment"), stored.MOMENTS)
@pytest.mark.parametrize("release", RELEASES)
def test_a_journal_opens_whole(tmp_path, release, job, moment):
    records = opened(path := stored.plant_journal(tmp_path, release, job, moment))
    stored.check_journal(records, release, job, moment)
    assert records.keys() == as_stored(path).keys()
    assert migrate.upgrade(records, 1) == records  # As after a crash in mid-upgrade.
    assert release != "d1a72a5" or records == as_stored(path)


@pytest.mark.parametrize("release", RELEASES)
def test_a_suspect_has_the_values_that_blame_goes_by(tmp_path, release):
    records = opened(stored.plant_journal(tmp_path, release, "workers", "failed"))
    victim, raised, silent = (one.failure for one in decoded(journal.Suspect, records, "suspect/"))
    assert [one.kind for one in (victim, raised, silent)] == [pb.KIND_EXCEPTION, pb.KIND_EXCEPTION, pb.KIND_SILENCE]
    assert (victim.consequence, raised.consequence) == (pb.CONSEQUENCE_LOST_PEER, pb.CONSEQUENCE_NONE)
    assert raised.symptom == symptom_of(cause="KeyError: 'shard 8'", traceback="Traceback")


def times_of(records):
    drops = [one.dropped_at for one in decoded(journal.Member, records, "member/") if one.HasField("dropped_at")]
    return [*drops, *(one.at for one in decoded(journal.Suspect, records, "suspect/"))]


def test_the_first_releases_times_become_recent_dates_with_the_same_gaps(tmp_path):
    path, began = stored.plant_journal(tmp_path, "b01de22", "workers", "failing"), time.time()
    before, after = times_of(as_stored(path)), times_of(opened(path))
    assert len(after) == 3 and began - 2 < max(after) < time.time()
    assert [at - after[0] for at in after] == pytest.approx([at - before[0] for at in before], abs=1e-4)


def test_the_first_releases_times_stay_before_the_dates_that_a_later_one_has_added():
    records = {f"suspect/{rank}": journal.Suspect(at=at).SerializeToString() for rank, at in enumerate((7, 1.5e9))}
    assert times_of(migrate.upgrade(records, 1)) == [1.5e9 - 1, 1.5e9]


@pytest.mark.parametrize("release", RECORDING)
def test_a_hosts_strike_and_its_symptom_are_kept(tmp_path, release):
    records = opened(stored.plant_journal(tmp_path, release, "launchers", "restarting"))
    streak = journal.Job.FromString(records["job"]).history.streak
    assert (streak.host, streak.strikes, streak.symptom_text) == ("gpu2", 1, "")
    assert streak.symptom == symptom_of(cause="KeyError: 'shard 8'", traceback="Traceback")


@pytest.mark.parametrize(("status", "is_alike"), [(3, True), (4, False)])
def test_the_stored_symptom_of_an_exit_status_still_compares(status, is_alike):
    saved = journal.Job(history={"streak": {"symptom_text": "exit status 3"}})
    streak = journal.Job.FromString(migrate.upgrade({"job": saved.SerializeToString()}, 1)["job"]).history.streak
    assert (streak.symptom == symptom_of(cause=f"exit status {status}", status=status)) == is_alike


def test_a_journal_of_todays_format_is_left_alone_and_a_newer_one_is_refused():
    records = {"job": journal.Job(generation=2).SerializeToString(), "suspect/0": b""}
    assert migrate.upgrade(records, FORMAT) == records != migrate.upgrade(records, 1)
    with pytest.raises(ValueError, match=f"format {FORMAT + 1}, which is newer"):
        migrate.upgrade(records, FORMAT + 1)


def test_a_journal_is_upgraded_by_its_first_commit_and_no_sooner(tmp_path):
    path = stored.plant_journal(tmp_path, "b01de22", "workers", "failing")
    before = path.read_bytes()
    opened(path)
    assert path.read_bytes() == before
    with contextlib.closing(open_journal(str(path))) as one:
        upgraded = one.lead()
        one.commit({"suspect/0": None})
        assert int.from_bytes(path.read_bytes()[60:64], "big") == FORMAT  # Where earlier releases look, to refuse it.
    del upgraded["suspect/0"]
    assert as_stored(path) == opened(path) == upgraded


def test_a_newer_format_that_has_not_reached_the_files_header_is_refused(tmp_path):
    path = stored.plant_journal(tmp_path, "d1a72a5", "workers", "running")
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.execute(f"PRAGMA user_version = {FORMAT + 1}")
        with pytest.raises(ValueError, match="newer"):
            opened(path)


@pytest.mark.parametrize("path", sorted(FIXTURES.rglob("*.jsonl")), ids=lambda path: str(path.relative_to(FIXTURES)))
def test_a_record_opens_whole(path):
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    read, damaged = events.read(path)
    assert (damaged, events.read_ends(path)) == (0, (read[0], read[-1]))
    for line, event in zip(lines, read, strict=True):
        assert all(event[key] == value for key, value in line.items() if key != "command")
    assert {"log_file", "log_dir", "log_starts"} <= read[0].keys()


@pytest.mark.parametrize("release", RECORDING)
def test_a_records_failures_count_against_their_host(release):
    read, _ = events.read(FIXTURES / release / "launchers/record.jsonl")
    totals = hosts.totals([story.tell(read, "failed", 0)])
    assert [(one.host, one.failures) for one in totals] == [("gpu2", 2), ("gpu1", 0)]


def test_a_command_of_todays_format_is_not_hidden_again(tmp_path):
    started = json.loads((FIXTURES / "0716cd0/alone/record.jsonl").read_text().splitlines()[0])
    (tmp_path / "record").write_text(json.dumps(started | {"format": events.FORMAT}))
    assert events.read(tmp_path / "record")[0][0]["command"] == started["command"]


def test_a_record_that_a_newer_release_has_gone_on_with_is_refused(tmp_path):
    text = (FIXTURES / "d1a72a5/launchers/restarting.jsonl").read_text()
    resumed = json.loads(text.splitlines()[0]) | {"format": events.FORMAT + 1}
    (tmp_path / "record").write_text(f"{text}{json.dumps(resumed)}\n")
    with pytest.raises(events.Damaged, match="which is newer"):
        events.read(tmp_path / "record")


@pytest.mark.parametrize("line", ["[]", "7", '{"event": "ended"}', '{"event": "started", "format": "one"}'])
def test_a_line_that_cannot_be_upgraded_is_only_damage(tmp_path, line):
    (tmp_path / "record").write_text(f"{(FIXTURES / '0716cd0/alone/record.jsonl').read_text()}{line}\n")
    assert events.read(tmp_path / "record")[1] == 1


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize(
    ("name", "state"),
    [("launchers/running-address", "listening"), ("workers/address", "failed"), ("alone/address", "finished")],
)
def test_an_address_file_opens_whole(release, name, state):
    content = address_file.read(str(path := FIXTURES / release / name))
    assert (content.addresses[0].host, content.job, content.state) == ("127.0.0.1", path.parent.name, state)
    assert (content.token, f"instance={content.instance}\n" in path.read_text()) == ("0" * 48, True)


@pytest.mark.parametrize("release", RELEASES)
def test_pickled_values_load(release):
    error, peer = pickle.loads((FIXTURES / release / "values.pickle").read_bytes())
    assert (type(error), str(error), error.rank, error.kind) == (worker.PeerFailed, "rank 3 has failed", 3, "")
    assert (type(peer), peer.host) == (worker.Peer, "gpu1")
