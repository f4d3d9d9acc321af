"""Many jobs at once, and one job sent to a colleague."""

import re
import zipfile

from support.lab import eventually

TRAINS = "echo step 1/9 loss 5.0; echo step 2/9 loss $0; until [ -e go ]; do sleep 0.1; done"


def test_a_sweep_is_listed_compared_and_stopped(lab):
    losses = {"lr-1": "0.25", "LR-2": "nan", "lr-3": "-1.5e-3", "other": "3"}
    jobs = {name: lab.tracker("run", "--job", name, "sh", "-c", TRAINS, loss) for name, loss in losses.items()}
    wanted = {"lr-1": 0.25, "LR-2": "NaN", "lr-3": -0.0015}
    for job in jobs.values():
        job.expect("step 2")
    eventually(lambda: {one["job"]: one["loss"] for one in lab.json("ls", "--job", " lr-* ")} == wanted, "the losses")

    several = lab.tracker("stop", "nobody", "lr-[12]", "lr-1", "x*", "lr-3").ends(2)
    assert sorted(re.findall(r"^The job \w+ \((.*)\) is stopping", several.out, re.M)) == sorted(wanted)
    assert "No job is called 'nobody'" in several.err
    assert "No job like 'x*' is running" in several.err
    assert [jobs[name].wait() for name in wanted] == [1, 1, 1]
    lab.touch()
    jobs["other"].ends()
    table = lab.tracker("ls", "--all", "--job", "lr-3", "--job", "oth?r").ends().out
    assert sorted(re.findall(r"^\w+ +(\S+) +(\w+) +1 +2/9 +(\S+)", table, re.M)) == [
        ("lr-3", "stopped", "-0.0015"),
        ("other", "finished", "3"),
    ]


def test_a_bundle_opens_for_another_user(lab):
    script = "seq 1 30000; echo key $API_KEY; exit 4"
    secret = {"API_KEY": "q3Zr81Lm4Tx7Kd92"}
    lab.tracker("run", "--job", "night", "--keep-logs", "64KiB", "sh", "-c", script, env=secret).ends(4)
    lab.tracker("report", "night", "--bundle", "a night.zip").ends()
    with zipfile.ZipFile(lab.folder / "a night.zip") as archive:
        assert archive.read("report.txt").startswith(b"Job ")
        assert not any(secret["API_KEY"].encode() in archive.read(name) for name in archive.namelist())

    colleague = {"env": {"HOME": lab.folder / "elsewhere"}}
    assert lab.json("report", "a night.zip", **colleague) == lab.json("report") | {"bundle": "a night.zip"}
    lines = lab.tracker("logs", "a night.zip", **colleague).ends()
    assert lines.out == lab.tracker("logs").ends().out
    assert (lines.messages[0], lines.messages[-1]) == ((0, "1"), (0, "key [hidden]"))
    assert f"the bundle lacks {30_001 - len(lines.messages):,} lines" in lines.err
    assert not (lab.folder / "elsewhere").exists()
