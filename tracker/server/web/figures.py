"""How far the job has come, as the page's large figures."""

from typing import Any

from tracker.records import words


def figures_of(progress: dict[str, Any] | None, is_advancing: bool) -> dict[str, Any]:
    """Takes the `progress` of `tracker status --json`. A job that stands has no rate, and no time left to foretell."""
    if not progress or progress["step"] is None:
        rate = is_advancing and progress and progress["collectives_per_second"]
        figures = [("Rate", words.rate_text(rate, "collective"))] if rate else []
        return {"figures": figures, "share": None, "note": f"{words.NO_STEP.capitalize()}."}
    figures = [("Step", _of(progress["step"], progress["total"]))]
    if progress["epoch"] is not None:
        figures.insert(0, ("Epoch", _of(progress["epoch"], progress["epochs"])))
    if is_advancing:
        rate, left = progress["steps_per_second"], progress["eta_seconds"]
        figures.append(("Rate", "not known" if rate is None else words.rate_text(rate, "step")))
        figures.append(("Time left", "not known" if left is None else words.duration(left)))
    # Within an epoch, a bar would pass for the whole job's.
    has_share = progress["total"] and progress["epoch"] is None
    return {
        "figures": figures,
        "share": min(progress["step"] / progress["total"], 1) if has_share else None,
        "note": "",
    }


def _of(number: int, total: int | None) -> str:
    return f"{number:,} of {total:,}" if total else f"{number:,}"
