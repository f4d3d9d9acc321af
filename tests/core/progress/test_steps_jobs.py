"""Steps, profiles and crash loops of real processes."""

import json
import re
import urllib.request

import pytest

from support.lab import eventually, free_port

LOOP = """
    import os, time
    def load(): time.sleep(0.05)
    def train(): time.sleep(0.05)
    for step in range(1, 100_001):
        load() if os.environ["RANK"] == "1" else train()
        print(f"step {step}/100000 loss {'nan' if step >= 20 else 0.5}", flush=True)
    """


def progress_of(lab, has=lambda progress: progress["steps_per_second"]):
    return eventually(lambda: (progress := lab.status()["progress"]) and has(progress) and progress, "progress")


def test_a_plain_script_shows_its_step_everywhere_and_can_be_profiled(lab):
    job = lab.run_plain(3, LOOP, "--http-port", port := free_port())
    job.expect(r"^Warning: the loss is nan at step \d+, on rank 0 ")
    progress = progress_of(lab)
    assert (progress["total"], progress["source"]) == (100_000, "lines")
    assert progress["eta_seconds"] * progress["steps_per_second"] == pytest.approx(100_000 - progress["step"], 1e-3)
    status, listed = lab.ask("status"), lab.tracker("ls")
    text = lab.ask("profile", "--seconds", 1)
    as_json = lab.ask("profile", "--seconds", 0.5, "--rank", 1, "--json", "--speedscope", "out.json")
    assert re.search(r"step [\d,]+ of 100,000, .* left", status.ends().out)
    assert re.search(r"\d/100,?000", listed.ends().out)
    request = urllib.request.Request(f"http://127.0.0.1:{port}/metrics")
    request.add_header("Authorization", f"Bearer {lab.published.token}")
    assert re.search(r"^tracker_step\S* \d", urllib.request.urlopen(request, timeout=60).read().decode(), re.M)
    assert re.findall(r"^Rank (\d) differs: \d+% at (.*),", text.ends().out, re.M) == [("1", "train.py:3 in load")]
    assert json.loads(as_json.ends().out)["lines"][0]["source"] == "def load(): time.sleep(0.05)"
    assert [one["name"] for one in json.loads((lab.folder / "out.json").read_text())["profiles"]] == ["rank 1"]
    assert job.err.count("Warning: the loss") == 1


def test_where_no_step_is_known_status_names_the_flag_which_then_gives_it(lab):
    code = "import itertools, time\nfor n in itertools.count(): print('seen', n, flush=True); time.sleep(0.05)"
    (job := lab.run_plain(1, code)).expect("seen 30$")
    assert lab.status()["progress"] is None and "--progress" in lab.ask("status").ends().out
    job.popen.terminate()
    job.wait()
    assert "a group named step" in lab.run_plain(1, code, "--progress", r"seen (\d+)").ends(2).err
    lab.run_plain(1, code, "--progress", r"seen (?P<step>\d+)").expect("seen 3$")
    assert progress_of(lab)["source"] == "pattern"


def test_a_worker_gives_its_step_to_log_tracker(lab):
    lab.serve(1)
    lab.worker("with bootstrap():\n for n in (1, 2, 7): log_tracker('hi', step=n)\n until('go')").expect("")
    assert progress_of(lab, lambda progress: progress["step"] == 7)["source"] == "log_tracker"


def test_max_repeats_ends_a_crash_loop_of_which_nothing_was_useful(lab):
    code = """
        import time
        for step in range(1, 11):
            time.sleep(0.03)
            print(f"step {step}", flush=True)
        {}["label"]
        """
    job = lab.run_plain(1, code, "--max-restarts", 9, "--max-repeats", 2).ends(1)
    assert job.err.count("First failure") == 2 and "--max-repeats" in job.err
    report = lab.json("report")
    assert [failure["step"] for failure in report["failures"]] == [10, 10]
    assert report["breakdown"]["training"] == 0 < report["breakdown"]["repeated"]
    assert re.search(r"Blamed +the program", lab.tracker("report").ends().out)
