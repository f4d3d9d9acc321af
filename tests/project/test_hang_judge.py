"""The judge of `make bench-hangs` must pass a right report, and fail each kind of wrong one."""

import pytest

from benchmarks.hang_judge import Report, judge
from benchmarks.hang_table import JOBS
from benchmarks.hangs import select


def mistakes(name, *reports, **options):
    (job,) = select([name])
    (case,) = job.cases
    places = {
        "here": f"{job.script_name}:{case.line and job.marks[case.line]}",
        "there": f'{job.script_name}", line {case.other_sides_line and job.marks[case.other_sides_line]},',
    }
    told = [Report(seconds, text.format(**places)) for seconds, text in reports]
    return "; ".join(judge(job, case, 1, told, **options).mistakes)


STALL = "Stalled: rank 1 on a for 3 s at {here} in f: ranks 0, 2 wait for it"
KILL = "First failure: rank 1 on a: hung for 5 s at {here} in f: ranks 0, 2 wait for it"
BOTH = "Stalled: rank 0 on a, and rank 1, for 3 s: they wait for each other\n  {here}"
NOBODY_MISSING = "no rank is missing, and the cause is not known"
NOT_KNOWN = "Stalled: the job for 30 s: not known"


@pytest.mark.parametrize(
    ("name", "reports", "expected"),
    [
        ("nccl-stalls/loader", [(4, STALL), (6, KILL)], ""),
        ("nccl-stalls/loader", [], "not reported"),
        ("nccl-stalls/loader", [(4, STALL.replace("rank 1", "rank 0"))], "names rank 0, and not rank 1"),
        ("nccl-stalls/loader", [(4, STALL.replace("on a", "on a, and ranks 2-3,"))], "names rank 1+2+3, and not"),
        ("nccl-stalls/loader", [(4, STALL.replace("{here}", "{here}0"))], "lacks line"),
        ("nccl-stalls/loader", [(4, f"{STALL}, probably")], "only guesses"),
        ("nccl-stalls/loader", [(4, STALL), (6, KILL.replace("rank 1", "rank 2"))], "the kill names rank 2"),
        ("nccl-stalls/graph", [(4, f"{STALL}, probably"), (51, KILL)], ""),
        ("nccl-stalls/graph", [(4, STALL), (6, KILL)], "killed after 6 s"),
        ("nccl-off/kernel", [(31, NOT_KNOWN)], ""),
        ("nccl-off/kernel", [(4, NOT_KNOWN)], "reported after 4 s"),
        ("nccl-off/kernel", [(31, "Stalled: the job for 30 s: all is well")], "does not say"),
        ("nccl-healthy/upload", [], ""),
        ("nccl-healthy/independent", [(4, NOT_KNOWN)], "reported, which it never should be"),
        (
            "nccl-link",
            [(9, f"Failed, with no rank known to be the cause: {NOBODY_MISSING}")],
            "",
        ),
        ("nccl-link", [(9, "First failure: rank 1 on a: it hangs")], "names rank 1, and not nobody"),
        ("nccl-link", [], "no failure was reported"),
        ("mesh", [(4, STALL)], ""),
        ("mesh", [(4, BOTH + "\n  {there}")], ""),
        ("mesh", [(4, BOTH)], "lacks line"),
    ],
)
def test_a_verdict(name, reports, expected):
    found = mistakes(name, *reports)
    assert found.startswith(expected) if expected else not found


def test_a_kill_that_was_awaited_must_come():
    assert mistakes("nccl-stalls/loader", (4, STALL), was_kill_awaited=True) == "not killed"


def test_every_mark_is_on_one_line_and_no_job_plays_a_case_twice():
    for job in JOBS:
        assert len({case.name for case in job.cases}) == len(job.cases)
        for case in job.cases:
            assert all(map(job.marks.get, filter(None, (case.line, case.other_line, case.other_sides_line))))
