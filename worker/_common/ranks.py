"""Sets of ranks."""

from collections.abc import Iterable, Sequence


def as_spans(ranks: Sequence[int]) -> list[range]:
    """Sorted ranks as few evenly spaced runs. A group of a device mesh takes one."""
    spans: list[range] = []
    for rank in ranks:
        if spans and (len(last := spans[-1]) == 1 or rank == last[-1] + last.step):
            spans[-1] = range(last.start, rank + 1, rank - last[-1])
        else:
            spans.append(range(rank, rank + 1))
    return spans


def name_rank(rank: int, role: str, host: str) -> str:
    """`rank 3 on gpu1`, or in a job of several roles `rank 3 (rollout) on gpu1`."""
    return f"rank {rank} ({role}) on {host}" if role else f"rank {rank} on {host}"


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
