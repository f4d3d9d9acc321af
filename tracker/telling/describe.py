"""The one wording of each notice, and what takes it."""

from dataclasses import dataclass
from typing import Protocol

from tracker.core.model import notices
from tracker.core.model.decisions import Action
from tracker.core.model.notices import Notice
from tracker.dates import duration, rate_text
from worker._common.ranks import name_rank, name_ranks
from worker._common.reports import (
    describe_check,
    describe_failure,
    describe_progress,
    describe_round,
    describe_stall,
    describe_warning,
    describe_wind_down,
    error_of,
)
from worker._common.text import count, inert, some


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


class Sink(Protocol):
    """A place that is told of a job's notices."""

    def tell(self, notice: Notice, words: Words) -> None:
        """It is called on the tracker's loop, so it must not block. It may leave out what it has no use for."""


def describe(notice: Notice, slow_seconds: float, headline: str = "has ended") -> Words | None:
    """None for a notice that is no news, such as a collective of at most `slow_seconds`. `headline` words the end."""
    match notice:
        case notices.RoundOver(what, seconds, rank, host):
            if seconds > slow_seconds:
                return _line(f"slow: {what} took {seconds * 1000:,.0f} ms; rank {rank} on {host} came last")
        case notices.Forming(progress):
            return _line(f"waiting for the group ({progress.waited:.0f} s): {describe_progress(progress)}")
        case notices.Formed(size, generation, seconds):
            again = f" as generation {generation}" if generation else ""
            return _line(f"a group of {size:,} formed{again} after {seconds:.2f} s{_roles(notice)}")
        case notices.Refused(who, reason, detail):
            return _line(f"refused {who} ({reason}): {detail}")
        case notices.RoundOverdue(open_round):
            return _line(describe_round(open_round))
        case notices.Stalled(stall) | notices.Waiting(stall):
            return _finding(describe_stall(stall))
        case notices.Moving(seconds):
            return _line(f"the job is moving again, after a stall of {seconds:.0f} s", is_dated=True)
        case notices.Straggling():
            return _finding(inert(_straggler(notice)))
        case notices.SlowedDown():
            return _finding(inert(_slowdown(notice)))
        case notices.SlowdownOver(seconds, rate, counts_steps):
            now = rate_text(rate, "step" if counts_steps else "collective")
            return _line(f"the slowdown is over after {duration(seconds)}: the job runs at {now} again", is_dated=True)
        case notices.Warned(warning):
            return _finding(describe_warning(warning))
        case notices.Blamed(failure, ends_loop) if not ends_loop:
            return _finding(describe_failure(failure))
        case notices.Blamed(failure):
            loop = f"It has come {count(failure.repeats, 'time')} with no step gained, so --max-repeats ends the job"
            return _finding(f"{describe_failure(failure)}\n  {loop}")
        case notices.Held():
            return _finding(_held(notice))
        case notices.Debugging(rank, host, origin, None):
            return _line(f"a debugger from {origin} has opened on rank {rank} on {host}", is_dated=True)
        case notices.Debugging(rank, host, origin, float(seconds)):
            return _line(f"the debugger from {origin} has left rank {rank} after {duration(seconds)}", is_dated=True)
        case notices.Released(ranks, origin):
            return _line(f"`tracker debug` from {origin} has let {name_ranks(ranks)} go on", is_dated=True)
        case notices.WindingDown(why):
            return _line(f"asking every rank to end: {why}")
        case notices.WoundDown(in_time, late, grace, cut_short_by) if in_time or late:
            return _line(describe_wind_down(in_time, late, grace, cut_short_by))
        case notices.Restarting():
            return _line(f"restarting: {_why_restarting(notice)}")
        case notices.Recovered(blaming, forming, starting):
            return _line(
                f"the job trains again, {duration(blaming + forming + starting)} after the failure: "
                f"{duration(blaming)} to find it, {duration(forming)} to end the ranks and form again, "
                f"and {duration(starting)} from their start to the first step"
            )
        case notices.Excluded(host, why):
            return _line(f"excluding {host}, because {why}", is_dated=True)
        case notices.Readmitted(host):
            return Words(f"{inert(host)} may join again", opens_with_name=True)
        case notices.Unhealthy(host, report):
            return Words(f"{inert(host)} stays out: {describe_check(report)}", opens_with_name=True)
        case notices.NotGrowing(why):
            return _line(f"not growing the group: {why}")
        case notices.Ended(ending) if ending.HasField("join_timeout"):
            return _line(str(error_of(ending)), is_dated=True)
        case notices.Ended(ending):
            return _line(f"the job {headline}", is_dated=not ending.HasField("finished"))
    return None


