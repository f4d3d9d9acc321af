"""The answers to a look, as `tracker stacks` shows them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from tracker.core.diagnosis.observations import Look
from tracker.core.diagnosis.scene import parties
from tracker.core.group.seats import Seats
from tracker.core.model.member import Seat
from tracker_proto.v1 import tracker_pb2 as pb
from tracker_proto.v1.debug_pb2 import Scope
from worker._common.ranks import name_ranks

_VALUES_SHOWN = 4
_MOST_CHARS = 1024 * 1024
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
            variables=merged_variables({rank: answers[rank].scopes for rank in ranks}),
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


def merged_variables(by_rank: Mapping[int, Sequence[Scope]]) -> str:
    """Each variable once if all these ranks agree on it. Otherwise its values, the rarest first, with their ranks."""
    frames: dict[tuple[int, str], dict[str, dict[str, list[int]]]] = defaultdict(lambda: defaultdict(dict))
    for rank, scopes in by_rank.items():
        for depth, scope in enumerate(scopes):
            for line in scope.text.splitlines():
                frames[depth, scope.where][line.partition(" = ")[0]].setdefault(line, []).append(rank)
    lines = []
    for (_, where), variables in frames.items():
        lines.append(f"Variables at {where}:")
        lines += [f"  {line}" for values in variables.values() for line in _values(values, len(by_rank))]
    return "\n".join(lines)[:_MOST_CHARS]


def _values(ranks_by_line: Mapping[str, list[int]], everyone: int) -> list[str]:
    ordered = sorted(ranks_by_line.items(), key=lambda item: len(item[1]))
    if len(ordered[0][1]) == everyone:
        return [ordered[0][0]]
    lines = [f"{line}  ({name_ranks(ranks)})" for line, ranks in ordered]
    if (rest := len(lines) - _VALUES_SHOWN) > 1:
        lines[_VALUES_SHOWN - 1 : -1] = [f"… {rest:,} other values, which --rank shows"]
    return lines
