"""Outcomes in words, and as errors, so that the tracker and every worker tell the same story."""

import signal
from collections.abc import Sequence

from tracker_proto import kinds
from tracker_proto.errors import JoinTimeout, PeerFailed, PeerLeft, Rejected, TrackerError, TrackerLost, WaitTimeout
from tracker_proto.v1 import tracker_pb2 as pb
from worker._common.ranks import name_rank, name_ranks
from worker._common.text import inert, inert_lines, some
from worker._common.tracebacks import apart_from


def describe_status(status: int) -> str:
    return f"exit status {status}" if status >= 0 else f"killed by {_name_signal(-status)}"


def _name_signal(number: int) -> str:
    return next((member.name for member in signal.Signals if member == number), f"signal {number}")


def describe_progress(progress: pb.Progress) -> str:
    text = f"{progress.joined:,} of {progress.world_size:,} joined"
    if progress.is_fenced:
        return f"{text}; processes of the last generation may still run, and are waited for"
    if progress.missing:
        plural = "s" if progress.missing_count > 1 else ""
        text += f"; missing {progress.missing_kind}{plural} {some(progress.missing, progress.missing_count)}"
    return f"{text}; {describe_checks(progress)}" if progress.preparing else text


def describe_checks(progress: pb.Progress) -> str:
    hosts = some(progress.preparing, progress.preparing_count)
    return f"{hosts} {'are running their' if progress.preparing_count > 1 else 'is running its'} checks"


def describe_round(waiting: pb.OpenRound) -> str:
    absent = name_ranks(waiting.missing, waiting.missing_count)
    return f"{inert(waiting.what)} has waited {waiting.waited:.0f} s for {absent}, with {waiting.arrived:,} there"


def missing_of(progress: pb.Progress) -> list[str | int]:
    return [int(name) if progress.missing_kind == "rank" else name for name in progress.missing]


def describe_check(report: pb.Exit) -> str:
    """Says how a health check failed."""
    return "\n".join([inert(report.cause), *(f"    {inert(line.text)}" for line in report.last_lines)])


def describe_wind_down(in_time: Sequence[int], late: Sequence[int], grace: float, cut_short_by: int = 0) -> str:
    if not late:
        return f"{name_ranks(in_time)} ended in time"
    others = f"{name_ranks(in_time)} ended in time" if in_time else "no rank ended in time"
    if cut_short_by:
        were = "was" if len(late) == 1 else "were"
        return f"{others}; {name_ranks(late)} {were} killed, because {_name_signal(cut_short_by)} cut the grace short"
    return f"{others}; {name_ranks(late)} did not end within the {grace:g} s of --grace"


def headline(failure: pb.Failure) -> str:
    if failure.is_planned:
        return f"Restarting: {inert(failure.cause)}"
    if failure.kind == pb.KIND_WARNING:
        return f"Failed: {inert(failure.cause)}"
    if failure.no_culprit:
        return f"Failed, with no rank known to be the cause: {inert(failure.cause)}"
    return f"First failure: {inert(name_rank(failure.rank, failure.role, failure.host))}: {inert(failure.cause)}"


def describe_failure(failure: pb.Failure) -> str:
    """Everything after the headline is indented, so that no worker's text can pass for a line of ours."""
    lines = [headline(failure)]
    if failure.traceback:
        lines += [f"  {line}" for line in inert_lines(failure.traceback)]
    if failure.clues:
        lines.append(f"  Its variables: {inert(failure.clues)}")
    for title, entries in (
        ("Its last lines", apart_from(failure.traceback, failure.last_lines)),
        ("Its machine's last reading", failure.last_reading),
        ("Also reported" if failure.no_culprit else "Consequences", failure.consequences),
        ("The others", failure.others),
    ):
        if entries:
            lines += [f"  {title}:", *(f"    {line}" for entry in entries for line in inert_lines(entry))]
    return "\n".join(lines)


def stall_headline(stall: pb.Stall) -> str:
    who = inert(name_rank(stall.ranks[0], stall.role, stall.host)) if stall.ranks else "the job"
    more = f", and {name_ranks(stall.ranks[1:])}," if stall.ranks[1:] else ""
    where = f" at {inert(stall.where)}" if stall.where else ""
    kill = (
        f". If this goes on, --hang-timeout ends it in {stall.killed_in:.0f} s" if stall.HasField("killed_in") else ""
    )
    title = "Waiting" if stall.is_note else "Stalled"
    return f"{title}: {who}{more} for {stall.seconds:.0f} s{where}: {inert(stall.why)}{kill}"


def describe_stall(stall: pb.Stall) -> str:
    """A note is one line."""
    stack = inert_lines(stall.stack) if stall.stack and not stall.is_note else []
    return "\n".join([stall_headline(stall), *(f"  {line}" for line in stack)])


def describe_warning(warning: pb.Warning) -> str:
    is_titled = warning.kind in (kinds.WarningKind.NETWORK, kinds.WarningKind.MISMATCH)
    return f"{warning.kind.capitalize() if is_titled else 'Warning'}: {inert(warning.text)}"


def rejected(reason: str, detail: str) -> Rejected:
    return Rejected(f"Rejected ({reason}): {inert(detail)}", reason)


def join_timeout(progress: pb.Progress) -> JoinTimeout:
    return JoinTimeout(
        f"The group did not form within {progress.waited:.3g} s: {describe_progress(progress)}. "
        "To wait longer, raise TRACKER_TIMEOUT or --timeout.",
        missing_of(progress),
    )


def error_of(outcome: pb.Down) -> TrackerError | None:
    """The error that a message announces, if any."""
    match outcome.WhichOneof("kind"):
        case "failure":
            first = outcome.failure
            culprit = (-1, "") if first.no_culprit else (first.rank, first.host)
            facts = (*culprit, first.cause, first.traceback, first.restarting, first.last_lines)
            return PeerFailed(describe_failure(first), *facts, kinds.name_of(first.kind), first.role)
        case "stopped":
            return TrackerLost(f"The job was stopped {inert(outcome.stopped)}")
        case "join_timeout":
            return join_timeout(outcome.join_timeout)
        case "refusal":
            return rejected(outcome.refusal.reason, outcome.refusal.detail)
    return None


def error_of_problem(problem: pb.Problem, absent_keys: int = 0) -> Exception:
    """The error for a collective or store call that could not complete. It may list fewer than `absent_keys`."""
    detail = inert(problem.detail)
    match problem.kind:
        case pb.Problem.PEER_LEFT:
            return PeerLeft(detail, problem.ranks[0])
        case pb.Problem.TIMEOUT if problem.keys:
            named = some([*map(repr, problem.keys)], absent_keys)
            return WaitTimeout(f"Timed out waiting for the store: nobody has set {named}", problem.keys)
        case pb.Problem.TIMEOUT:
            return WaitTimeout(detail, problem.ranks)
        case pb.Problem.MISMATCH:
            return TrackerError(f"Collectives do not match: {detail}")
    return ValueError(detail)