def _held(notice: notices.Held) -> str:
    hold, command, are_several = notice.hold, f"tracker debug {notice.job_id}", len(notice.ranks) > 1
    what = f"raised {hold.cause}" if hold.cause else "reached breakpoint()"
    goes_on = f"{'they go' if are_several else 'it goes'} on{' to fail' if hold.cause else ''}"
    deadline = f", or after {hold.seconds:g} s with no session" if hold.seconds else ""
    lines = [
        f"Held: {name_ranks(notice.ranks)} at {hold.where} {'have' if are_several else 'has'} {what}",
        f"  {command} --rank {notice.ranks[0]}",
        f"  With `{command} --continue`{deadline}, {goes_on}",
    ]
    if 0 < hold.torch_timeout <= (hold.seconds or hold.torch_timeout):
        lines.append(f"  A rank that waits in a collective fails at torch's own timeout of {hold.torch_timeout:g} s")
    return "\n".join(map(inert, lines))


def _roles(formed: notices.Formed) -> str:
    ranks: dict[str, list[int]] = {}
    for (_, own), role in zip(formed.hosts, formed.roles, strict=False):
        if role:
            ranks.setdefault(role, []).extend(own)
    return f": {some([f'{name_ranks(own)} ({role})' for role, own in ranks.items()])}" if ranks else ""


def _straggler(notice: notices.Straggling) -> str:
    slowness, probably = notice.slowness, "" if notice.is_certain else "probably "
    how_much = f"{slowness - 1:.0%} slower than" if slowness < 2 else f"{slowness:.2g} times as slow as"
    how_much = how_much if slowness < 10 else "10 or more times as slow as"
    where = f"It spends the extra time at {notice.where}" if notice.where else "It spends the extra time on its GPU"
    by_design = ". It does other work than they do, so this may be by design" if notice.is_by_design else ""
    who = name_rank(notice.rank, notice.role, notice.host)
    return f"Straggler: {who} is {probably}{how_much} its peers, who wait for it. {where}{by_design}"


def _slowdown(notice: notices.SlowedDown) -> str:
    unit = "step" if notice.counts_steps else "collective"
    share = f"{notice.rate / notice.usual_rate:.0%} of its usual {rate_text(notice.usual_rate, unit)}"
    text = f"Slowdown: the job runs at {rate_text(notice.rate, unit)}, {share}"
    if not notice.where:
        return f"{text}. No one line explains it"
    who = f"The others probably wait for {notice.laggard}, where " if notice.laggard else ""
    return f"{text}. {who}{notice.where} takes {notice.share:.0%} of the time, and usually {notice.usual_share:.0%}"


def _line(text: str, is_dated: bool = False) -> Words:
    return Words(inert(text), is_dated=is_dated)


def _finding(text: str) -> Words:
    return Words(text, is_finding=True, is_dated=True)


def _why_restarting(notice: notices.Restarting) -> str:
    if not (decision := notice.decision):
        return notice.cause.cause
    pause = f" in {decision.pause:g} s, as failures come in quick succession" if decision.pause else ""
    why = f"; {decision.why}" if decision.why and decision.action is not Action.EXCLUDE else ""
    return f"the group forms again{pause} (restart {notice.restarts} of {notice.max_restarts}){why}"
