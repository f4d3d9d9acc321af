"""The reference names every key that a real job's JSON has."""

import json
import re

from support.lab import ROOT, eventually

FAILS_ONCE = """
    import os, pathlib, sys, time
    for step in range(1, 100_000):
        print(f"step {step}/100000 loss 0.5")
        time.sleep(0.05)
        if step == 5 and os.environ["RANK"] == "1" and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            sys.exit(3)
        if pathlib.Path(__file__).with_name("go").exists():
            break
"""


def section(heading):
    return (ROOT / "docs/reference.md").read_text().partition(f"{heading}\n")[2].partition("\n#")[0]


def names_in(text):
    return set(re.findall(r"`(\w+)`", text))


def row(heading, name):
    """The names in the row that has `name` in its first cell."""
    (found,) = re.findall(rf"^\|[^|]*`{name}`[^|]*\|(.*)", section(heading), re.M)
    return names_in(found)


def test_the_reference_has_every_key_of_a_jobs_json(lab):
    job = lab.run_plain(2, FAILS_ONCE, "--max-restarts", 1, "--log-dir", lab.folder / "logs")
    job.expect("step 6/")
    eventually(lambda: lab.status()["generation"] and lab.status()["progress"], "the restart")
    profile = json.loads(lab.ask("profile", "--json", "--seconds", 0.5).ends().out)
    lab.touch()
    job.ends()

    assert profile.keys() <= row("### Other commands", "tracker profile")
    assert lab.json("ls", "--all")[0].keys() <= row("### Other commands", "tracker ls")
    assert lab.json("hosts")[0].keys() <= row("### Other commands", "tracker hosts")
    report = lab.json("report")
    listed = set().union(*map(names_in, re.findall(r"^\| (`.*?) \|", section("### The report"), re.M)))
    assert report.keys() ^ listed == {"bundle"}
    assert report["launches"][0].keys() == row("### The report", "launches")

    (record,) = (lab.folder / "logs").glob("record-*.jsonl")
    events = [json.loads(line) for line in record.read_text().splitlines()]
    common = names_in(section("### The record").partition("\n|")[0])
    as_elsewhere = {"failure": row("### The status", "failure"), "progress": row("### The status", "progress")}
    as_elsewhere["provenance"] = row("### The report", "launches")
    assert {"started", "formed", "failure", "ended"} <= {one["event"] for one in events}
    for one in events:
        assert one.keys() <= common | row("### The record", one["event"]) | as_elsewhere.get(one["event"], set())
