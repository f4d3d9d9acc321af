"""--requeue against a stand-in for scontrol. test_requeuer_system.py has the real Slurm."""

import os
import signal
import sys
import time

import pytest

from support.lab import eventually
from support.receiver import Receiver

SCONTROL = """#!/bin/sh
[ "$1" = show ] && cat shown && echo >> looks && exit
[ -e overtakes ] && exec mv overtakes shown
[ -e refuses ] && echo "Requested operation is presently disabled" >&2 && exit 1
echo "$@" >> asked
"""
SAVES = """
    import os, signal, sys, time
    def save(*_):
        open("saving", "w")
        while os.path.exists("slow"): time.sleep(0.02)
        sys.exit()
    signal.signal(signal.SIGTERM, save)
    print("run", os.environ.get("SLURM_RESTART_COUNT"), flush=True)
    while not os.path.exists("go"): time.sleep(0.02)
    """


class Slurm:
    def __init__(self, lab):
        self._lab = lab
        lab.plain(SCONTROL, "scontrol").chmod(0o755)

    def shows(self, state="RUNNING", used="00:00:00", more=""):
        self._lab.plain(f"JobId=7 {more} JobState={state} RunTime={used} TimeLimit=01:00:00", "draft")
        (self._lab.folder / "draft").rename(self._lab.folder / "shown")

    def run(self, *flags, restarts=None, **more):
        variables = {"PATH": f"{self._lab.folder}:{os.environ['PATH']}", "SLURM_JOB_ID": 7, **more}
        command = sys.executable, self._lab.plain(SAVES)
        return self._lab.tracker(
            "run", "--requeue", *flags, *command, env=variables | {"SLURM_RESTART_COUNT": restarts}
        )

    @property
    def asked(self):
        return (self._lab.folder / "asked").read_text() if (self._lab.folder / "asked").exists() else ""


@pytest.fixture
def slurm(lab):
    return Slurm(lab)


def test_the_runs_make_one_job_whose_end_is_told_once(lab, slurm):
    with Receiver() as receiver:
        slurm.shows()
        lab.touch("slow")
        job = slurm.run("--notify", receiver.url, "--log-dir", "logs")
        job.expect("run None")
        slurm.shows("COMPLETING", more="Reason=TimeLimit")
        job.signal(signal.SIGTERM)
        eventually(lambda: slurm.asked == "requeue 7\n", "the requeue, before Slurm's SIGKILL can come")
        (lab.folder / "slow").unlink()
        job.wait()
        assert "was requeued" in lab.tracker("report").ends().out
        slurm.shows(more="Restarts=1")
        lab.touch()
        slurm.run("--notify", receiver.url, "--log-dir", "logs", restarts=1).ends()
    assert ([body["outcome"] for body in receiver.taken], slurm.asked) == (["finished"], "requeue 7\n")
    assert [one["outcome"] for one in lab.json("ls", "--all")] == ["finished"]
    assert [line.partition("] ")[2] for line in lab.tracker("logs").ends().out.splitlines()] == ["run None", "run 1"]


def test_scancel_while_the_ranks_save_ahead_of_the_limit_is_final(lab, slurm):
    lab.touch("slow")
    slurm.shows(used="00:59:07")
    job = slurm.run()
    job.expect("run None")
    slurm.shows(used="00:59:10")
    lab.await_file("saving")
    slurm.shows("COMPLETING")
    (lab.folder / "slow").unlink()
    assert ("not requeued: it was cancelled" in job.ends(1).err, slurm.asked) == (True, "")


def test_scancel_between_the_look_and_the_requeue_is_final(lab, slurm):
    slurm.shows(used="00:59:50")
    lab.plain("JobId=7 JobState=COMPLETING", "overtakes")
    assert ("not requeued: it was cancelled" in slurm.run().ends(1).err, slurm.asked) == (True, "")


def test_variables_of_the_job_that_submitted_this_one_are_not_believed(lab, slurm):
    slurm.shows(used="00:59:50")
    slurm.run(restarts=5, SLURM_ARRAY_JOB_ID=3, SLURM_ARRAY_TASK_ID=1).wait()
    assert slurm.asked == "requeue Incomplete 7\n"
    assert lab.json("report", 7)["outcome"] == "requeued"


def test_ranks_that_use_up_a_preemptions_grace_are_requeued_at_its_end(lab, slurm):
    lab.touch("slow")
    slurm.shows()
    job = slurm.run("--grace", 600)
    job.expect("run None")
    slurm.shows(more="StartTime=1 PreemptTime=2")
    looks = (lab.folder / "looks").read_text()
    job.signal(signal.SIGTERM)
    eventually(lambda: (lab.folder / "looks").read_text() != looks)
    assert slurm.asked == ""
    slurm.shows(more=f"StartTime=1 PreemptTime=2 EndTime={time.time():.0f}")
    eventually(lambda: slurm.asked == "requeue Incomplete 7\n", "the requeue, while the rank still saves")
    (lab.folder / "slow").unlink()
    job.expect("is requeued: it was preempted")


def test_a_job_that_is_stopped_on_purpose_is_not_requeued(lab, slurm):
    slurm.shows(used="00:55:00")
    job = slurm.run()
    job.expect("run None")
    lab.tracker("stop").ends()
    assert (job.wait(), slurm.asked) == (1, "")


def test_a_job_that_gains_nothing_is_given_up_and_that_is_told(lab, slurm):
    slurm.shows(used="00:59:50", more="Restarts=5")
    with Receiver() as receiver:
        slurm.run("--notify", receiver.url, restarts=5).ends(1)
    assert ("5 times with no step gained" in receiver.taken[-1]["text"], slurm.asked) == (True, "")


def test_slurms_refusal_is_foretold_and_passed_on(lab, slurm):
    slurm.shows(used="00:59:50", more="Requeue=0")
    lab.touch("refuses")
    job = slurm.run().ends(1)
    assert "`sbatch --requeue`" in job.err and "presently disabled" in lab.json("ls", "--all")[0]["cause"]


def test_it_is_refused_where_it_cannot_work(lab, slurm):
    assert "only in a job of Slurm's" in lab.tracker("run", "--requeue", "true").ends(2).err
    assert "--state would resume" in slurm.run("--state", "journal").ends(2).err


def test_a_requeued_run_gets_the_restart_args_and_is_told_if_it_begins_again(lab, slurm):
    code = """
        import os, sys, time
        print("given", sys.argv[1:])
        for step in range(0, 2001, 500) if not sys.argv[1:] else (0, 1, 2):
            print(f"iter {step}: loss 2.5")
            time.sleep(0.1)
        while not sys.argv[1:]: time.sleep(0.02)
        """

    def run():
        variables = {"PATH": f"{lab.folder}:{os.environ['PATH']}", "SLURM_JOB_ID": 7, "SLURM_RESTART_COUNT": 1}
        return lab.tracker("run", "--requeue", "--restart-args=--resume", lab.plain(code), env=variables)

    slurm.shows()  # The variable is inherited, and this is the first run.
    (job := run()).expect(r"given \[\](.|\n)*iter 2000")
    slurm.shows("COMPLETING", more="Reason=TimeLimit")
    job.signal(signal.SIGTERM)
    job.wait()
    slurm.shows(more="Restarts=1")
    job = run().ends()
    assert "given ['--resume']" in job.out
    assert "has not resumed: it began again at step 0, though it had reached step 2,000" in job.err
