"""The one thing about a job that most needs attention, for the top of its page."""

import itertools
from collections.abc import Sequence
from typing import Literal, NamedTuple

from tracker.records.events import Event
from tracker.server.web.absence import Absence
from tracker.server.web.ranks import CAUSE, LATE, SLOW, Ranks
from tracker_proto.v1 import tracker_pb2 as pb
from worker._common.reports import describe_checks, describe_progress
from worker._common.text import count, inert, inert_lines, some

_NOTABLE_WAIT_SECONDS, _LONG_WAIT_SECONDS = 1, 10
_FRESH_WARNING_SECONDS = 600


class Attention(NamedTuple):
    tone: Literal["calm", "watch", "alarm"]
    headline: str
    detail: str = ""


def open_failure(status: pb.JobStatus) -> pb.Failure | None:
    """The failure that has ended the job, or from which it has not yet recovered."""
    failure = status.failure
    if not status.HasField("failure") or status.phase in ("running", "finished"):
        return None
    if not failure.restarting:
        return None if status.stopped else failure
    has_no_group = status.phase == "forming" or status.progress.joined < status.progress.world_size
    return failure if has_no_group and failure.generation + 1 == status.generation else None


def marks(status: pb.JobStatus) -> dict[int, str]:
    """The ranks that stand out, and why."""
    # At any moment somebody is the last to come to a barrier, and a straggler nearly always is.
    waited, slow = status.waiting.waited, dict.fromkeys(status.stragglers, SLOW)
    late = dict.fromkeys(status.waiting.missing if waited >= _NOTABLE_WAIT_SECONDS else (), LATE)
    marked = (slow | late if waited >= _LONG_WAIT_SECONDS else late | slow) | dict.fromkeys(status.stall.ranks, LATE)
    if (failure := open_failure(status)) and not failure.no_culprit:
        marked[failure.rank] = CAUSE
    return marked


def attention_of(
    status: pb.JobStatus, ranks: Ranks, absence: Absence, events: Sequence[Event], now: float
) -> Attention:
    if status.phase == "finished":
        return Attention("calm", "Every rank has finished")
    if status.phase == "failed":
        return _after_failing(status, absence)
    if status.phase == "forming":
        return _while_forming(status, absence, events)
    since_forming = list(itertools.takewhile(lambda event: event["event"] != "formed", reversed(events)))
    warnings = [event for event in since_forming if event["event"] == "warning"]
    # Nothing says when a warning has ceased to hold. So an old one gives way to what is known to last.
    return (
        _trouble(status, ranks)
        or _warning([one for one in warnings if now - one["time"] < _FRESH_WARNING_SECONDS])
        or _slowness(status, ranks, since_forming)
        or _warning(warnings)
        or _calm(status, ranks)
    )


def _who_failed(failure: pb.Failure) -> str:
    return "The group failed" if failure.no_culprit else f"Rank {failure.rank} on {inert(failure.host)} failed"


def _after_failing(status: pb.JobStatus, absence: Absence) -> Attention:
    failure, joined = open_failure(status), describe_progress(status.progress)
    if status.stopped:
        waited = f"It was still waiting for {count(absence.seats, 'more worker')}: {joined}" if absence.seats else ""
        return Attention("watch", f"The job was stopped {inert(status.stopped)}", waited)
    if not failure:
        return Attention("alarm", f"The group {'did not form again' if status.generation else 'never formed'}", joined)
    if failure.restarting:
        who = some(absence.hosts_not_back, shown=3) or count(absence.seats, "worker")
        detail = f"The group did not form again in time: {joined}"
        return Attention("alarm", f"{_who_failed(failure)}, and {who} did not come back", detail)
    if failure.no_culprit:
        return Attention("alarm", "The job has failed, with no rank known to be the cause")
    return Attention("alarm", f"{_who_failed(failure)} first")


def _while_forming(status: pb.JobStatus, absence: Absence, events: Sequence[Event]) -> Attention:
    progress = status.progress
    if progress.is_fenced or not absence.seats:
        waiting = f"About to form again: {describe_progress(progress)}"
    else:
        waiting = (
            f"Waiting for {count(absence.seats, 'more worker')}: {progress.joined:,} of {progress.world_size:,} joined"
        )
        waiting += f"; {inert(describe_checks(progress))}" if progress.preparing else ""
    if not status.generation:
        return Attention("calm", waiting)
    plan = next((inert(event["text"]) for event in reversed(events) if event["event"] == "restarting"), "")
    if failure := open_failure(status):
        return Attention("watch", f"{_who_failed(failure)}. {waiting}", plan)
    return Attention("watch", waiting, plan)


def _trouble(status: pb.JobStatus, ranks: Ranks) -> Attention | None:
    """What has brought a running job to a halt."""
    if status.winding_down:
        return Attention("watch", f"Asking every rank to end: {inert(status.winding_down)}")
    if who := ranks.name("failed"):
        return Attention("alarm", f"Failed: {who}. The tracker is finding the first cause")
    if who := ranks.name("reconnecting"):
        return Attention("watch", f"Waiting for {who} to reconnect")
    if status.HasField("stall"):
        who = ranks.name(LATE)
        return Attention("alarm", f"Stalled by {who}" if who else "Stalled, with no rank known to be at fault")
    return _open_round(status, ranks) if status.waiting.waited >= _LONG_WAIT_SECONDS else None


def _warning(latest_first: Sequence[Event]) -> Attention | None:
    if not latest_first:
        return None
    return Attention("watch", f"Running, with {count(len(latest_first), 'warning')}", _first_line(latest_first[0]))


def _slowness(status: pb.JobStatus, ranks: Ranks, latest_first: Sequence[Event]) -> Attention | None:
    if who := ranks.name(SLOW):
        told = (one for one in latest_first if one["event"] == "straggler" and one["rank"] in status.stragglers)
        return Attention("watch", f"Running, but held back by {who}", next(map(_first_line, told), ""))
    return Attention("watch", "Running, but slower than usual", status.slowdown) if status.slowdown else None


def _first_line(event: Event) -> str:
    return inert_lines(event["text"])[0]


def _calm(status: pb.JobStatus, ranks: Ranks) -> Attention:
    if brief_wait := _open_round(status, ranks):
        return brief_wait._replace(tone="calm")
    if not status.HasField("waiting") and (who := ranks.name("waiting")):
        return Attention("calm", f"Waiting in a collective, or for a key of the store: {who}")
    return Attention("calm", "Running, with no trouble seen")


def _open_round(status: pb.JobStatus, ranks: Ranks) -> Attention | None:
    if not (status.HasField("waiting") and (who := ranks.name(LATE))):
        return None
    return Attention("watch", f"Waiting for {who}: {inert(status.waiting.what)}, {status.waiting.waited:.0f} s so far")
