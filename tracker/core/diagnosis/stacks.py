"""The answers to a look, as `tracker stacks` shows them."""

from collections.abc import Iterable

from tracker.core.diagnosis import variables
from tracker.core.diagnosis.observations import Look
from tracker.core.diagnosis.scene import parties
from tracker.core.group.seats import Seats
from tracker.core.model.member import Seat
from tracker_proto.v1 import tracker_pb2 as pb

_NO_STACK = {
    pb.Activity.STOPPED: "stopped by a signal; py-spy (the extra [spy]) could show where",
    pb.Activity.UNRESPONSIVE: "in native code that holds the GIL; py-spy (the extra [spy]) could show where",
}


def grouped(look: Look) -> list[pb.StackGroup]:
    """Ranks whose main stacks are alike. Those that wait for nobody come first, and among equals the fewest."""
    answers = look.answers
    alike = parties({rank: answers[rank].stack for rank in sorted(answers) if answers[rank].stack})
    groups = sorted(alike.values(), key=lambda ranks: (bool(answers[ranks[0]].wait.op), len(ranks)))
    return [
        pb.StackGroup(
            ranks=ranks,
            text=look.stack(ranks[0]),
            where=answers[ranks[0]].where,
            answered=True,
            variables=variables.merged({rank: answers[rank].scopes for rank in ranks}),
        )
        for ranks in groups
    ]


def excuses(look: Look, wanted: Iterable[int], seats: Seats, timeout: float) -> list[pb.StackGroup]:
    """The ranks that gave no stack, grouped by the reason."""
    silent = {rank for ranks in look.unanswered.values() for rank in ranks}

    def excuse(rank: int) -> str:
        if answer := look.answers.get(rank):
            return _NO_STACK.get(answer.process, "runs no Python that can be read")
        if rank in silent and not look.was_cut_short:
            return f"no answer in {timeout:g} s: frozen, or in native code that holds the GIL"
        if rank in silent or seats[rank] is not Seat.OPEN:
            return "has left the group"
        speaker = seats.speaker(rank)
        if not speaker.has_stream:
            return "speaks only XGBoost's protocol"
        return "not connected" if speaker.dropped_at is not None or speaker.left else "has no process at the moment"

    given = {rank for rank, answer in look.answers.items() if answer.stack}
    by_reason = parties({rank: excuse(rank) for rank in wanted if rank not in given})
    return [pb.StackGroup(ranks=ranks, text=reason) for reason, ranks in by_reason.items()]


def profiles(look: Look, wanted: Iterable[int]) -> list[pb.StackGroup]:
    """One group for each rank that has given a profile, and one for the rest."""
    given = {rank: answer.profile for rank, answer in look.answers.items() if answer.profile}
    groups = [pb.StackGroup(ranks=[rank], profile=given[rank], answered=True) for rank in sorted(given)]
    if rest := [rank for rank in wanted if rank not in given]:
        why = "no probe has answered: it has ended, is frozen, holds the GIL, or runs no Python"
        groups.append(pb.StackGroup(ranks=rest, text="the group has ended meanwhile" if look.was_cut_short else why))
    return groups
