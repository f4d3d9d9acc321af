"""The log that a job keeps unasked, and the claim to a --log-dir."""

import os
import stat
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.lab import PATIENCE, in_threads
from tracker.config import Config
from tracker.logs import Record
from tracker.logs.batch import Batch, Sender
from tracker.logs.folder_claim import FolderClaim
from tracker.options import Options
from tracker.records import kept_log
from tracker_proto import limits
from tracker_proto.v1 import tracker_pb2 as pb

KIB, MIB = limits.KIB, limits.MIB


def batch(messages, times=None, **columns):
    sent = pb.LogBatch(messages=messages, times=times or [1.5] * len(messages), levels=b"\1" * len(messages), **columns)
    return Batch(sent, Sender("id", range(2), "host"), {})


def numbered(start, stop):
    return [batch([f"{n} {'x' * 50}" for n in range(first, first + 100)]) for first in range(start, stop, 100)]


def keep(folder, batches, size=MIB, job="job"):
    said = []
    log = kept_log.KeptLog(folder, job, size, said.append)
    for lines in batches:
        log.add(lines)
    log.close()
    assert log.closed.wait(PATIENCE)
    return said


def read(folder, job="job"):
    """Records, and the size of each gap."""
    pages = kept_log.read(kept_log.by_job(folder)[job])
    return [one for page in pages for one in ([page] if isinstance(page, int) else page)]


def check_accounted_for(folder, lines):
    """Returns the numbers of those that are there."""
    position, there = 0, []
    for one in read(folder):
        if isinstance(one, Record):
            assert one.message.split()[0] == str(position)
            there.append(position)
        position += one if isinstance(one, int) else 1
    assert position == lines
    return there


@settings(max_examples=40)
@given(st.lists(st.tuples(st.text(), st.sampled_from([1.5, 2.25]), st.integers(0, 1), st.integers(0, 2)), min_size=1))
def test_lines_read_back_as_they_were(tmp_path_factory, lines):
    messages, times, seats, streams = zip(*lines, strict=True)
    batches = [batch(messages, times, seats=seats, streams=bytes(streams)), batch(["a"], fields={0: '{"loss": 1}'})]
    keep(folder := tmp_path_factory.mktemp("kept"), batches)
    assert read(folder) == [record for one in batches for record in one]


@pytest.mark.parametrize("odd", ["", "plain, [x] 'y'", '", "', "\\", "\t", "\x7f", "é", "\u2028"])
def test_one_odd_character_among_plain_lines_reads_back(tmp_path, odd):
    keep(tmp_path, [batch(["first", "second", odd, "last"])])
    assert [record.message for record in read(tmp_path)] == ["first", "second", odd, "last"]


@pytest.mark.parametrize("size", [2 * KIB, 100 * KIB])
def test_a_long_log_keeps_its_start_and_its_end_for_its_owner_alone(tmp_path, size):
    keep(folder := tmp_path / "kept", numbered(0, 3000), size)
    there = check_accounted_for(folder, 3000)
    assert (there[0], there[-1]) == (0, 2999)
    assert 0.8 * size < sum(path.stat().st_size for path in folder.iterdir()) <= size
    assert {stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()} == {0o600}


def test_a_line_too_long_for_it_is_cut_and_says_so(tmp_path):
    keep(tmp_path, [batch(["first", "雪" * MIB, "last"])])
    first, long, last = (record.message for record in read(tmp_path))
    assert (first, last) == ("first", "last") and long.endswith("characters cut]")


def test_a_later_tracker_goes_on_after_a_torn_line(tmp_path):
    keep(tmp_path, numbered(0, 200))
    with open(tmp_path / "job.0.log", "a") as file:
        file.write('{"time": 1')
    keep(tmp_path, numbered(200, 300))
    assert len(check_accounted_for(tmp_path, 300)) == 300


def test_a_disk_that_hangs_holds_nothing_up_and_the_gap_is_counted(tmp_path, monkeypatch):
    flowing, write = threading.Event(), kept_log.write_bytes
    monkeypatch.setattr(kept_log, "write_bytes", lambda *arguments: (flowing.wait(), write(*arguments)))
    monkeypatch.setattr(limits, "LOG_UNKEPT_CHARS", 100 * KIB)
    log = kept_log.KeptLog(tmp_path, "job", MIB, print)
    for lines in numbered(0, 3000):
        log.add(lines)
    flowing.set()
    log.close()
    assert log.closed.wait(PATIENCE)
    there = check_accounted_for(tmp_path, 3000)
    assert there[-1] == 2999 and len(there) < 1000


def test_a_disk_that_fills_is_told_of_once_and_the_gap_is_counted(tmp_path, monkeypatch):
    writes, write = iter(range(100)), kept_log.write_bytes

    def fill(fd, data):
        if next(writes) >= 2:
            raise OSError(28, "No space left on device")
        write(fd, data)

    monkeypatch.setattr(kept_log, "write_bytes", fill)
    (said,) = keep(tmp_path, numbered(0, 1000))
    assert "No space left" in said and len(check_accounted_for(tmp_path, 1000)) == 200
    assert len(kept_log.by_job(tmp_path)["job"]) == 2


def test_the_oldest_ended_jobs_make_room(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "KEPT_LOGS_BYTES", 100 * KIB)
    (tmp_path / "running.live").touch()
    for age, job in enumerate(("running", "oldest", "old", "new")):
        keep(tmp_path, numbered(0, 500), 50 * KIB, job)
        for path in tmp_path.glob(f"{job}.*"):
            os.utime(path, (age, age))
    assert kept_log.by_job(tmp_path).keys() == {"running", "old", "new"}


@pytest.mark.parametrize(
    ("text", "size"), [("0", 0), ("32MiB", 32 * MIB), (" 1.5 gb\r", 1536 * MIB), ("64k", 64 * KIB), ("4096", 4096)]
)
def test_sizes_as_people_type_them(monkeypatch, text, size):
    assert Config(Options(1, keep_logs=text, _command="x")).kept_bytes == size
    monkeypatch.setenv("TRACKER_KEEP_LOGS", text)
    assert Config(Options(1, _command="x")).kept_bytes == size


@pytest.mark.parametrize("text", ["64", "-1M", "lots", "1,5G", ""])
def test_a_size_in_doubt_is_refused(text):
    with pytest.raises(ValueError, match="--keep-logs takes a size"):
        Config(Options(1, keep_logs=text, _command="x"))


def test_of_jobs_that_start_together_one_gets_the_folder_itself(tmp_path):
    for _ in range(20):
        claims = [one.result() for one in in_threads(4, lambda n: FolderClaim(tmp_path, os.urandom(6).hex()))]
        assert len({claim.folder for claim in claims}) == 4 and tmp_path in {claim.folder for claim in claims}
        for claim in claims:
            claim.release()
    assert len(list(tmp_path.glob(".claim-*"))) == 2


def test_a_job_keeps_its_folder_when_resumed_and_a_dead_ones_is_given_away(tmp_path):
    folders = [FolderClaim(tmp_path, job).folder for job in ("first", "second", "first", "second")]
    assert folders == [tmp_path, tmp_path / "job-second"] * 2
    for path in tmp_path.glob(".claim-*"):
        os.utime(path, (0, 0))
    (record := tmp_path / "record-first.jsonl").touch()
    assert FolderClaim(tmp_path, "third").is_displaced
    os.utime(record, (0, 0))
    assert not FolderClaim(tmp_path, "fourth").is_displaced
