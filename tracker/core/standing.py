"""A job's state as the policy wants it."""

from collections import Counter

from tracker.core.blame import causes
from tracker.core.forming.lobby import Lobby
from tracker.core.generation import Generation
from tracker.core.healing import policy
from tracker.core.healing.policy import Fault, Standing
from tracker.core.model.decisions import Reason
from tracker_proto.v1 import tracker_pb2 as pb


def of(lobby: Lobby, group: Generation | None) -> Standing:
    seats: Counter[str] = Counter()
    for owner in group.seats.owners if group else lobby.seating.members.values():
        seats[owner.join.machine] += owner.weight if owner.dropped_at is None and not owner.departs else 0
    spares = [(spare.join.machine, spare.weight) for spare in lobby.spares.members.values()]
    return Standing(seats, spares, _obstacle(group))


def fault(group: Generation, failure: pb.Failure, lasted: float) -> Fault:
    is_nobodys = failure.no_culprit or group.seats.owner_of[failure.rank].departs
    symptom = policy.symptom(failure.cause)
    # A bare exit status says too little: a peer's death may have caused it.
    is_telling = bool(failure.traceback) and not causes.of_failure(failure)
    is_shared = is_telling and any(
        other.failure.host != failure.host and policy.symptom(other.failure.cause) == symptom
        for other in group.suspects.by_rank.values()
    )
    return Fault("" if is_nobodys else failure.host, failure.rank, failure.cause, is_shared, lasted)


def _obstacle(group: Generation | None) -> Reason | None:
    if group is None or group.over:
        return Reason.NOT_RUNNING
    if group.wind_down or group.inquiry.is_open:
        return Reason.BUSY
    if group.unfinished < len(group.seats):
        return Reason.FINISHING
    return None if all(owner.has_stream for owner in group.seats.owners) else Reason.DEAF
