"""Ranks' variables in words. Among ranks that stand at one place, what differs is what helps."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from tracker_proto.v1.debug_pb2 import Scope
from worker._common.ranks import name_ranks

_VALUES_SHOWN = 4
_MOST_CHARS = 1024 * 1024


def merged(by_rank: Mapping[int, Sequence[Scope]]) -> str:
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
