import math

import pytest

from tracker.server.requeue import policy, slurm
from tracker.server.requeue.policy import Verdict

SHOWN = """JobId=7 JobName=train
   JobState=RUNNING Reason=None Dependency=(null)
   Requeue=1 Restarts=1 BatchFlag=1 Reboot=0 ExitCode=0:0
   RunTime=02:00:00 TimeLimit=1-00:00:00 TimeMin=N/A
   StartTime=2026-03-02T21:00:00 EndTime=2026-03-03T21:00:00 Deadline=N/A
   PreemptEligibleTime=2026-03-02T21:00:00 PreemptTime=None
   Command=/home/a/job.sh Reason=TimeLimit
"""


def job(**changes):
    return slurm.parse(" ".join(f"{name}={value}" for name, value in changes.items()) + f" {SHOWN}")


@pytest.mark.parametrize(
    ("changes", "is_own_timing", "verdict"),
    [
        ({}, True, Verdict.TIME_LIMIT),
        ({}, False, Verdict.NOT_SLURMS_DOING),
        ({"RunTime": "23:57:00"}, False, Verdict.TIME_LIMIT),
        ({"TimeLimit": "00:10:00", "RunTime": "00:01:00"}, False, Verdict.NOT_SLURMS_DOING),
        ({"TimeLimit": "UNLIMITED"}, False, Verdict.NOT_SLURMS_DOING),
        ({"JobState": "COMPLETING", "Reason": "TimeLimit"}, False, Verdict.TIME_LIMIT),
        ({"JobState": "COMPLETING", "RunTime": "23:59:30"}, True, Verdict.CANCELLED),
        ({"PreemptTime": "2026-03-02T23:00:00"}, False, Verdict.PREEMPTED),
        ({"JobState": "CANCELLED", "PreemptTime": "2026-03-02T23:00:00"}, False, Verdict.CANCELLED),
        ({"JobState": "COMPLETING", "PreemptTime": "2026-03-01T23:00:00"}, False, Verdict.CANCELLED),
        ({"JobState": "COMPLETING", "Restarts": 2}, False, Verdict.ALREADY_REQUEUED),
    ],
)
def test_slurms_endings_are_told_apart(changes, is_own_timing, verdict):
    assert policy.judge(job(**changes), 1, is_own_timing) is verdict


def test_ranks_are_asked_in_time_for_their_grace():
    assert policy.seconds_to_work(job(), 100) == 22 * 3600 - 120
    assert policy.seconds_to_work(job(TimeLimit="00:01:00", RunTime="00:00:02"), 100) == 28
    assert policy.seconds_to_work(job(TimeLimit="UNLIMITED"), 100) == math.inf


@pytest.mark.parametrize(
    ("steps", "is_in_vain"),
    [
        ([None] * 5, False),
        ([None] * 6, True),
        ([10] * 6, False),
        ([10] * 7, True),
        ([10, 9, 10, 9, 10, 9, 10], True),
        ([10] * 6 + [11], False),
        (list(range(50)), False),
    ],
)
def test_five_requeues_with_no_step_gained_are_the_last(steps, is_in_vain):
    events = []
    for run, step in enumerate(steps):
        events += [{"event": "started", "run": run}, {"event": "progress", "mark": step and [0, step]}]
    assert policy.is_in_vain(events, len(steps) - 1) is is_in_vain


def test_runs_without_a_record_count_as_fruitless():
    assert policy.is_in_vain([], 5)


def test_a_task_of_an_array_names_only_itself(monkeypatch):
    for name, value in {"JOB_ID": "7", "ARRAY_JOB_ID": "7", "ARRAY_TASK_ID": "0"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert slurm.job_id() == "7_0"
