"""Plays the table of hangs, and says for each case whether the right rank and line were named, and how soon.

A NAME is a suite such as nccl-off, a job such as nccl-stalls, a case such as loader, or a suite or job with a case,
such as nccl-off/loader. The status is 1 if any verdict was wrong.
"""

import argparse
import statistics
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from benchmarks.hang_judge import Verdict
from benchmarks.hang_model import Case, Job, Kind
from benchmarks.hang_player import Options, play, torchrun_is_right
from benchmarks.hang_table import JOBS, can_stage

HEAD = "| Case | Fault | Right | Seconds to the report | Killed |"


def names_of(job: Job, case: Case) -> set[str]:
    return {job.suite, job.id, case.name, f"{job.suite}/{case.name}", f"{job.id}/{case.name}"}


def select(names: Sequence[str]) -> list[Job]:
    known = {name for job in JOBS for case in job.cases for name in names_of(job, case)}
    if unknown := set(names) - known:
        raise ValueError(f"no suite, job or case is called {', '.join(sorted(unknown))}; --list shows them")
    jobs = []
    for job in JOBS:
        cases = [case for case in job.cases if can_stage(case) and (not names or names_of(job, case) & set(names))]
        jobs += [replace(job, cases=tuple(cases))] if cases else []
    return jobs


def row(job: Job, verdicts: Sequence[Verdict]) -> str:
    case, right = verdicts[0].case, sum(not verdict.mistakes for verdict in verdicts)
    seconds = [verdict.seconds for verdict in verdicts if verdict.seconds is not None]
    spread = f"{statistics.median(seconds):.1f} ({min(seconds):.1f} to {max(seconds):.1f})" if seconds else "none"
    killed = "" if case.kind is Kind.FAILURE else case.killed.value
    return f"| {job.id}/{case.name} | {case.title} | {right} of {len(verdicts)} | {spread} | {killed} |"


def torchruns_cell(job: Job, case: Case, repeats: int) -> str:
    if case.kind is Kind.HEALTHY or job.suite != "gloo" or job.python != sys.executable:
        return " |"
    culprits = [(2 + turn) % job.size if case.culprit is None else case.culprit for turn in range(repeats)]
    return f" {sum(torchrun_is_right(job, case, culprit) for culprit in culprits)} of {repeats} |"


def explain(job: Job, verdict: Verdict, in_full: bool) -> Iterator[str]:
    yield f"- {job.id}/{verdict.case.name}: {'; '.join(verdict.mistakes)}"
    yield from (f"    {line}" for line in verdict.said.splitlines() if in_full or not line.startswith(" "))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.hangs", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--repeats", type=int, default=5, help="each moves the faults to another rank [5]")
    parser.add_argument("--parallel", type=int, default=2, help="how many jobs run at once [2]")
    parser.add_argument("--patience", type=float, default=Options().report_seconds, help="seconds for a due report")
    parser.add_argument("--thorough", action="store_true", help="hold each stall until it is killed, or past tenfold")
    parser.add_argument("--torchrun", action="store_true", help="also play gloo's faults under torchrun")
    parser.add_argument("--verbose", action="store_true", help="show wrong reports whole, and not only their headlines")
    parser.add_argument("--list", action="store_true", help="only list the cases")
    asked = parser.parse_args()
    try:
        jobs = select(asked.names)
    except ValueError as error:
        parser.error(str(error))
    if min(asked.repeats, asked.parallel) < 1:
        parser.error("--repeats and --parallel must be 1 or more")
    if asked.list:
        print(*(f"{job.id}/{case.name}: {case.title}" for job in jobs for case in job.cases), sep="\n")
        return 0

    if missing := {str(path) for job in jobs for path in job.missing}:
        parser.error(f"{', '.join(sorted(missing))} is not installed; `make bench-hangs` installs all but Open MPI")

    print(HEAD + " torchrun is right |" * asked.torchrun, "|---" * (5 + asked.torchrun) + "|", sep="\n")
    turns = [Options(turn, asked.thorough, asked.patience) for turn in range(asked.repeats)]
    wrong, pool = [], ThreadPoolExecutor(asked.parallel)
    try:
        for job, runs in [(job, [pool.submit(play, job, options) for options in turns]) for job in jobs]:
            for verdicts in zip(*(run.result() for run in runs), strict=True):
                theirs = torchruns_cell(job, verdicts[0].case, asked.repeats) if asked.torchrun else ""
                print(row(job, verdicts) + theirs, flush=True)
                wrong += [line for one in verdicts if one.mistakes for line in explain(job, one, asked.verbose)]
    finally:
        pool.shutdown(cancel_futures=True)
    print("\nWrong:" if wrong else "\nEvery verdict was right.", *wrong, sep="\n")
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
