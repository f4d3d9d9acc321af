import math
from unittest import mock

import pytest

from tracker import scontrol
from tracker.server.requeue import policy
from tracker.server.requeue.policy import Verdict

SHOWN = """JobName=train Restarts=9
   JobState=RUNNING Reason=None Dependency=(null)
   Requeue=1 Restarts=1 BatchFlag=1 Reboot=0 ExitCode=0:0
   RunTime=02:00:00 TimeLimit=1-00:00:00 TimeMin=N/A
   StartTime=1000 EndTime=87400 Deadline=N/A
   PreemptEligibleTime=1000 PreemptTime=None
   Command=/home/a/job.sh Reason=TimeLimit
"""


def job(**changes):
    return scontrol.parse(" ".join(["JobId=7", *(f"{name}={value}" for name, value in changes.items()), SHOWN]), "7")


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
        ({"PreemptTime": 5000}, False, Verdict.PREEMPTED),
        ({"JobState": "SIGNALING", "PreemptTime": 5000}, False, Verdict.PREEMPTED),
        ({"JobState": "COMPLETING", "PreemptTime": 5000, "EndTime": 5000}, False, Verdict.PREEMPTED),
        ({"JobState": "COMPLETING", "PreemptTime": 5000, "EndTime": 5001}, False, Verdict.PREEMPTED),
        ({"JobState": "COMPLETING", "PreemptTime": 5000, "EndTime": 5002}, False, Verdict.CANCELLED),
        ({"JobState": "CANCELLED", "PreemptTime": 5000, "EndTime": 5000}, False, Verdict.CANCELLED),
        ({"JobState": "COMPLETING", "PreemptTime": 999, "EndTime": 1000}, False, Verdict.CANCELLED),
        ({"JobState": "COMPLETING", "Restarts": 2}, False, Verdict.ALREADY_REQUEUED),
    ],
)
def test_slurms_endings_are_told_apart(changes, is_own_timing, verdict):
    assert policy.judge(job(**changes), 1, is_own_timing) is verdict


@pytest.mark.parametrize(("at", "verdict"), [(5000, Verdict.CANCELLED), (5120, Verdict.PREEMPTED)])
def test_scancel_in_the_first_second_of_a_grace_is_told_from_its_end(at, verdict):
    assert policy.judge(job(JobState="COMPLETING", PreemptTime=at, EndTime=at), 1, False, 5000) is verdict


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


def test_only_the_task_with_our_id_counts_and_it_names_only_itself():
    tasks = f"JobId=8 ArrayJobId=7 ArrayTaskId=0 {SHOWN}\nJobId=7 ArrayJobId=7 ArrayTaskId=1 {SHOWN}"
    assert [scontrol.parse(tasks, own).name for own in "87"] + [job().name] == ["7_0", "7_1", "7"]
    with pytest.raises(scontrol.SlurmError):
        scontrol.parse(tasks, "9")


SILENT = scontrol.SlurmError()


@pytest.mark.parametrize(
    ("answers", "is_ending"),
    [
        ([job(PreemptTime=5000)], True),
        ([job(JobState="COMPLETING", Reason="TimeLimit")], True),
        ([job(JobState="COMPLETING", Restarts=2)], True),
        ([job(RunTime="23:55:00")], True),
        ([job()], False),
        ([job(TimeLimit="UNLIMITED")], False),
        ([SILENT, job(PreemptTime=5000)], True),
        ([SILENT, SILENT], False),
    ],
)
def test_the_grace_is_left_to_slurm_only_where_slurm_will_end_it(monkeypatch, answers, is_ending):
    look, sleep = mock.Mock(side_effect=answers), mock.Mock()
    monkeypatch.setattr(scontrol, "look", look)
    monkeypatch.setattr(scontrol, "time", mock.Mock(sleep=sleep))
    monkeypatch.setattr(scontrol, "random", mock.Mock(uniform=max))
    assert (scontrol.is_ending_job(), look.call_count) == (False, 0)
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_JOB_NUM_NODES", "4000")
    assert scontrol.is_ending_job() == is_ending
    assert (look.call_count, sleep.call_args_list[0]) == (len(answers), mock.call(10))
