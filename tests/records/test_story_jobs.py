"""Finding a job from a second terminal, and reading its story afterwards."""

import json
import os
import re
import signal
import socket
import stat
import sys

import pytest

from support.lab import HELLO, HOST, ROOT, eventually, free_port

WAITS = "print('up'); until('go')"
FAILS_TWICE = """
if os.environ["TORCHELASTIC_RESTART_COUNT"] != "2":
    print("<b>key</b> hf_secret", os.environ["TRACKER_SEAT_TOKEN"], sys.argv[-1], file=sys.stderr)
    if os.environ["RANK"] == "1": raise ValueError("<script>hf_secret \\x1b[2J")
    time.sleep(600)
"""


@pytest.fixture
def records(lab):
    return lab.folder / "home/.local/state/cluster-tracker"


def started(lab, *flags, **options):
    job = lab.run(1, WAITS, *flags, **options)
    job.expect("up$")
    return job


def test_a_second_terminal_finds_the_one_running_job(lab):
    job = started(lab, env={"TRACKER_TOKEN": "only-the-job-has-this"})
    (listed,) = lab.json("ls")
    assert (listed["phase"], listed["world_size"], listed["job"]) == ("running", 1, None)
    assert listed["command"].startswith(sys.executable)
    assert lab.json("status")["phase"] == "running"
    assert "up" in lab.tracker("logs", listed["id"][:4]).ends().out
    assert "until" in lab.tracker("stacks").ends().out
    lab.tracker("stop").ends()
    job.ends(1)
    assert (lab.json("ls"), [one["phase"] for one in lab.json("ls", "--all")]) == ([], ["failed"])
    assert "is over; `tracker report" in lab.tracker("status", listed["id"]).ends(2).err
    assert lab.json("report")["outcome"] == "stopped"
    assert "was stopped" in lab.tracker("report").ends().out.splitlines()[0]


def test_stop_and_restart_never_guess(lab):
    jobs = [started(lab, "--job", name) for name in ("twin", "twin", "other")]
    for words in (["stop"], ["restart"], ["stop", "twin"], ["stop", ""]):
        assert re.search("name one by its id|No job is called", lab.tracker(*words).ends(2).err)
    assert len(re.findall(r"^[0-9a-f]{12} +twin +running", lab.tracker("stop").ends(2).err, re.M)) == 2
    lab.tracker("stop", "other").ends()
    assert (jobs[2].wait(), len(lab.json("ls"))) == (1, 2)


def test_a_killed_trackers_job_is_lost_at_once_and_keeps_its_story(lab, records):
    job = started(lab)
    eventually(lambda: [one["phase"] for one in lab.json("ls")] == ["running"])
    job.kill()
    assert (lab.json("ls"), lab.json("report")["phase"]) == ([], "lost")
    assert lab.json("report")["generations"][0]["hosts"] == [{"host": HOST, "first_rank": 0, "ranks": 1, "role": None}]
    assert sorted(path.suffix for path in records.iterdir()) == [".jsonl", ".log"]


def test_a_resumed_job_goes_on_in_the_same_record(lab):
    tracker = lab.serve(1, "--state", "journal")
    lab.idle_group(1)
    tracker.kill()
    tracker = lab.serve(1, "--state", "journal")
    eventually(lambda: [one["phase"] for one in lab.json("ls", "--all")] == ["running"])
    lab.touch()
    tracker.ends()
    assert [event["event"] for event in lab.json("report")["events"]] == ["resumed", "ended"]


