"""A job of several roles, and what the record keeps of how it was started."""

import os
import subprocess
import sys

import psutil

from support.lab import HOST, eventually

SERVER = """
def save(*_):
    print("saved")
    sys.exit(3)
signal.signal(signal.SIGTERM, save)
print("serving step 1/9 loss 7\\nserving step 2/9 loss 7")
until("never")
"""
TRAINER = """
import psutil
for step in range(1, 4):
    print(f"step {step}/3 loss {10 ** -(2 * step):.1e} val_loss 9")
until(f"go{os.environ['TORCHELASTIC_RESTART_COUNT']}")
"""
SECRET = "hf_q3Zr81Lm4Tx7Kd92"


def git(lab, *words):
    command = "git", "-c", "user.name=a", "-c", "user.email=a@a", *words
    return subprocess.run(command, cwd=lab.folder, check=True, capture_output=True, text=True).stdout.strip()


def test_a_trainer_with_a_sidecar_from_its_start_to_running_it_again(lab):
    git(lab, "init")
    git(lab, "add", lab.plain("first", "notes.txt"))
    git(lab, "commit", "-m", "first")
    lab.plain("second", "notes.txt")
    tracker, where = lab.serve(3, "--max-restarts", 1), {"TRACKER_ADDRESS_FILE": lab.address_file}
    sidecar = lab.run(1, SERVER, "--role", " rollout ", "--sidecar", env={**where, "CUDA_VISIBLE_DEVICES": "2,3"})
    lab.await_joined(1)
    trainer = lab.run(2, TRAINER, "--role", "trainer", "--env", f"HF_TOKEN={SECRET}", env=where)
    tracker.expect(r"a group of 3 formed after .*: ranks 0-1 \(trainer\), rank 2 \(rollout\)$")
    tracker.expect(rf"\[rank 2 \(rollout\) {HOST}\] serving")
    assert [worker["role"] for worker in lab.status()["workers"]] == ["trainer", "trainer", "rollout"]
    assert "RANK  ROLE " in lab.ask("status").ends().out
    assert lab.ask("stacks", "--rank", 2).ends().out.startswith("rank 2 (rollout):")

    eventually(lambda: lab.status()["workers"][2]["pid"] != sidecar.pid, "the sidecar's own pid")
    os.kill(lab.status()["workers"][2]["pid"], 9)
    tracker.expect(rf"First failure: rank 2 \(rollout\) on {HOST}: killed by SIGKILL")
    eventually(lambda: tracker.out.count("serving step 2") == 2, "the next generation")
    eventually(lambda: all(one["is_dirty"] for one in lab.json("report")["launches"][1:]), "git's answer")
    lab.touch("go1")
    assert (tracker.wait(), trainer.wait(), sidecar.wait()) == (0, 0, 0)
    assert tracker.messages[-1] == (2, "saved")
    assert "left running" not in sidecar.err

    story = lab.json("report")
    assert (story["outcome"], story["failures"][0]["role"], story["progress"]["loss"]) == ("finished", "rollout", 1e-6)
    launches = {one["role"]: one for one in story["launches"]}
    assert launches.keys() == {None, "trainer", "rollout"}
    assert launches[None]["line"].endswith("--max-restarts 1")
    assert launches["rollout"]["line"].startswith(f"CUDA_VISIBLE_DEVICES=2,3 TRACKER_ADDRESS_FILE={lab.address_file} ")
    own = launches["trainer"]
    assert (own["commit"], own["is_dirty"], own["folder"]) == (git(lab, "rev-parse", "HEAD"), True, str(lab.folder))
    assert own["packages"]["psutil"] == psutil.__version__
    text = lab.tracker("report").ends().out
    assert f"Formed: ranks 0-1 (trainer) on {HOST}; rank 2 (rollout) on {HOST}" in text
    assert f"# Role trainer on {HOST}, at commit {own['commit']} with uncommitted changes\n  # Python 3." in text
    assert "--env HF_TOKEN=[hidden] --" in text
    assert all(SECRET.encode() not in path.read_bytes() for path in lab.folder.glob("home/.local/state/*/*"))
    assert f"[rank 2 (rollout) {HOST}] saved" in lab.tracker("logs").ends().out


def test_the_reports_line_runs_the_job_again_and_a_git_that_hangs_delays_nothing(lab):
    (folder := lab.folder / "it's here").mkdir()
    (folder / "git").write_text("#!/bin/sh\nexec sleep 1000\n")
    (folder / "git").chmod(0o755)
    path = {"PATH": os.pathsep.join([str(folder), os.path.dirname(sys.executable), os.defpath])}
    words = "sh", "-c", 'echo "$RANK $PWD $0"', "two  words"
    first = lab.tracker("run", "-n", 2, "--", *words, env=path, cwd=folder).ends()
    again = lab.tracker("report").ends().out.partition("To run it again\n")[2]
    assert "commit" not in again
    assert sorted(lab.start("sh", "-c", again, env=path).ends().messages) == sorted(first.messages)


def test_a_sidecar_alone_is_refused(lab):
    assert "this job has none" in lab.tracker("run", "--sidecar", "true").ends(2).err
