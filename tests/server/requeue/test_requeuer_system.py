"""--requeue and deploy/slurm.sbatch, under a real Slurm."""

import os
import re
import time

import pytest

from support.lab import ROOT, eventually

RECIPE = ROOT / "deploy/slurm.sbatch"
TWO_SMALL_NODES = "--nodes=2", "--gpus-per-node=1"
# It never ends in its first run, and ends ten steps after it has resumed.
TRAINS = """
    import os, pathlib, signal, time
    asked = []
    signal.signal(signal.SIGTERM, lambda *_: asked.append(True))
    checkpoint = pathlib.Path(f"saved{os.environ['RANK']}")
    step = start = int(checkpoint.read_text()) if checkpoint.exists() else 0
    while not asked and not (start and step == start + 10):
        time.sleep(0.3)
        print(f"step {(step := step + 1)}/1000", flush=True)
    time.sleep(1)
    checkpoint.write_text(str(step))
    """
# It saves for as long as the file `slow` exists.
SAVES = """
    import os, signal, time
    asked = []
    signal.signal(signal.SIGTERM, lambda *_: asked.append(True))
    print("up", os.environ["RANK"], flush=True)
    while not asked: time.sleep(0.05)
    print("saving", flush=True)
    while os.path.exists("slow"): time.sleep(0.05)
    open(f"saved-{os.environ['SLURM_JOB_ID']}-{os.environ['RANK']}", "w")
    """
URGENT = "sbatch", "--partition=urgent", "--nodes=4", "--exclusive", "--wrap=sleep 600"


@pytest.fixture
def shown(lab, slurm):
    def show(job=1):
        return dict(re.findall(r"(\w+)=(\S+)", lab.start("scontrol", "show", "job", job, **slurm).ends().out))

    return show


def await_output(lab, text, job=1):
    path = lab.folder / f"slurm-{job}.out"
    eventually(lambda: path.exists() and text in path.read_text(), repr(text))
    return path.read_text()


def test_a_job_longer_than_its_time_limit_saves_is_requeued_finishes_and_has_one_report(lab, slurm, shown):
    lab.start("sbatch", "--time=1", *TWO_SMALL_NODES, RECIPE, lab.plain(TRAINS), **slurm).ends()
    await_output(lab, "Slurm's job 1 is requeued: its time limit has come")
    eventually(lambda: shown()["JobState"] == "PENDING")
    saved = int((lab.folder / "saved0").read_text())
    assert [(one["outcome"], one["phase"]) for one in lab.json("ls", "--all")] == [("requeued", "failed")]

    output = await_output(lab, "the job has finished")
    assert "ranks 0-1 ended in time" in output and f"step {saved + 10}/1000" in output
    eventually(lambda: shown()["JobState"] == "COMPLETED")
    (listed,), told = lab.json("ls", "--all"), lab.json("report", 1)
    assert (listed["outcome"], shown()["Restarts"], told["failures"]) == ("finished", "1", [])
    assert [event["event"] for event in told["events"]] == ["requeued", "resumed", "ended"]
    assert [generation["generation"] for generation in told["generations"]] == [0, 1]
    assert told["breakdown"]["recovering"] > 3 and told["breakdown"]["repeated"] < 2
    lines = [text for _, text in lab.tracker("logs", 1, "--rank", 0).ends().messages]
    assert lines == [f"step {step}/1000" for step in range(1, saved + 11)]


def test_a_preempted_job_is_requeued_but_no_cancelled_or_failed_one(lab, slurm, shown):
    script = lab.plain(TRAINS)
    lab.start("sbatch", *TWO_SMALL_NODES, RECIPE, script, **slurm).ends()
    await_output(lab, "step 2/")
    lab.start("scancel", 1, **slurm).ends()
    await_output(lab, "Slurm's job 1 is not requeued: it was cancelled")
    eventually(lambda: shown()["JobState"] == "CANCELLED")

    lab.start("sbatch", "--wait", *TWO_SMALL_NODES, RECIPE, "false", **slurm).ends(1)
    assert (shown(2)["JobState"], shown(2)["Restarts"]) == ("FAILED", "0")

    for path in lab.folder.glob("saved*"):
        path.unlink()
    lab.start("sbatch", *TWO_SMALL_NODES, RECIPE, script, **slurm).ends()
    await_output(lab, "step 2/", job=3)
    lab.start(*URGENT, **slurm).ends()
    await_output(lab, "Slurm's job 3 is requeued: it was preempted", job=3)
    eventually(lambda: shown(3)["JobState"] == "PENDING")
    assert len(list(lab.folder.glob("saved*"))) == 2
    assert [one["outcome"] for one in lab.json("ls", "--all")] == ["requeued", "failed", "stopped"]
    lab.start("scancel", 3, 4, **slurm).ends()
    eventually(lambda: shown(4)["JobState"] == "CANCELLED")