def test_the_story_of_a_bad_night(lab, records):
    flags = "--max-restarts", 2, "--log-pipeline", r"redact('hf_\w+|exception|finished')", "--log-dir", "logs"
    command = sys.executable, lab.script(FAILS_TWICE), "hf_secret", "--password", "hunter-two"
    job = lab.tracker("run", "-n", 2, *flags, *command).ends()
    assert len(re.findall(r"^First failure: rank 1 .* \[\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\]$", job.dated_err, re.M)) == 2
    told = lab.json("report")
    assert told == lab.json("report", "logs", env={"HOME": lab.folder})
    assert (told["phase"], told["blamed"], len(told["generations"])) == ("finished", {HOST: 2}, 3)
    assert [(one["generation"], one["rank"], one["host"]) for one in told["failures"]] == [(0, 1, HOST), (1, 1, HOST)]
    assert (told["outcome"], {one["kind"] for one in told["failures"]}) == ("finished", {"exception"})
    assert told["command"].endswith(" --password [hidden]")
    assert told["failures"][1]["lost_seconds"] > 1 and told["useful_seconds"] is None

    text, headline = lab.tracker("report", told["id"]).ends().out, told["headline"]["text"]
    assert headline == f"has finished, after 2 failures, the last of rank 1 on {HOST}"
    assert text.startswith(f"Job {told['id']} {headline}\n") and job.err.endswith(f"tracker: the job {headline}\n")
    assert all(
        words in text for words in ("Generation 1: 2 ranks", f"ranks 0-1 on {HOST}", "raise ValueError", "<b>key")
    )
    lab.tracker("report", "--html", "night.html").ends()
    page = (lab.folder / "night.html").read_text()
    assert ("&lt;script&gt;" in page, "<script" in page, "<b>" in page, "\x1b" in page + text) == (
        True,
        False,
        False,
        False,
    )

    (path,) = records.glob("*.jsonl")
    assert "[redacted] [hidden] [hidden]" in path.read_text() and "hf_secret" not in path.read_text()
    assert [stat.S_IMODE(one.stat().st_mode) for one in (records, path)] == [0o700, 0o600]


def test_a_stall_is_dated_and_costed(lab):
    code = "with bootstrap() as group:\n    if group.rank: until('go')\n    group.barrier(); time.sleep(1)"
    job = lab.run(2, code, "--hang-warn", 1)
    job.expect(r"^Stalled: rank 1 ")
    assert re.search(r"^Stalled: rank 1 .*\d\d:\d\d\]$", job.dated_err, re.M)
    for command in ("status", "report"):
        assert lab.tracker(command).ends().out.partition("\n")[0].endswith(f" is stalled by rank 1 on {HOST}")
    eventually(lambda: [(one["phase"], one["state"]) for one in lab.json("ls")] == [("running", "stalled")])
    assert re.search(r"^\w+ +- +stalled ", lab.tracker("ls").ends().out, re.M)
    lab.touch()
    job.ends()
    told = lab.json("report")
    (stall,) = [event for event in told["events"] if event["event"] == "stall"]
    assert stall["lost_seconds"] >= 1
    assert [span["kind"] for span in told["timeline"]][:3] == ["forming", "running", "stalled"]


def test_a_job_whose_record_cannot_be_written_goes_on(lab):
    lab.touch("file")
    job = lab.run(1, HELLO, env={"XDG_STATE_HOME": lab.folder / "file"}).ends()
    assert job.err.count("cannot write the job's record") == 1


def test_workers_never_find_a_tracker_through_its_record(lab):
    started(lab)
    assert "No tracker address is set" in lab.python(HELLO).ends(1).err


def plant(records, name, **changes):
    lines = (ROOT / "tests/fixtures/format-1/record.jsonl").read_text().splitlines()
    lines[0] = json.dumps({**json.loads(lines[0]), "id": name, **changes})
    records.mkdir(parents=True, exist_ok=True)
    (records / f"{name}.jsonl").write_text("\n".join(lines[: changes.get("kept")]) + "\n")
    return records / f"{name}.jsonl"


@pytest.mark.parametrize(("following", "state"), [("reading", "stalled"), ("moving", "running")])
def test_a_job_is_listed_as_stalled_until_it_moves(lab, records, following, state):
    path = plant(records, "slow", kept=2)
    formed = json.loads(path.read_text().splitlines()[-1])
    facts = {"since": formed["time"], "ranks": [1], "host": "gpu1", "memory_used": 1, "memory_limit": 2}
    with open(path, "a") as file:
        file.writelines(f"{json.dumps(formed | facts | {'event': event})}\n" for event in ("stall", following))
    path.with_suffix(".live").write_text(json.dumps({"addresses": ["localhost:1"], "boot": "another"}))
    assert [(one["phase"], one["state"]) for one in lab.json("ls")] == [("running", state)]


