"""The one wording of each notice."""

from dataclasses import dataclass

from tracker.core.model.decisions import Action
from tracker.core.model.notices import (
    Blamed,
    Ended,
    Excluded,
    Formed,
    Forming,
    Moving,
    NotGrowing,
    Notice,
    Readmitted,
    Refused,
    Restarting,
    RoundOver,
    RoundOverdue,
    Stalled,
    Straggling,
    Unhealthy,
    WindingDown,
    WoundDown,
)
from worker._common.reports import (
    describe_check,
    describe_failure,
    describe_progress,
    describe_round,
    describe_stall,
    describe_wind_down,
    error_of,
)
from worker._common.text import inert


@dataclass(frozen=True)
class Words:
    text: str
    """Safe for a terminal. Any line after the first is indented."""
    is_finding: bool = False
    """It opens with a title of its own, such as `Stalled:`, which scripts look for at the start of a line."""
    is_dated: bool = False
    """A reader will want to know when it happened."""
    opens_with_name: bool = False

    @property
    def sentence(self) -> str:
        """The text with a capital, for where it stands alone. A host keeps its spelling."""
        return self.text if self.opens_with_name else self.text[:1].upper() + self.text[1:]


def describe(notice: Notice, slow_seconds: float) -> Words | None:
    """None for a notice that is no news to people, such as a collective that took at most `slow_seconds`."""
    match notice:
        case RoundOver(what, seconds, rank, host):
            if seconds > slow_seconds:
                return _line(f"slow: {what} took {seconds * 1000:,.0f} ms; rank {rank} on {host} came last")
        case Forming(progress):
            return _line(f"waiting for the group ({progress.waited:.0f} s): {describe_progress(progress)}")
        case Formed(size, generation, seconds):
            again = f" as generation {generation}" if generation else ""
            return _line(f"a group of {size:,} formed{again} after {seconds:.2f} s")
        case Refused(who, reason, detail):
            return _line(f"refused {who} ({reason}): {detail}")
        case RoundOverdue(open_round):
            return _line(describe_round(open_round))
        case Stalled(stall):
            return _finding(describe_stall(stall))
        case Moving(seconds):
            return _line(f"the job is moving again, after a stall of {seconds:.0f} s", is_dated=True)
        case Straggling(rank, host, own_share, others_share):
            return _finding(
                f"Straggler: rank {rank} on {inert(host)} keeps the others waiting. In the last minute they "
                f"waited {others_share:.0%} of the time, and it waited {own_share:.0%}"
            )
        case Blamed(failure):
            return _finding(describe_failure(failure))
        case WindingDown(why):
            return _line(f"asking every rank to end: {why}")
        case WoundDown(in_time, late, grace, cut_short_by) if in_time or late:
            return _line(describe_wind_down(in_time, late, grace, cut_short_by))
        case Restarting():
            return _line(f"restarting: {_why_restarting(notice)}")
        case Excluded(host, why):
            return _line(f"excluding {host}, because {why}", is_dated=True)
        case Readmitted(host):
            return Words(f"{inert(host)} may join again", opens_with_name=True)
        case Unhealthy(host, report):
            return Words(f"{inert(host)} stays out: {describe_check(report)}", opens_with_name=True)
        case NotGrowing(why):
            return _line(f"not growing the group: {why}")
        case Ended(ending) if ending.HasField("finished"):
            return _line("the job has finished")
        case Ended(ending):
            return _line("the job has failed" if ending.HasField("failure") else str(error_of(ending)), is_dated=True)
    return None


def _line(text: str, is_dated: bool = False) -> Words:
    return Words(inert(text), is_dated=is_dated)


def _finding(text: str) -> Words:
    return Words(text, is_finding=True, is_dated=True)


def _why_restarting(notice: Restarting) -> str:
    if not (decision := notice.decision):
        return notice.cause.cause
    pause = f" in {decision.pause:g} s, as failures come in quick succession" if decision.pause else ""
    why = f"; {decision.why}" if decision.why and decision.action is not Action.EXCLUDE else ""
    return f"the group forms again{pause} (restart {notice.restarts} of {notice.max_restarts}){why}"
