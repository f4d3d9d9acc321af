"""Whether what the tracker said and did about a case is what the table asks for. It reads no clock."""

import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from benchmarks.hang_model import CULPRIT, TIMEOUT, WARN, Case, Job, Kind, When

NOTED = "^Waiting: "
STALLED, FAILED = "^Stalled: ", "^(First failure|Failed, with no rank known to be the cause): "
MIDWAY = 5
"""What comes later than this many times its threshold counts as tenfold."""
_NAMED = re.compile(r"(?:Stalled|Waiting|First failure): rank (\d+) on [^\s,:]+(?:, and ranks? ([-\d, ]+),)?")


@dataclasses.dataclass
class Report:
    seconds: float
    """Since the case began."""
    text: str

    @property
    def headline(self) -> str:
        return self.text.partition("\n")[0]

    @property
    def is_failure(self) -> bool:
        return bool(re.match(FAILED, self.text))

    @property
    def is_note(self) -> bool:
        return self.text.startswith("Waiting: ")

    @property
    def named(self) -> frozenset[int]:
        if not (found := _NAMED.match(self.text)):
            return frozenset()
        spans = re.findall(r"(\d+)(?:-(\d+))?", f"{found[1]}, {found[2] or ''}")
        return frozenset(rank for first, last in spans for rank in range(int(first), int(last or first) + 1))


class Verdict(NamedTuple):
    case: Case
    mistakes: list[str]
    seconds: float | None = None
    """From the fault to its first report."""
    said: str = ""


def judge(
    job: Job,
    case: Case,
    culprit: int,
    reports: Sequence[Report],
    *,
    was_kill_awaited: bool = False,
    marks: Mapping[str, int] | None = None,
) -> Verdict:
    """`marks` are those of the script as it was, where a trace is judged."""
    marks = marks or job.marks
    stalls = [one for one in reports if re.match(STALLED, one.text) and re.search(case.once_it_says, one.text)]
    failures = [one for one in reports if one.is_failure][:1]  # Each launcher repeats it.
    if case.kind is Kind.FAILURE:
        stalls, mistakes = [], [] if failures else ["no failure was reported"]
    else:
        mistakes = [*_of_timing(case, stalls, failures, was_kill_awaited)]
    notes = [one for one in reports if one.is_note and case.kind is Kind.HEALTHY]
    judged = [*notes, *stalls, *failures]
    for report in judged:
        is_first = report is judged[0]
        prefix = "" if is_first else "the kill " if report.is_failure else "a later report "
        mistakes += [prefix + mistake for mistake in _of_words(job, marks, case, culprit, report, is_first)]
    said = "\n".join(report.text for report in judged)
    return Verdict(case, list(dict.fromkeys(mistakes)), judged[0].seconds if judged else None, said)


def _of_timing(case: Case, stalls: list[Report], failures: list[Report], was_kill_awaited: bool) -> Iterator[str]:
    if case.kind is Kind.STALL and not (stalls or failures):
        yield "not reported"
    for done, when, threshold, reports in (
        ("reported", case.reported, WARN, stalls),
        ("killed", case.killed, TIMEOUT, failures),
    ):
        if reports and when is When.NEVER:
            yield f"{done}, which it never should be"
        elif reports and when is When.TENFOLD and reports[0].seconds < MIDWAY * threshold:
            yield f"{done} after {reports[0].seconds:.0f} s, and not at tenfold"
    if was_kill_awaited and not failures:
        yield "not killed"


def _of_words(
    job: Job, marks: Mapping[str, int], case: Case, culprit: int, report: Report, is_first: bool
) -> Iterator[str]:
    if case.names is None:
        return
    answers = [frozenset({culprit}) if answer == CULPRIT else answer for answer in case.names]
    is_alone = len(report.named) == 1 and report.named in answers
    # A failure has room for one rank. So where several are right it may name any or none, if it shows every side.
    is_one_side = report.is_failure and any(len(answer) > 1 and report.named < answer for answer in answers)
    if report.named not in answers and not is_one_side:
        yield f"names {_ranks(report.named)}, and not {' or '.join(map(_ranks, answers))}"
        return
    if "probably" in report.headline and not case.may_guess:
        yield "only guesses"
    has_headline_line = is_alone and (case.kind is not Kind.FAILURE or " hung " in report.headline)
    for mark, text in (
        (case.line, report.headline if has_headline_line else report.text),
        (case.other_line, report.text),
        ("" if is_alone else case.other_sides_line, report.text),
    ):
        if mark and not re.search(rf'{job.script_name}(:|", line ){marks[mark]}\b', text):
            yield f"lacks line {marks[mark]}"
    if is_first and not re.search(case.says, report.text):
        yield f"does not say /{case.says}/"


def _ranks(ranks: frozenset[int]) -> str:
    return f"rank {'+'.join(map(str, sorted(ranks)))}" if ranks else "nobody"