def test_format_1_tells_the_same_story_for_ever(lab):
    told = lab.json("report", ROOT / "tests/fixtures/format-1/record.jsonl")
    assert (told["phase"], told["job"], told["blamed"]) == ("finished", "llm-7b", {"gpu4": 2, "gpu2": 2})
    assert [failure["generation"] for failure in told["failures"]] == [0, 1, 2, 3]
    assert told["useful_seconds"] is None and 0 < told["breakdown"]["unknown"] < told["seconds"]


def test_a_secret_that_an_earlier_release_stored_is_not_shown(lab, records):
    plant(records, "old", command="python train.py --hf-token hf_abc --max-tokens 5")
    shown = "python train.py --hf-token [hidden] --max-tokens 5"
    assert [lab.json("ls", "--all")[0]["command"], lab.json("report")["command"]] == [shown, shown]


def test_a_group_that_never_formed_has_timed_out(lab):
    lab.serve(2, "--timeout", 0.2).ends(1)
    told = lab.json("report")
    assert (told["phase"], told["outcome"]) == ("failed", "timed_out")


def test_a_record_opens_under_any_name_but_that_of_a_job(lab, records):
    plant(records, "mine").rename(lab.folder / "ticket.TXT")
    assert lab.json("report", "ticket.TXT")["id"] == "mine"
    (lab.folder / "llm-7b").write_text("#!/bin/sh\n")
    assert "names no recorded job" in lab.tracker("report", "llm-7b").ends(2).err
    plant(records, "other")
    assert lab.json("report", "llm-7b")["id"] == "other"


def test_a_job_is_found_by_slurms_id_before_any_id_that_begins_so(lab, records):
    for name, job in (("7781ab", "other"), ("first", "7781-r2-step0"), ("second", "77812-step0")):
        plant(records, name, job=job)
    assert lab.json("report", 7781)["id"] == "first"


def test_damage_is_reported_and_skipped(lab, records):
    plant(records, "newer", format=3)
    whole = plant(records, "holed").read_text().splitlines()
    (records / "holed.jsonl").write_text("\n".join([*whole[:2], '{"time": "?"}', "[" * 99_999, *whole[2:], '{"ti']))
    (records / "empty.jsonl").touch()
    (records / "noise.jsonl").write_bytes(os.urandom(999))
    listing = lab.tracker("ls", "--all").ends()
    assert (listing.err.count("skipping a job"), "newer than this tracker's" in listing.err) == (3, True)
    assert re.search(r"^holed +llm-7b +finished", listing.out, re.M)
    assert "skipping 2 damaged lines" in lab.tracker("report", "holed").ends().err


def test_another_machines_job_is_running_only_while_its_tracker_shows_signs_of_life(lab, records, monkeypatch):
    from tracker.records import folder

    monkeypatch.setattr(folder, "is_loopback", lambda host: host == "localhost")  # 127.0.0.1 plays the other machine.
    with socket.create_server(("127.0.0.1", 0)) as listener:
        addresses = {"answers": f"127.0.0.1:{listener.getsockname()[1]}", "refuses": f"127.0.0.1:{free_port()}"}
        for name, age in (("answers", 0), ("refuses", 0), ("fresh", 0), ("doubtful", 30), ("silent", 600)):
            path = plant(records, name, kept=2)
            live = {"addresses": [addresses.get(name, "localhost:1")], "boot": "another", "is_locked": True}
            path.with_suffix(".live").write_text(json.dumps(live))
            os.utime(path, (path.stat().st_mtime - age,) * 2)
        phases = {one.first["id"]: one.phase for one in folder.entries(pytest.fail)}
    assert phases == {
        "answers": "running",
        "refuses": "lost",
        "fresh": "running",
        "doubtful": "unreachable",
        "silent": "lost",
    }


def test_many_jobs_write_at_once_and_only_the_oldest_ended_records_go(lab, records):
    running = started(lab)
    (own,) = eventually(lambda: list(records.glob("*.jsonl")))
    running.signal(signal.SIGSTOP)
    os.utime(own, (0, 0))
    for number in range(1000):
        os.utime(plant(records, f"old{number}"), (number + 1,) * 2)
    for job in [lab.tracker("run", "sleep", 0.5) for _ in range(4)]:
        assert "record" not in job.ends().err
    ids = {one["id"] for one in lab.json("ls", "--all")}
    assert (len(ids), own.stem in ids, "old3" in ids, "old4" in ids) == (1001, True, False, True)
