"""A diagnosis in words."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable

from tracker.core.stalls.facts import UNKNOWN, Diagnosis, Doing, Kind, Observation, Observations
from worker._common.ranks import name_ranks

_PARTIES_SHOWN = 4
_TRICKLE = "Every rank still moves a little data, so this may be light work"
_TRICKLE_LAG = 2.0  # What a rank moved before it came to rest is read a little later.
_STATES = {
    Doing.STOPPED: "stopped by a signal",
    Doing.SILENT: "not answering (frozen, cut off, or in native code that holds the GIL)",
    Doing.DEBUGGED: "in a debugger",
    Doing.ENDED: "no longer running",
}


def why(found: Diagnosis, seen: Observations) -> str:
    involved = [seen.get(rank, UNKNOWN) for rank in (*found.ranks, *found.others)]
    lock, who_waits = involved[0].lock_file, "It waits" if found.ranks else "They wait"
    variable = next(filter(None, (one.recorder_variable for one in involved)), "")
    notes = (
        lock and f"{who_waits} for the lock file {lock}; delete it if its holder was killed",
        variable and f"The flight recorder is off, and {variable}=2000 would tell more",
        _TRICKLE * (found.trickled_at(seen) > found.since + _TRICKLE_LAG),
    )
    return ". ".join(filter(None, (_finding(found, seen), *notes)))


def _finding(found: Diagnosis, seen: Observations) -> str:
    probably, everyone = "" if found.is_certain else "probably ", [*found.ranks, *found.others]
    match found.kind:
        case Kind.STOPPED | Kind.ABSENT:
            state = _state_of(seen.get(found.ranks[0], UNKNOWN))
            waits = _parties(found.others, seen, lambda one: f"for it in {one.wait.op}", f"{probably}wait")
            return ", and ".join(filter(None, (state and f"it is {state}", waits)))
        case Kind.LATE_GPU:
            waits = _parties(found.others, seen, lambda one: f"for it in {one.wait.op}", "wait")
            return f"its GPU is still in an earlier kernel, and {waits}"
        case Kind.MISMATCH:
            return f"the collectives {probably}do not match: {_calls(everyone, seen)}"
        case Kind.CYCLE:
            waits = _parties(found.ranks, seen, lambda one: _at(_awaited(one), one), "wait")
            return f"{name_ranks(found.ranks)} {probably}wait for each other: {waits}"
        case Kind.ODD_STACK | Kind.ODD_AMONG_BUSY:
            if found.is_tie:
                return f"one of them is probably at fault: {_places(everyone, seen, 'stay')}"
            verb = "spin" if all(seen[rank].spins for rank in found.others) else "stand"
            return f"it is probably at fault, since {_places(found.others, seen, verb)}"
        case Kind.ALL_WAIT:
            return _nobody_missing(found, seen)
        case Kind.ALL_SPIN:
            return (
                f"nothing has advanced, and the cause is not known: {_places(everyone, seen, 'stay')}. "
                "It may be a compile or a long kernel, or a hang in a GPU or the network"
            )
    are = "is" if len(everyone) == 1 else "are all"
    if found.kind is Kind.ALL_PRINT:
        return f"nothing has advanced, and {name_ranks(everyone)} {are} idle but for printing"
    return f"{name_ranks(everyone)} {are} idle there, in no collective"


def _state_of(one: Observation) -> str:
    if one.doing is Doing.OUTSIDE and one.spins:
        return "busy in one place, as in a compile or a wait for its GPU"
    return _STATES.get(one.doing) or ("busy" if one.is_sampled and one.quiet_since == math.inf else "")


def _calls(ranks: list[int], seen: Observations) -> str:
    only_shapes_differ = len({seen[rank].wait.op for rank in ranks}) == 1
    lines_differ = len({seen[rank].line for rank in ranks}) > 1

    def call(one: Observation) -> str:
        text = f"in {one.wait.op}" + (f" of shape {one.wait.shape}" if only_shapes_differ else "")
        return _at(text, one) if lines_differ else text

    hint = ". One side may have left a loop early, as when the ranks' data differ in length"
    return _parties(ranks, seen, call, "wait") + hint * (lines_differ or not only_shapes_differ)


def _nobody_missing(found: Diagnosis, seen: Observations) -> str:
    waits, first = _parties(found.others, seen, _awaited, "wait"), seen[found.others[0]].wait
    if not first.is_on_gpu:
        return f"nobody is missing, so look at the network or a device: {waits}"
    if first.has_started:
        return f"every GPU has begun it, so look at the network: {waits}"
    hint = "" if first.peers else ". TORCH_NCCL_ENABLE_TIMING=1 would show a GPU whose kernel hangs"
    return f"no rank is missing, so look at the network or a GPU: {waits}{hint}"


def positions(seen: Observations) -> list[str]:
    """Where ranks are, a line for each place."""

    def place(one: Observation) -> str:
        return _at(f"waiting in {one.wait.op}" if one.doing is Doing.WAITING else _STATES.get(one.doing, ""), one)

    return [f"{name_ranks(ranks)}: {text}" for text, ranks in _fold(seen, seen, place) if text]


def _at(text: str, one: Observation) -> str:
    return " ".join(filter(None, (text, one.where and f"at {one.where}")))


def _places(ranks: Iterable[int], seen: Observations, verb: str) -> str:
    return _parties(ranks, seen, lambda one: f"at {one.where or '?'}", verb)


def _awaited(one: Observation) -> str:
    wait = one.wait
    return f"in {wait.op}" + (f" with {name_ranks(set(wait.peers))}" if wait.peers else "")


def _parties(ranks: Iterable[int], seen: Observations, say: Callable[[Observation], str], verb: str) -> str:
    return "; ".join(
        f"{name_ranks(some)} {verb}{'s' * (len(some) == 1)} {text}" for text, some in _fold(ranks, seen, say)
    )


def _fold(ranks: Iterable[int], seen: Observations, say: Callable[[Observation], str]) -> list[tuple[str, list[int]]]:
    by_text: defaultdict[str, list[int]] = defaultdict(list)
    for rank in ranks:
        by_text[say(seen.get(rank, UNKNOWN))].append(rank)
    return sorted(by_text.items(), key=lambda party: (len(party[1]), min(party[1])))[:_PARTIES_SHOWN]
