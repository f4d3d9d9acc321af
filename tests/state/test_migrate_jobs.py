"""The commands, on what earlier releases have stored. The journals in etcd are in test_journals_system.py."""

import shutil

import pytest

from support import stored
from support.lab import eventually
from support.stored import FIXTURES, RECORDING, RELEASES
from tracker.records import events


def lines_of(release, job):
    """Each rank has logged once in each generation."""
    sizes = {"launchers": [4, 4, 2 if release in RECORDING else 4], "workers": [3], "alone": [2]}[job]
    return sorted((rank, f"up in generation {n}") for n, size in enumerate(sizes) for rank in range(size))


@pytest.mark.parametrize(("job", "moment"), stored.MOMENTS)
@pytest.mark.parametrize("release", RELEASES)
def test_a_journal_is_resumed(lab, release, job, moment):
    stored.check_resuming(lab, stored.plant_journal(lab.folder, release, job, moment), release, job, moment)


@pytest.mark.parametrize("release", RELEASES)
def test_a_job_in_mid_restart_goes_on_with_todays_launchers_and_keeps_its_ranks_and_its_record(lab, release):
    earlier = release in RECORDING and stored.plant_record(lab, release, "launchers", "restarting")
    tracker = stored.resume(lab, stored.plant_journal(lab.folder, release, "launchers", "restarting"), "launchers", 600)
    code = "with bootstrap() as group: log_tracker(f'{sys.argv[1]} {group.generation}')"
    for task in ("gpu2", "gpu1"):
        flags = "-n", 2, "--job", "launchers", "--address-file", lab.address_file
        lab.tracker("run", *flags, lab.script(code), task, env={"TRACKER_TASK_ID": task})
    assert sorted(tracker.ends().messages) == [(0, "gpu1 1"), (1, "gpu1 1"), (2, "gpu2 1"), (3, "gpu2 1")]
    if earlier:
        told = lab.json("report")
        assert (told["id"], told["outcome"], told["blamed"]) == (earlier, "finished", {"gpu2": 1})
        assert [one["generation"] for one in told["generations"]] == [0, 1]


def test_a_failure_that_the_first_release_had_not_decided_is_not_dated_in_1970(lab):
    stored.resume(lab, stored.plant_journal(lab.folder, "b01de22", "launchers", "failing"), "launchers", 0.2)
    (record,) = eventually(lambda: list(lab.folder.glob("home/**/*.jsonl")))
    eventually(lambda: '"event": "restarting"' in record.read_text())
    (failure,) = (event for event in events.read(record)[0] if event["event"] == "failure")
    assert 0 < failure["time"] - failure["since"] < 3600


@pytest.mark.parametrize("release", RECORDING)
def test_records_are_listed_and_reported(lab, release):
    ids = {job: stored.plant_record(lab, release, job) for job in stored.HOSTS}
    listed = lab.json("ls", "--all")
    assert [(one["id"], one["job"], one["outcome"]) for one in listed] == [
        (ids["alone"], "alone", "finished"),
        (ids["workers"], "workers", "failed"),
        (ids["launchers"], "launchers", "stopped"),
    ]
    assert listed[0]["command"].endswith("python train.py --hf-token [hidden]")
    assert listed[1]["cause"].startswith("rank 2 on cpu2: silence")
    told = lab.json("report", "launchers")
    assert [one["world_size"] for one in told["generations"]] == [4, 4, 2]
    assert [(one["rank"], one["host"], one["cause"]) for one in told["failures"]] == [stored.RAISED] * 2
    assert {one["kind"] for one in told["failures"]} == {None if release == "0716cd0" else "exception"}
    text = lab.tracker("report", "launchers").ends().out
    assert "blamed for 2 failures in a row" in text and "Useful   not known" in text and "No step was recorded" in text


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("job", stored.HOSTS)
def test_a_log_file_opens_whole(lab, release, job):
    read = lab.tracker("logs", "--file", FIXTURES / release / job / "log").ends()
    assert sorted(one for one in read.messages if one[1].startswith("up")) == lines_of(release, job)
    assert (len(read.out.splitlines()), read.err) == ((FIXTURES / release / job / "log").read_text().count("\n"), "")


@pytest.mark.parametrize("release", RECORDING)
def test_a_log_dir_opens_whole(lab, release):
    folder = FIXTURES / release / "launchers/logs"
    read = lab.tracker("logs", "--file", folder).ends()
    assert sorted(one for one in read.messages if one[1].startswith("up")) == lines_of(release, "launchers")
    assert "generation-1 [rank 3 gpu2] KeyError: 'shard 7'" in read.out
    assert lab.json("report", folder)["blamed"] == {"gpu2": 2}


def test_a_record_leads_to_its_log_file_or_else_to_the_last_lines(lab):
    shutil.copy(FIXTURES / "d1a72a5/workers/log", lab.folder)
    found, lost = (stored.plant_record(lab, release, "workers") for release in ("d1a72a5", "0716cd0"))
    assert sorted(lab.tracker("logs", found).ends().messages) == lines_of("d1a72a5", "workers")
    assert lab.tracker("logs", lost).ends().messages == [(2, "up in generation 0")]
