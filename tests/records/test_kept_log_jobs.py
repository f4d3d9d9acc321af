"""`ls`, `report` and `logs`, once a job is over."""

import json
import re
import subprocess
import sys

import pytest

from support.lab import HOST

FAILS = """
    import os, sys, time
    print("night", sys.argv[1], flush=True)
    open(sys.argv[1] + os.environ["RANK"] + ".up", "w")
    if os.environ["RANK"] == "1":
        while not os.path.exists(sys.argv[1] + "0.up"): time.sleep(0.01)
        try: {}["a"]
        except KeyError: raise ValueError("boom\\nand more")
    time.sleep(60)
    """


def fail(lab, night, *flags, **options):
    return lab.tracker("run", "-n", 2, *flags, sys.executable, lab.plain(FAILS), night, **options).ends(1)


@pytest.mark.parametrize("flag", ["--log-dir", "--log-file"])
def test_each_command_leads_to_the_next_and_jobs_that_share_a_log_get_their_own_lines(lab, flag):
    for night in ("one", "two"):
        fail(lab, night, flag, "kept", "--job", night)
    listing = lab.tracker("ls", "--all").ends()
    assert re.match("ID +JOB +OUTCOME +RANKS +STEP +STARTED +LENGTH +TRACKER ON +CAUSE +COMMAND\n", listing.out)
    name = re.search(rf"^(\w+) +one +failed .* s +{HOST} +rank 1 on {HOST}: ValueError: boom ", listing.out, re.M)[1]
    assert "`tracker report ID`" in listing.err

    row = re.search(r"Logs +(.*); see `tracker (.*)`", lab.tracker("report", name).ends().out)
    assert row[1] == str(lab.folder / "kept")
    lines = lab.tracker(*row[2].split(), cwd="/").ends()
    assert (lines.messages[0], lines.messages[-1]) == ((1, "night one"), (1, "and more"))
    assert "night two" not in lines.out and f"`tracker report {name}`" in lines.err

    nights = "--pipeline", "grep('^night')"
    assert sorted(lab.tracker("logs", *nights).ends().messages) == [(0, "night two"), (1, "night two")]
    for words in (["--file", "kept"], ["kept"]):
        lines = lab.tracker("logs", *words, *nights, "--rank", 0).ends().out.splitlines()
        assert [line.partition("] ")[2] for line in lines] == ["night one", "night two"]


def test_a_job_that_kept_no_log_still_has_its_last_lines_and_prints_its_traceback_once(lab):
    job = fail(lab, "one", "--keep-logs", 0, stderr=subprocess.STDOUT)
    assert job.out.count("raise ValueError") == 1 and "At train.py:8 in <module>." in job.out
    assert "Its last lines:\n    night one\n  The" in job.out
    told = lab.tracker("report", env={"TZ": "JST-9"}).ends().out
    assert told.count("raise ValueError") == 1 and "JST (UTC+09:00)" in told
    lines = lab.tracker("logs").ends()
    assert (1, "night one") in lines.messages and "recorded no log" in lines.err


def test_every_job_keeps_its_log_unasked(lab):
    job = fail(lab, "one")
    lines = lab.tracker("logs").ends()
    assert sorted(lines.messages) == sorted(job.messages + job.complaints) and lines.err == ""
    assert lab.tracker("logs", "--rank", 0).ends().out in job.out  # With the same times.


@pytest.mark.parametrize("is_running", [True, False])
def test_of_a_long_log_the_start_and_the_end_are_there_and_the_gap_is_counted(lab, is_running):
    script = lab.plain("""
        import os, time
        print(*range(100_000), "end", sep="\\n")
        while not os.path.exists("go"): time.sleep(0.02)
        """)
    job = lab.tracker("run", script, env={"TRACKER_KEEP_LOGS": "100k"})
    job.expect("end$")
    if not is_running:
        lab.touch()
        job.ends()
    lines = lab.tracker("logs").ends()
    gaps = re.findall(r"(?:left out here:|skipped) ([\d,]+) line", lines.err)
    assert (lines.messages[0], lines.messages[-1]) == ((0, "0"), (0, "end"))
    assert gaps and len(lines.messages) + sum(int(gap.replace(",", "")) for gap in gaps) == 100_001


def test_a_home_that_cannot_be_written_costs_only_the_kept_log(lab):
    job = lab.tracker("run", "--log-file", "log", "echo", "fine", env={"HOME": "/proc"}).ends()
    assert job.messages == [(0, "fine")] and "fine" in (lab.folder / "log").read_text()
    assert job.err.count("cannot keep the job's log") == 1


