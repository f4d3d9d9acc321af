"""How a job is, in one sentence. The console, `status`, the report, the page and notifications all take it from here.

It is worked out from a status, so it follows what is true now. A record can stand in for a tracker that has gone.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from tracker.dates import date, duration
from tracker.records.events import ENDED, Event, Outcome
from tracker.vitals import ALL_BUT_FULL, NEARLY_FULL, memory_share, part_of
from tracker_proto.kinds import WarningKind
from tracker_proto.v1 import tracker_pb2 as pb
from worker._common import reports
from worker._common.ranks import name_rank, name_ranks
from worker._common.text import count, inert, inert_lines, some

NOTABLE_WAIT_SECONDS, LONG_WAIT_SECONDS = 1, 10
NO_PACE = dict.fromkeys(("steps_per_second", "collectives_per_second", "eta_seconds"))
_WARNINGS_OF_A_KIND = 3
_FREED_SHARE = 0.05
_GONE = {
    "finished": "has finished",
    "requeued": "was requeued, and has not started again",
    "timed_out": "has failed, because its group did not form in time",
    "lost": "has lost its tracker, so its end is not known",
    "unreachable": "has a tracker that does not answer",
}


class Headline(NamedTuple):
    state: str
    """The phase or the outcome, or `stalled`."""
    tone: str
    """`calm`, `watch` or `alarm`."""
    text: str
    """It follows the job's name, as in `is running, but slower than usual`."""
    lines: list[str]
    """The evidence for each of its clauses, without stacks."""


class _Clause(NamedTuple):
    words: str
    lines: Sequence[str] = ()
    is_trouble: bool = True


def headline_of(status: pb.JobStatus, state: str = "") -> Headline:
    """Of the workers, it needs only those in trouble. `state` is for what only a record can know."""
    state = state or _state(status)
    main, drags = _main(status, state), list(_drags(status)) if status.phase == "running" else []
    rest = [*_warnings(status), *_earlier_failures(status, state)]
    but = [f"{'and' if main.is_trouble else 'but'} {' and '.join(drag.words for drag in drags)}"] if drags else []
    text, parts = ", ".join([main.words, *but, *(part.words for part in rest)]), [main, *drags, *rest]
    is_alarm = state in ("stalled", "failed", "timed_out", "lost")
    tone = "watch" if any(part.is_trouble for part in parts) else "calm"
    lines = [inert(line) for part in parts for line in part.lines]
    return Headline(state, "alarm" if is_alarm else tone, inert(text), lines)


def recorded_headline(events: Sequence[Event], phase: str) -> Headline:
    """A record does not say when a straggler has caught up or a note has lapsed, so those are left to its story."""
    status = pb.JobStatus(phase=phase)
    for event in events:
        kind, failure = event["event"], status.failure
        if kind in ("formed", "moving", "resumed", "failure", "restarting"):
            status.ClearField("stall")
        if kind in ("formed", "resumed", "slowdown_over"):
            status.slowdown = ""
        if kind == "stall":
            status.stall.MergeFrom(pb.Stall(ranks=event["ranks"], host=inert(event["host"] or "")))
            status.stall.role = inert(event.get("role") or "")
        elif kind == "slowdown":
            status.slowdown = kind
        elif kind == "warning":
            status.warnings.add(kind=inert(event.get("kind") or "unknown"))
        elif kind == "failure":
            rank = event.get("rank")
            failure.CopyFrom(pb.Failure(rank=rank or 0, host=inert(event["host"] or ""), no_culprit=rank is None))
            failure.role = inert(event.get("role") or "")
        elif kind in ("restarting", "formed") and status.HasField("failure") and not failure.restarting:
            status.restarts, failure.restarting = status.restarts + 1, True
    state = (events[-1].get("outcome") or phase) if phase in ENDED else ""
    return headline_of(status, state)._replace(lines=[])


def open_failure(status: pb.JobStatus) -> pb.Failure | None:
    """The failure that has ended the job, or from which it has not yet recovered."""
    failure = status.failure
    if not status.HasField("failure") or status.phase in ("running", "finished"):
        return None
    if not failure.restarting:
        return None if status.stopped else failure
    has_no_group = status.phase == "forming" or status.progress.joined < status.progress.world_size
    return failure if has_no_group and failure.generation + 1 == status.generation else None


def hosts_left_out(status: pb.JobStatus) -> list[str]:
    """An entry for each, which may have several lines."""
    excluded = [inert(f"{host} is left out, because {why}") for host, why in sorted(status.excluded.items())]
    unhealthy = [f"{host} stays out: {why}" for host, why in sorted(status.unhealthy.items())]
    return excluded + ["\n".join(inert_lines(text)) for text in unhealthy]


def is_advancing(status: pb.JobStatus) -> bool:
    """Otherwise the job's last rate says nothing of the present, and no time left can be foretold."""
    return status.phase == "running" and not status.HasField("stall") and status.steps.due_in >= 0


def _state(status: pb.JobStatus) -> str:
    if status.stopped:
        return Outcome.STOPPED.value
    if status.phase == "failed" and (status.failure.restarting or not status.HasField("failure")):
        return Outcome.TIMED_OUT.value
    return "stalled" if status.phase == "running" and status.HasField("stall") else status.phase


