"""A stall in words."""

import textwrap
from collections.abc import Callable, Iterable, Mapping

from tracker.core.diagnosis.observations import Look
from tracker.core.diagnosis.scene import Basis, Scene, Stall, StallKind, parties
from tracker_proto import limits
from tracker_proto.v1 import tracker_pb2 as pb
from worker._common.ranks import name_ranks
from worker._common.text import cut
from worker._probe.waits import SOME_COLLECTIVE
from worker._watch.state import WORK, RunState, Sign

FINISHED = "finished"
_PARTIES_SHOWN, _PLACES_SHOWN = 4, 6
_LATELY_SECONDS = 2.0
_RUN_STATES = {
    RunState.STOPPED: "stopped by a signal",
    RunState.UNRESPONSIVE: "not answering (frozen, cut off, or in native code that holds the GIL)",
    RunState.DEBUGGED: "in a debugger",
    RunState.ENDED: "no longer running",
}
_LONE_CALL = (
    "One side has made a call that the other has not, as when only one rank saves or logs, or the ranks' data differ "
    "in length"
)


def describe(stall: Stall, scene: Scene, look: Look, host: str) -> pb.Stall:
    shown = stall.ranks[0]
    answer, text = look.answers.get(shown, pb.Activity()), why(stall, scene)
    if stall.culprits and answer.raised.cause:
        text += f". It is {'ending with' if answer.raised.is_uncaught else 'handling'} {answer.raised.cause}"
    if stall.kind is StallKind.NOBODY and stall.basis is Basis.GUESSED:
        latest = max(stall.ranks, key=lambda rank: scene.last(rank, Sign.OUTPUT))
        if _shows(stall, scene, latest, Sign.OUTPUT) and (line := look.answers.get(latest, answer).last_line):
            text += f". Rank {latest} still prints: {cut(line, limits.LAST_LINE_CHARS)}"
    return pb.Stall(
        ranks=stall.culprits[: limits.LISTED_ABSENT],
        host=host,
        seconds=scene.now - stall.since,
        where=answer.where or scene.of(shown).place.where,
        why=text,
        stack=_stacks(look, stall.ranks, is_titled=stall.is_tie or stall.kind is StallKind.MISMATCH),
        is_tie=stall.is_tie,
    )


def _stacks(look: Look, first: list[int], is_titled: bool) -> str:
    """One for each distinct place. The fault is as likely to show in a rank that nobody is known to wait for."""
    alike = parties({rank: stack for rank in [*first, *sorted(look.answers)] if (stack := look.stack(rank))})
    texts = [f"{name_ranks(ranks).capitalize()}:\n{textwrap.indent(stack, '  ')}" for stack, ranks in alike.items()]
    if own := look.stack(first[0]):
        if len(alike) == 1 or not is_titled:
            texts[0] = own
        if not is_titled and (clues := look.answers[first[0]].clues):
            texts[0] += f"\nIts variables: {clues}"
    if len(texts) > _PLACES_SHOWN:
        texts[_PLACES_SHOWN:] = [f"And {len(texts) - _PLACES_SHOWN:,} more, which `tracker stacks` shows"]
    return "\n".join(texts)


def why(stall: Stall, scene: Scene) -> str:
    place, who_waits = scene.of(stall.ranks[0]).place, "It waits" if stall.culprits else "They wait"
    variable = next(filter(None, (scene.of(rank).recorder_variable for rank in stall.ranks)), "")
    parts = (
        _finding(stall, scene),
        place.helpers_wait_in and f"Its other processes wait for it in {place.helpers_wait_in}",
        place.lock_file and f"{who_waits} for the lock file {place.lock_file}; delete it if its holder was killed",
        "It waits on a socket, so the fault may be at the other end" if place.is_on_socket and stall.culprits else "",
        variable and f"The flight recorder is off, and {variable}=2000 would tell more",
    )
    return ". ".join(filter(None, parts))


def positions(scene: Scene, ops: Mapping[int, str]) -> list[str]:
    """Where these ranks are, a line for each place. A rank that does not wait has an empty op."""
    places = {}
    for rank, op in ops.items():
        places[rank] = _at(f"waiting in {op}" if op else _RUN_STATES.get(scene.of(rank).process, ""), scene, rank)
    return [f"{name_ranks(ranks)}: {text}" for text, ranks in _fold(places) if text]


def out_of_step(scene: Scene, ops: Mapping[int, str]) -> str:
    def side(rank: int) -> str:
        return FINISHED if ops[rank] == FINISHED else _within(ops[rank] and f"in {ops[rank]}", scene, rank)

    sides = _clauses(ops, side, "was", "were")
    return f"the ranks' calls are probably out of step: {sides}. {_LONE_CALL}"


def _finding(stall: Stall, scene: Scene) -> str:
    if stall.basis is Basis.GUESSED or (stall.basis is Basis.LIKELY and stall.kind is StallKind.NOBODY):
        return _guess(stall, scene)
    probably = "" if stall.is_certain else "probably "
    match stall.kind:
        case StallKind.NOBODY:
            return _nobody_missing(stall)
        case StallKind.MISMATCH:
            return f"the collectives {probably}do not match: {_sides(stall, scene)}"
        case StallKind.CYCLE:
            waits = _clauses(stall.culprits, lambda rank: _at(_wait(stall, rank), scene, rank))
            return f"{name_ranks(stall.culprits)} {probably}wait for each other: {waits}"

    def for_it(rank: int) -> str:
        text = f"for it in {stall.waits[rank].op}"
        return text if stall.is_certain else _at(text, scene, rank)

    waits = _clauses(stall.others, for_it, f"{probably}waits", f"{probably}wait")
    if stall.kind is StallKind.LATE_GPU:
        return f"its GPU is still in an earlier kernel, and {waits}"
    doing = _doing(stall, scene, stall.culprits[0])
    return ", and ".join(filter(None, (doing and f"it is {doing}", waits)))