@pytest.mark.parametrize("code", ["print(line)", "with bootstrap(): log_tracker(line)"])
def test_a_line_larger_than_any_message_is_whole_everywhere(lab, code):
    line = "雪" * 9_000_000 + "!"
    job = lab.run(1, f"line = '雪' * 9_000_000 + '!'\n{code}", "--log-file", "log", "--log-dir", "logs").ends()
    assert job.messages == lab.tracker("logs").ends().messages == [(0, line)]
    assert (lab.folder / "logs/generation-0/rank-0.log").read_text() == f"{line}\n"


def test_a_full_disk_under_stdout_fails_the_command_but_not_the_job(lab):
    with open("/dev/full", "w") as full:
        job = lab.tracker("run", "echo", "result", stdout=full).ends(1)
    assert "the job has finished" in job.err and lab.tracker("logs").ends().messages == [(0, "result")]


def test_the_kept_log_stands_in_for_files_that_could_not_be_written(lab):
    (lab.folder / "logs").mkdir()
    (lab.folder / "logs/generation-0").touch()
    lab.tracker("run", "--log-dir", "logs", "echo", "kept").ends()
    assert lab.tracker("logs").ends().messages == [(0, "kept")]


def test_redirected_lines_are_kept_though_no_folder_is_named(lab):
    job = lab.tracker("run", "--redirects", 3, "--keep-logs", 0, "echo", "hidden", env={"TMPDIR": lab.folder}).ends()
    folder = job.expect(r"stay off the console are in (\S+);")[1]
    assert (job.out, (lab.folder / folder / "generation-0/rank-0.log").read_text()) == ("", "hidden\n")


def test_a_name_goes_before_the_start_of_another_jobs_id(lab):
    lab.tracker("run", "echo", "first").ends()
    name = lab.json("report")["id"][:2]
    lab.tracker("run", "--job", name, "echo", "second").ends()
    assert lab.tracker("logs", name).ends().out.endswith("] second\n")


def test_jobs_that_share_a_folder_at_once_each_keep_their_own_lines(lab):
    wait = "echo $0; until [ -e go ]; do sleep 0.05; done"
    jobs = {name: lab.tracker("run", "--job", name, "--log-dir", "logs", "sh", "-c", wait, name) for name in "abc"}
    for name, job in jobs.items():
        job.expect(f"] {name}$")
    stranger = {"HOME": lab.folder / "elsewhere"}
    assert lab.json("report", "logs", env=stranger)["phase"] == "running"
    lab.touch()
    for name, job in jobs.items():
        job.ends()
        assert lab.tracker("logs", name).ends().out.endswith(f"] {name}\n")
    files = list((lab.folder / "logs").rglob("rank-0.log"))
    assert sorted(path.read_text() for path in files) == ["a\n", "b\n", "c\n"]
    for path in files:
        (record,) = path.parents[1].glob("record-*.jsonl")
        assert record.stat().st_mode == path.stat().st_mode


def test_rank_files_as_they_are_found(lab):
    for generation, rank, text in (
        (10, 0, "late"),
        (2, 10, "\ufeffa\r\nb level=error x=1\r\n"),
        (2, 9, "\x1b[2Jfirst\n"),
    ):
        (folder := lab.folder / f"logs/generation-{generation}").mkdir(parents=True, exist_ok=True)
        (folder / f"rank-{rank}.log").write_text(text)
    assert lab.tracker("logs", "--file", "logs").ends().out.splitlines() == [
        "generation-2 [rank 9] \\x1b[2Jfirst",
        "generation-2 [rank 10] a",
        "generation-2 [rank 10] b level=error x=1",
        "generation-10 [rank 0] late",
    ]
    follower = lab.tracker("logs", "--file", "logs", "-f", "--log-format", "json", "--pipeline", "level('error')")
    follower.expect("x=1")
    with open(lab.folder / "logs/generation-10/rank-0.log", "a") as file:
        file.write("r level=error\n")
    follower.expect("later level=error.*\n")
    assert [json.loads(line)["fields"]["generation"] for line in follower.out.splitlines()] == [2, 10]
    assert "holds no generation-G" in lab.tracker("logs", "--file", "home").ends(2).err


def test_a_log_that_has_gone_says_so(lab):
    lab.tracker("run", "--log-file", "log", "--keep-logs", 0, "true").ends()
    (lab.folder / "log").unlink()
    assert "is not there; if it has moved, give --file" in lab.tracker("logs").ends(2).err