def _main(status: pb.JobStatus, state: str) -> _Clause:
    progress, failure, stall = status.progress, status.failure, status.stall
    lacking = progress.world_size - progress.joined
    joined = [reports.describe_progress(progress)] if lacking > 0 or progress.is_fenced else []
    if state in _GONE:
        return _Clause(_GONE[state], joined, is_trouble=state != "finished")
    if state == "stopped":
        return _Clause(f"was stopped {status.stopped}".strip(), joined)
    if state == "failed":
        is_known = bool(failure.host) and not failure.no_culprit
        return _Clause(f"has failed, because of {_culprit(failure)}" if is_known else "has failed")
    if state == "forming":
        words = f"is waiting for {count(lacking, 'more worker')}" if lacking > 0 else "is forming"
        return _Clause(words, joined, is_trouble=False)
    if state == "stalled":
        more = f" and {count(len(stall.ranks) - 1, 'other')}" if stall.ranks[1:] else ""
        is_known = bool(stall.ranks) and not stall.is_tie
        who = name_rank(stall.ranks[0], stall.role, stall.host) if is_known else ""
        return _Clause(f"is stalled by {who}{more}" if who else "is stalled")
    if status.winding_down:
        return _Clause("is asking every rank to end", [status.winding_down])
    if hosts := _hosts(one for one in status.workers if one.state == "failed"):
        return _Clause(f"has had a failure on {hosts}, whose first cause is being found")
    if hosts := _hosts(one for one in status.workers if one.state == "reconnecting"):
        return _Clause(f"is waiting for {hosts} to reconnect")
    # At any moment somebody is the last to come to a barrier, and a straggler nearly always is.
    if (waiting := status.waiting).waited >= (LONG_WAIT_SECONDS if status.stragglers else NOTABLE_WAIT_SECONDS):
        who = _ranks(status, waiting.missing, waiting.missing_count)
        return _Clause(f"is waiting for {who}", [reports.describe_round(waiting)], waiting.waited >= LONG_WAIT_SECONDS)
    return _Clause("is running", is_trouble=False)


def _drags(status: pb.JobStatus) -> Iterator[_Clause]:
    """What ails a job whose group runs."""
    if status.held:
        who = name_ranks(status.held, shown=4)
        yield _Clause(f"with {who} held for a debugger", [f"Held for `tracker debug`: {name_ranks(status.held)}"])
    if status.debugged:
        who = name_ranks(status.debugged, shown=4)
        yield _Clause(f"with {who} in a debugger", [f"In a debugger: {name_ranks(status.debugged)}"])
    if status.HasField("note"):
        yield _Clause("in a long wait", [reports.stall_headline(status.note)], is_trouble=False)
    elif status.steps.due_in < 0 and not status.HasField("stall"):
        yield _Clause(f"without a step for {duration(status.steps.latest.age)}", is_trouble=False)
    if status.stragglers:
        yield _Clause(f"held back by {_ranks(status, status.stragglers)}", status.straggling)
    if status.slowdown:
        yield _Clause("slower than usual", [status.slowdown])
    if full := sorted((one for one in status.hosts if memory_share(one) >= ALL_BUT_FULL), key=memory_share)[::-1]:
        worst = f"Memory on {full[0].host}: {part_of(full[0].memory_used, full[0].memory_limit)} is in use"
        yield _Clause(f"short of memory on {some([one.host for one in full], shown=3)}", [worst])
    if status.full_size > status.progress.world_size:
        yield _Clause(f"with only {status.progress.world_size:,} of its {status.full_size:,} workers")


def _warnings(status: pb.JobStatus) -> Iterator[_Clause]:
    """A job that has ended answers for all that it has had."""
    by_kind: dict[str, list[pb.Warning]] = {}
    for warning in status.warnings:
        if status.phase in ENDED or not _is_relieved(warning, status):
            by_kind.setdefault(warning.kind, []).append(warning)
    if by_kind:
        shown = sorted((one for own in by_kind.values() for one in own[-_WARNINGS_OF_A_KIND:]), key=lambda w: -w.time)
        lines = [f"{reports.describe_warning(one)} [{date(one.time)}]" for one in shown]
        yield _Clause(f"with {count(sum(map(len, by_kind.values())), 'warning')} ({', '.join(by_kind)})", lines)


def _is_relieved(warning: pb.Warning, status: pb.JobStatus) -> bool:
    """Whether the memory or the disk that it warned of has since been freed."""
    vitals = next((one for one in status.hosts if one.host == warning.host), None) if warning.share else None
    if not vitals:
        return False
    disks = [one for one in (vitals.shared_memory, *vitals.disks) if one.size and one.mount == warning.subject]
    shares = [memory_share(vitals)] if warning.kind == WarningKind.MEMORY else [one.used / one.size for one in disks]
    return any(share < min(warning.share - _FREED_SHARE, NEARLY_FULL) for share in shares)


def _earlier_failures(status: pb.JobStatus, state: str) -> Iterator[_Clause]:
    failure = status.failure
    if state == "failed" and status.restarts:
        yield _Clause(f"after {count(status.restarts, 'restart')}")
    elif state != "failed" and status.HasField("failure"):
        words = f"after {status.restarts:,} failures, the last" if status.restarts > 1 else "after a failure"
        lines = [] if open_failure(status) else [f"{reports.headline(failure)} [{date(failure.time)}]"]
        yield _Clause(f"{words} of {_culprit(failure)}", lines, is_trouble=status.phase == "forming")


def _culprit(failure: pb.Failure) -> str:
    return "no known rank" if failure.no_culprit else name_rank(failure.rank, failure.role, failure.host)


def _ranks(status: pb.JobStatus, ranks: Sequence[int], total: int = 0) -> str:
    wanted = set(ranks)
    hosts = _hosts(one for one in status.workers if one.HasField("rank") and one.rank in wanted)
    return name_ranks(ranks, total, shown=4) + (f" on {hosts}" if hosts and total <= len(wanted) else "")


def _hosts(workers: Iterable[pb.JobStatus.Worker]) -> str:
    return some(list(dict.fromkeys(one.host for one in workers)), shown=3)
