"""Whether the network explains a stall or a failure for which no rank is missing.

A rank that has only lost a peer, or has timed out, is a victim. If no other rank explains that, a fresh check may. A
fault that was there before the start explains nothing once the ranks have communicated: they evidently do without it.
"""

from collections.abc import Collection, Sequence

from tracker.core.blame.causes import Cause, GroupFault
from tracker.core.checks.finding import Finding
from tracker.core.diagnosis.scene import Scene
from tracker.core.group.seats import Seats
from tracker_proto.v1 import tracker_pb2 as pb
from worker._common import consequences


def may_explain_stall(stall: pb.Stall, scene: Scene) -> bool:
    return all(scene.of(rank).wait for rank in stall.ranks)


def may_explain_failure(failure: pb.Failure, scene: Scene) -> bool:
    if failure.kind == pb.KIND_HANG:
        return failure.no_culprit or scene.of(failure.rank).wait is not None
    return consequences.is_one(failure.consequence) or failure.was_starting


def relevant(findings: Sequence[Finding], known_at_start: Collection[str], scene: Scene) -> list[Finding]:
    return [finding for finding in findings if not (scene.has_communicated and finding.subject in known_at_start)]


def blame(failure: pb.Failure, findings: Sequence[Finding], seats: Seats) -> None:
    """Makes `failure` the network's. It counts against a host only if the check has singled out that one alone."""
    culprits = {host for finding in findings for host in finding.culprits or ("",)}
    owner = next((owner for owner in seats.owners if {owner.join.machine} == culprits), None)
    witness = "the job" if failure.no_culprit else f"rank {failure.rank}"
    Cause(pb.KIND_NETWORK, failure.cause, GroupFault(findings[0].text, witness)).write_to(failure)
    failure.symptom, failure.no_culprit = "network", owner is None
    if owner and failure.rank not in owner.ranks:
        failure.rank, failure.host, failure.traceback = owner.rank, owner.join.machine, ""
        del failure.last_lines[:]
