"""Rows of text, aligned for a terminal."""

from collections.abc import Sequence


def aligned(rows: Sequence[Sequence[str]], widest: int | None = None) -> list[str]:
    """A cell that is longer than `widest` shifts only its own row."""
    widths = [max(len(cell[:widest]) for cell in column) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
