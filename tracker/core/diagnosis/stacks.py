"""The answers to a look, as `tracker stacks` shows them."""

from collections import defaultdict
from collections.abc import Iterable

from tracker.core.diagnosis import variables
from tracker.core.diagnosis.observations import Look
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
    alike: defaultdict[str, list[int]] = defaultdict(list)
    for rank in sorted(answers):
        if answers[rank].stack:
            alike[answers[rank].stack].append(rank)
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
    by_reason: defaultdict[str, list[int]] = defaultdict(list)
    for rank in wanted:
        if answer := look.answers.get(rank):
            if not answer.stack:
                by_reason[_NO_STACK.get(answer.process, "runs no Python that can be read")].append(rank)
        elif rank in silent and not look.was_cut_short:
            by_reason[f"no answer in {timeout:g} s: frozen, or in native code that holds the GIL"].append(rank)
        elif rank in silent or seats[rank] is not Seat.OPEN:
            by_reason["has left the group"].append(rank)
        else:
            by_reason[_why_unasked(rank, seats)].append(rank)
    return [pb.StackGroup(ranks=ranks, text=reason) for reason, ranks in by_reason.items()]


def _why_unasked(rank: int, seats: Seats) -> str:
    speaker = seats.speaker(rank)
    if not speaker.has_stream:
        return "speaks only XGBoost's protocol"
    if speaker.dropped_at is not None or speaker.left:
        return "not connected"
    return "has no process at the moment"


def profiles(look: Look, wanted: Iterable[int]) -> list[pb.StackGroup]:
    """One group for each rank that has given a profile, and one for the rest."""
    given = {rank: answer.profile for rank, answer in look.answers.items() if answer.profile}
    groups = [pb.StackGroup(ranks=[rank], profile=given[rank], answered=True) for rank in sorted(given)]
    if rest := [rank for rank in wanted if rank not in given]:
        why = "no probe has answered: it has ended, is frozen, holds the GIL, or runs no Python"
        groups.append(pb.StackGroup(ranks=rest, text="the group has ended meanwhile" if look.was_cut_short else why))
    return groups
