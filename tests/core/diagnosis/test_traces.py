"""Recorded runs, played through the launcher's watching and the core. docs/dev/testing.md says how to record one."""

import functools
import lzma
import math
import re

import pytest

from benchmarks import replay, trace_file
from benchmarks.hang_judge import judge
from benchmarks.hang_model import TIMEOUT, WARN, Kind, When
from benchmarks.hang_table import JOBS, WATCHDOG

SLACK = 4
load = functools.cache(trace_file.load)
FILES = sorted(trace_file.FOLDER.glob(f"*/*{trace_file.SUFFIX}"))
HEALTHY = [path for path in FILES if path.parent.name == "healthy"]
SPANS = [(path, span) for path in FILES for span in load(path).spans]


def name_of(path):
    return path.name.removesuffix(trace_file.SUFFIX).partition("+")[0]


@pytest.mark.parametrize(
    ("path", "span"), SPANS, ids=[f"{path.parent.name}/{name_of(path)}/{span.case}" for path, span in SPANS]
)
def test_each_case_of_the_table_gets_its_verdict(path, span):
    (job,) = (job for job in JOBS if job.id == name_of(path))
    (case,) = (case for case in job.cases if case.name == span.case)
    rules = {} if case.kind is Kind.FAILURE else {"hang_warn": WARN, "hang_timeout": TIMEOUT}
    reports = [one for one in replay.play_case(load(path), span, **rules).reports(span.began) if one.seconds >= 0]
    is_due = case.kind is Kind.STALL and case.killed is When.ON_TIME and span.until - span.began > TIMEOUT + SLACK
    verdict = judge(job, case, span.culprit, reports, was_kill_awaited=is_due, marks=load(path).marks)
    assert not verdict.mistakes, "\n".join(f"{one.seconds:.1f} s: {one.text}" for one in reports)


def test_every_case_of_the_table_has_a_trace():
    recorded = {(name_of(path), span.case) for path, span in SPANS if path.parent.name == "table"}
    assert not {(job.id, case.name) for job in JOBS for case in job.cases} - recorded


@pytest.mark.parametrize("path", HEALTHY, ids=name_of)
def test_a_healthy_program_raises_no_alarm(path):
    assert [one.headline for one in replay.play_healthy(load(path)).reports() if not one.is_note] == []


def table(job):
    return load(trace_file.FOLDER / f"table/{job}{trace_file.SUFFIX}")


@pytest.mark.parametrize("job", ["nccl-watchdog", "nccl-off-watchdog", "nccl-goes-on"])
def test_the_watchdogs_timeout_is_told_when_it_is_printed_with_its_true_time(job):
    (span,) = (trace := table(job)).spans
    played = replay.Replay(trace, hang_warn=math.inf).run(span.until + 2)
    (_, stalled), (_, blamed) = played.told
    assert list(stalled.stall.ranks) == [blamed.failure.rank] == [span.culprit]
    assert stalled.stall.seconds >= WATCHDOG["TORCH_TIMEOUT"] - 1
    assert not any("dump" in line for line in blamed.failure.last_lines)


def test_a_trainer_that_waits_for_a_server_counts_against_no_host():
    trace = table("plain-rollout")
    _, blamed = replay.play_case(trace, *trace.spans, hang_timeout=TIMEOUT).told[-1]
    assert (blamed.failure.rank, blamed.failure.counts_against_host) == (0, False)
    assert "in do_GET" in blamed.failure.traceback


@pytest.mark.parametrize(
    ("program", "says"),
    [("http_idle", "idle there"), ("lone_evaluation", "it is at work"), ("pools_after_training", "light work")],
)
def test_a_long_healthy_wait_gets_a_note_of_one_line(program, says):
    note, *_ = replay.play_healthy(load(trace_file.FOLDER / f"healthy/{program}{trace_file.SUFFIX}")).reports()
    assert note.is_note and says in note.text and "\n" not in note.text


def test_no_trace_has_a_path_of_the_machine_that_made_it():
    texts = "".join(lzma.decompress(path.read_bytes()).decode() for path in FILES)
    assert not re.findall(r'["\s]/(?:home|root|tmp|work|Users)/[\w/.-]*', texts)
