"""Sets of ranks."""

from collections.abc import Iterable


def name_ranks(ranks: Iterable[int], total: int = 0, shown: int = 8) -> str:
    """`rank 3`, or `ranks 0-2, 5`."""
    ordered = sorted(ranks)
    spans: list[list[int]] = []
    for rank in ordered:
        if spans and spans[-1][1] == rank - 1:
            spans[-1][1] = rank
        else:
            spans.append([rank, rank])
    total = max(total, len(ordered))
    rest = total - sum(last - first + 1 for first, last in spans[:shown])
    listed = ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in spans[:shown])
    return f"{'rank' if total == 1 else 'ranks'} {listed}" + (f" and {rest:,} more" if rest else "")
