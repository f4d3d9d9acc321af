"""A diagnosis in words. They travel as text, so that every release tells the same story."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable

from tracker.core.stalls.diagnosis import UNKNOWN, Diagnosis, Doing, Kind, Observation, Observations
from worker._common.ranks import name_ranks

_PARTIES_SHOWN = 4
_STATES = {
    Doing.STOPPED: "stopped by a signal",
    Doing.SILENT: "not answering (frozen, cut off, or in native code that holds the GIL)",
    Doing.DEBUGGED: "in a debugger",
    Doing.ENDED: "no longer running",
}


def why(found: Diagnosis, seen: Observations) -> str:
    first = seen.get(found.ranks[0], UNKNOWN) if found.ranks else UNKNOWN
    match found.kind:
        case Kind.STOPPED | Kind.ABSENT:
            state = _STATES.get(first.doing) or ("busy" if first.is_sampled and first.quiet_since == math.inf else "")
            waits = _parties(found.others, seen, lambda one: f"for it in {one.wait.op}", "wait")
            return ", and ".join(filter(None, (state and f"it is {state}", waits)))
        case Kind.MISMATCH:
            shapes_differ = len({seen[rank].wait.op for rank in (*found.ranks, *found.others)}) == 1
            calls = _parties(
                [*found.ranks, *found.others],
                seen,
                lambda one: f"in {one.wait.op}" + (f" of shape {one.wait.shape}" if shapes_differ else ""),
                "wait",
            )
            return f"the collectives {'' if found.is_certain else 'probably '}do not match: {calls}"
        case Kind.CYCLE:
            return f"{name_ranks(found.ranks)} wait for each other: {_parties(found.ranks, seen, _awaited, 'wait')}"
        case Kind.ODD_STACK:
            places = _parties(found.others or found.ranks, seen, lambda one: f"at {one.where or '?'}", "stand")
            return f"it is probably at fault, since {places}"
        case Kind.ALL_WAIT:
            waits = _parties(found.others, seen, _awaited, "wait")
            return f"nobody is missing, so look at the network or a device: {waits}"
    return f"{name_ranks(found.others)} {'is' if len(found.others) == 1 else 'are all'} idle there, in no collective"


def positions(seen: Observations) -> list[str]:
    """Where ranks are, a line for each place."""

    def place(one: Observation) -> str:
        state = f"waiting in {one.wait.op}" if one.doing is Doing.WAITING else _STATES.get(one.doing, "")
        return " ".join(filter(None, (state, one.where and f"at {one.where}")))

    return [f"{name_ranks(ranks)}: {text}" for text, ranks in _fold(seen, seen, place) if text]


def _awaited(one: Observation) -> str:
    wait = one.wait
    return f"in {wait.op}" + ("" if wait.peer is None else f" with rank {wait.peer}")


def _parties(ranks: Iterable[int], seen: Observations, say: Callable[[Observation], str], verb: str) -> str:
    return "; ".join(
        f"{name_ranks(some)} {verb}{'s' * (len(some) == 1)} {text}" for text, some in _fold(ranks, seen, say)
    )


def _fold(ranks: Iterable[int], seen: Observations, say: Callable[[Observation], str]) -> list[tuple[str, list[int]]]:
    by_text: defaultdict[str, list[int]] = defaultdict(list)
    for rank in ranks:
        by_text[say(seen.get(rank, UNKNOWN))].append(rank)
    return sorted(by_text.items(), key=lambda party: (len(party[1]), min(party[1])))[:_PARTIES_SHOWN]
