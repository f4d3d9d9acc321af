"""Log records, and the pipeline that filters them. What this module exports is public; its submodules are not."""

from tracker.logs.ops import Dedupe, Drop, Grep, Level, Op, Ranks, RateLimit, Redact, Sample, Truncate
from tracker.logs.pipeline import Pipeline
from tracker.logs.record import Record
from tracker.logs.spec import all_ops, parse

__all__ = [
    "Dedupe",
    "Drop",
    "Grep",
    "Level",
    "Op",
    "Pipeline",
    "Ranks",
    "RateLimit",
    "Record",
    "Redact",
    "Sample",
    "Truncate",
    "all_ops",
    "parse",
]