def _guess(stall: Stall, scene: Scene) -> str:
    def places(ranks: list[int], verb: str) -> str:
        return _clauses(ranks, lambda rank: f"at {scene.of(rank).place.where or '?'}", f"{verb}s", verb)

    if stall.kind is not StallKind.NOBODY:
        if stall.is_tie:
            return f"one of them is probably at fault: {places(stall.ranks, 'stay')}"
        others = places(stall.others, "spin" if all(map(scene.spins, stall.others)) else "stand")
        if any(_shows(stall, scene, rank, *WORK) for rank in stall.ranks):
            return f"nothing has advanced, but it may be at work, while {others}"
        is_suspect = scene.is_training or any(map(scene.spins, stall.others))
        return f"it is probably at fault, since {others}" if is_suspect else f"it stays there, while {others}"
    who = "it is" if stall.culprits else f"{name_ranks(stall.ranks)} {'is' if len(stall.ranks) == 1 else 'are all'}"
    all_call = all(_shows(stall, scene, rank, Sign.TRAFFIC) for rank in stall.ranks)
    if all_call or any(_shows(stall, scene, rank, Sign.LOOP, Sign.DATA) for rank in stall.ranks):
        return f"nothing has advanced, but {who} probably at light work"
    if any(map(scene.is_busy, stall.ranks)):
        return (
            f"nothing has advanced, and the cause is not known: {places(stall.ranks, 'stay')}. "
            "It may be a compile or a long kernel. `tracker profile` shows whether anything moves"
        )
    return f"nothing has advanced, and {who} idle there" if scene.is_training else f"{who} idle there"


def _doing(stall: Stall, scene: Scene, rank: int) -> str:
    if (state := scene.of(rank)).process in _RUN_STATES:
        return _RUN_STATES[state.process]
    if state.is_leaving and not state.place.where:
        return "exiting"
    if _shows(stall, scene, rank, *WORK):
        return "at work"
    if scene.spins(rank):
        return "busy in one place, as in a compile or a wait for its GPU"
    # After a peer's timeout, torch prints on every rank.
    return "printing" if stall.basis < Basis.TIMED_OUT and _shows(stall, scene, rank, Sign.OUTPUT) else ""


def _shows(stall: Stall, scene: Scene, rank: int, *signs: Sign) -> bool:
    return scene.last(rank, *signs) > max(stall.since + _LATELY_SECONDS / 2, (stall.since + scene.now) / 2)


def _sides(stall: Stall, scene: Scene) -> str:
    calls = stall.calls
    ops = {rank: one.op for rank in stall.ranks if (one := calls.get(rank) or stall.waits.get(rank))}
    only_shapes_differ = bool(calls) and len(set(ops.values())) == 1
    lines_differ = len({(scene.of(rank).place.line, scene.of(rank).place.within) for rank in stall.ranks}) > 1

    def side(rank: int) -> str:
        text = f"in {ops[rank]}" if rank in ops else ""
        text += f" of shape {calls[rank].shape}" if only_shapes_differ else ""
        return _within(text, scene, rank) if lines_differ else text

    sides = _clauses(stall.ranks, side, "is", "are")
    return sides if only_shapes_differ else f"{sides}. {_LONE_CALL}"


def _nobody_missing(stall: Stall) -> str:
    waits, first = _clauses(stall.ranks, lambda rank: _wait(stall, rank)), stall.waits[stall.ranks[0]]
    if not first.is_on_gpu:
        more = ". TORCH_DISTRIBUTED_DEBUG=DETAIL would check that their calls match" if first.number else ""
    elif first.has_started:
        more = ", and every GPU has begun it. NCCL_DEBUG=INFO would tell more"
    elif first.peers or first.op == SOME_COLLECTIVE:
        more = ". NCCL_DEBUG=INFO would tell more"
    else:
        more = ". TORCH_NCCL_ENABLE_TIMING=1 would show a GPU whose kernel hangs, and NCCL_DEBUG=INFO what NCCL does"
    return f"no rank is missing, and the cause is not known: {waits}{more}"


def _wait(stall: Stall, rank: int) -> str:
    wait = stall.waits[rank]
    return f"in {wait.op}" + (f" with {name_ranks(set(wait.peers))}" if wait.peers else "")


def _at(text: str, scene: Scene, rank: int) -> str:
    where = scene.of(rank).place.where
    return " ".join(filter(None, (text, where and f"at {where}")))


def _within(text: str, scene: Scene, rank: int) -> str:
    return ", within ".join(filter(None, (_at(text, scene, rank), scene.of(rank).place.within)))


def _clauses(ranks: Iterable[int], say: Callable[[int], str], one: str = "waits", many: str = "wait") -> str:
    folded = _fold({rank: say(rank) for rank in ranks})
    return "; ".join(f"{name_ranks(some)} {one if len(some) == 1 else many} {text}" for text, some in folded)


def _fold(texts: Mapping[int, str]) -> list[tuple[str, list[int]]]:
    return sorted(parties(texts).items(), key=lambda party: (len(party[1]), min(party[1])))[:_PARTIES_SHOWN]