def test_a_preemption_requeues_no_job_that_is_cancelled_in_its_grace_and_none_but_ours(lab, slurm, shown):
    """Job 1 is an array's task that is not preempted. It submits jobs 2 and 3, which inherit its variables."""
    lab.touch("slow")
    submit = f"sbatch -p graceful --exclusive -o slurm-%j.out --wrap 'srun tracker run --requeue {lab.plain(SAVES)}'"
    parent = f"{submit} -w n2; {submit} -w n3; sleep 600"
    lab.start("sbatch", "--array=0", "--nodelist=n1", "--wrap", parent, **slurm).ends()
    for job in (2, 3):
        await_output(lab, "up 0", job)
    lab.start(*URGENT, "--nodes=3", "--exclude=n1", **slurm).ends()
    for job in (2, 3):
        await_output(lab, "saving", job)
    time.sleep(2)  # Slurm's times are whole seconds.
    lab.start("scancel", 2, **slurm).ends()
    (lab.folder / "slow").unlink()
    await_output(lab, "Slurm's job 2 is not requeued: it was cancelled", 2)
    await_output(lab, "Slurm's job 3 is requeued: it was preempted", 3)
    eventually(lambda: [shown(job)["JobState"] for job in (2, 3)] == ["CANCELLED", "PENDING"])
    assert (shown(1)["JobState"], shown(1)["Restarts"]) == ("RUNNING", "0")
    lab.start("scancel", 1, 3, 4, **slurm).ends()
    eventually(lambda: shown(1)["JobState"] == "CANCELLED")


def test_a_save_may_take_all_of_a_preemptions_grace_with_or_without_requeue(lab, slurm, shown):
    lab.touch("slow")
    script = lab.plain(SAVES)
    for job, flag in enumerate(["", "--requeue"], 1):
        run = f"srun tracker run {flag} {script}"
        lab.start("sbatch", "--partition=graceful", "--nodes=2", "--exclusive", "--wrap", run, **slurm).ends()
        for rank in (0, 1):
            await_output(lab, f"up {rank}", job)
    lab.start(*URGENT, **slurm).ends()
    for job in (1, 2):
        await_output(lab, "saving", job)
    time.sleep(35)  # Longer than the default grace, and than the tracker's wait for it.
    assert shown(2)["Restarts"] == "0"
    (lab.folder / "slow").unlink()
    eventually(lambda: shown(3)["JobState"] == "RUNNING")
    assert len(list(lab.folder.glob("saved-*"))) == 4
    assert all("ranks 0-1 ended in time" in (lab.folder / f"slurm-{job}.out").read_text() for job in (1, 2))
    assert shown(2)["JobState"] == "PENDING"
    lab.start("scancel", 2, 3, **slurm).ends()
    eventually(lambda: shown(3)["JobState"] == "CANCELLED")


@pytest.mark.skipif(os.cpu_count() < 2, reason="no node can be smaller than another")
@pytest.mark.parametrize("slurm", [1], indirect=True)
def test_the_recipe_fits_nodes_of_unequal_size(lab, slurm):
    shows = "sh", "-c", "echo $(hostname) $(env -u OMP_NUM_THREADS nproc)"
    lab.start("sbatch", "--wait", "--nodelist=n[3-4]", *TWO_SMALL_NODES, RECIPE, *shows, **slurm).ends()
    first, last = (text.split() for _, text in sorted(lab.tracker("logs").ends().messages))
    assert (first, last[0]) == (["n3", str(os.cpu_count())], "n4")
