"""The ranks' profiles, merged: as JSON, as text, and as a file for speedscope."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from tracker_proto.v1 import tracker_pb2 as pb
from worker._common.ranks import name_ranks
from worker._common.text import count, inert

Profiles = Mapping[int, Sequence[pb.Glances]]
_DIFFERENCE = 0.15
_LINES_SHOWN, _ODD_SHOWN, _LEAVES_SHOWN = 15, 8, 3
_NOTABLE = 0.005


def merge(profiles: Profiles, seconds: float) -> dict[str, Any]:
    """Every rank has the same weight, however many glances it has got."""
    shares: defaultdict[str, dict[int, float]] = defaultdict(dict)
    leaves: defaultdict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    waiting: defaultdict[str, float] = defaultdict(float)
    sources = {}
    for rank, profile in profiles.items():
        for one, where, share in _shares(profile):
            shares[where][rank] = shares[where].get(rank, 0) + share
            leaves[where][one.leaf] += share / len(profiles)
            if one.may_wait:
                waiting[where] += share
            sources[where] = one.source
    lines: list[dict[str, Any]] = [
        {
            "where": where,
            "source": sources[where],
            "share": sum(by_rank.values()) / len(profiles),
            "may_wait": waiting[where] > sum(by_rank.values()) / 2,
            "within": [
                {"where": leaf, "share": share}
                for leaf, share in Counter(leaves[where]).most_common(_LEAVES_SHOWN)
                if leaf
            ],
            "by_rank": {str(rank): share for rank, share in by_rank.items()},
        }
        for where, by_rank in shares.items()
    ]
    lines.sort(key=lambda line: -line["share"])
    return {"seconds": seconds, "ranks": sorted(profiles), "lines": lines, "differing": _differing(profiles)}


def as_text(merged: dict[str, Any]) -> str:
    lines = [line for line in merged["lines"] if line["share"] >= _NOTABLE][:_LINES_SHOWN]
    width = max((len(line["where"]) for line in lines), default=0)
    rows = [f"Where {name_ranks(merged['ranks'])} spent {merged['seconds']:g} s:"]
    for line in lines:
        remark = "  (may wait)" if line["may_wait"] else ""
        rows.append(f"  {line['share']:4.0%}  {line['where']:<{width}}  {line['source']}{remark}")
        rows += [
            f"        {leaf['share']:4.0%} within {leaf['where']}"
            for leaf in line["within"]
            if leaf["share"] >= 10 * _NOTABLE
        ]
    for odd in merged["differing"][:_ODD_SHOWN]:
        own = f"{odd['share']:.0%} at {odd['where']}"
        rows.append(f"Rank {odd['rank']} differs: {own}, where the others spend {odd['usual_share']:.0%}")
    if more := merged["differing"][_ODD_SHOWN:]:
        rows.append(f"And {count(len(more), 'more rank')}: {name_ranks(odd['rank'] for odd in more)}")
    if not merged["differing"] and merged["ranks"][1:]:
        rows.append("No rank differs from the others")
    return "\n".join(inert(row).rstrip() for row in rows)


def as_speedscope(profiles: Profiles, seconds: float) -> dict[str, Any]:
    frames: dict[str, int] = {}
    sampled = []
    for rank, profile in profiles.items():
        stacks = [[*reversed(one.stack.split("\n")), *filter(None, [one.leaf])] for one in profile]
        samples = [[frames.setdefault(name, len(frames)) for name in stack] for stack in stacks]
        extent = {"unit": "seconds", "startValue": 0, "endValue": seconds}
        weights = [seconds * share for _, _, share in _shares(profile)]
        sampled.append({"type": "sampled", "name": f"rank {rank}", **extent, "samples": samples, "weights": weights})
    shared = {"frames": [{"name": name} for name in frames]}
    return {"$schema": "https://www.speedscope.app/file-format-schema.json", "shared": shared, "profiles": sampled}


def _shares(profile: Sequence[pb.Glances]) -> list[tuple[pb.Glances, str, float]]:
    """Each stack, with its innermost line and its share of the rank's time."""
    total = sum(one.count for one in profile) or 1
    return [(one, one.stack.partition("\n")[0], one.count / total) for one in profile]


def _differing(profiles: Profiles) -> list[dict[str, Any]]:
    """Like a straggler, a rank differs by working more than most. One that waits more is only the victim of that.

    So waits are left out, also where one line such as `trainer.train()` both works and waits.
    """
    work: defaultdict[str, dict[int, float]] = defaultdict(dict)
    for rank, profile in profiles.items():
        for one, where, share in _shares(profile):
            if not one.may_wait:
                work[where][rank] = work[where].get(rank, 0) + share
    worst: dict[int, dict[str, Any]] = {}
    totals = dict.fromkeys(profiles, 0.0)
    for where, by_rank in work.items():
        usual = statistics.median_low(by_rank.get(rank, 0) for rank in profiles)
        for rank, share in by_rank.items():
            totals[rank] += share
            if rank not in worst or share - usual > _excess(worst[rank]):
                worst[rank] = {"rank": rank, "where": where, "share": share, "usual_share": usual}
    usual = statistics.median_low(totals.values()) if totals else 0
    odd = [one for rank, one in worst.items() if max(_excess(one), totals[rank] - usual) > _DIFFERENCE]
    return sorted(odd, key=_excess, reverse=True)


def _excess(odd: dict[str, Any]) -> float:
    return float(odd["share"] - odd["usual_share"])
