"""How far the job has come, as the page's large figures."""

from typing import Any

from tracker.records import words
from worker._common.dates import duration


def figures_of(progress: dict[str, Any] | None, has_ended: bool) -> dict[str, Any]:
    """Takes the `progress` of a story. What is not known is left out."""
    known = progress or {}
    step, total, epoch = known.get("step"), known.get("total"), known.get("epoch")
    rate, left = known.get("steps_per_second") or known.get("collectives_per_second"), known.get("eta_seconds")
    figures = {
        "Epoch": epoch is not None and words.out_of(epoch, known["epochs"]),
        "Step": step is not None and words.out_of(step, total),
        "Rate": rate and not has_ended and words.rate_text(rate, "collective" if step is None else "step"),
        "Time left": left and not has_ended and duration(left),
    }
    return {
        "figures": [(name, text) for name, text in figures.items() if text],
        # Within an epoch, a bar would pass for the whole job's.
        "share": min(step / total, 1) if step is not None and total and epoch is None else None,
        "note": f"{words.NO_STEP.capitalize()}." if step is None else "",
    }
