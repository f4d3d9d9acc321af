"""The tracker's own lines on stderr."""

import time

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
from worker._common.console import quote, say
from worker._common.dates import dated
from worker._common.reports import (
    describe_check,
    describe_failure,
    describe_progress,
    describe_round,
    describe_stall,
    describe_wind_down,
    error_of,
)
from worker._common.text import count, inert

_REFUSALS_SHOWN, _REFUSAL_WINDOW = 20, 10.0


class Reporter:
    def __init__(self, slow_seconds: float) -> None:
        self._slow_seconds = slow_seconds
        self._window_end = 0.0
        self._refusals = 0

    def notice(self, notice: Notice) -> None:
        match notice:
            case Forming(progress):
                say(f"waiting for the group ({progress.waited:.0f} s): {describe_progress(progress)}")
            case Formed(size, generation, seconds):
                again = f" as generation {generation}" if generation else ""
                say(f"a group of {size:,} formed{again} after {seconds:.2f} s")
            case Refused():
                self._refused(notice)
            case RoundOverdue(open_round):
                say(describe_round(open_round))
            case Stalled(stall):
                quote(dated(describe_stall(stall)))
            case Moving(seconds):
                say(dated(f"the job is moving again, after a stall of {seconds:.0f} s"))
            case Straggling():
                quote(dated(describe_straggler(notice)))
            case RoundOver(what, seconds, rank, host) if seconds > self._slow_seconds:
                say(f"slow: {what} took {seconds * 1000:,.0f} ms; rank {rank} on {host} came last")
            case Blamed(failure):
                quote(dated(describe_failure(failure)))
            case WindingDown(why):
                say(f"asking every rank to end: {why}")
            case WoundDown(in_time, late, grace) if in_time or late:
                say(describe_wind_down(in_time, late, grace))
            case Restarting():
                say(f"restarting: {describe_restart(notice)}")
            case Excluded(host, why):
                say(dated(f"excluding {host}, because {why}"))
            case Readmitted(host):
                say(f"{host} may join again")
            case NotGrowing(why):
                say(f"not growing the group: {why}")
            case Unhealthy(host, report):
                quote(f"tracker: {inert(host)} stays out: {describe_check(report)}")
            case Ended(ending):
                self.sum_up_refusals()
                verdict = "the job has failed" if ending.HasField("failure") else error_of(ending)
                say(dated(str(verdict)) if verdict else "the job has finished")

    def _refused(self, refusal: Refused) -> None:
        if time.monotonic() >= self._window_end:
            self.sum_up_refusals()
            self._window_end = time.monotonic() + _REFUSAL_WINDOW
        self._refusals += 1
        if self._refusals <= _REFUSALS_SHOWN:
            say(f"refused {refusal.who} ({refusal.reason}): {refusal.detail}")

    def sum_up_refusals(self) -> None:
        if self._refusals > _REFUSALS_SHOWN:
            say(f"refused {count(self._refusals - _REFUSALS_SHOWN, 'more caller')}")
        self._refusals = 0


def describe_restart(notice: Restarting) -> str:
    if not (decision := notice.decision):
        return notice.cause.cause
    pause = f" in {decision.pause:g} s, as failures come in quick succession" if decision.pause else ""
    why = f"; {decision.why}" if decision.why and decision.action is not Action.EXCLUDE else ""
    return f"the group forms again{pause} (restart {notice.restarts} of {notice.max_restarts}){why}"


def describe_straggler(notice: Straggling) -> str:
    return (
        f"Straggler: rank {notice.rank} on {inert(notice.host)} keeps the others waiting. In the last minute they "
        f"waited {notice.others_share:.0%} of the time, and it waited {notice.own_share:.0%}"
    )
