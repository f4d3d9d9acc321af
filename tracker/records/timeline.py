"""A job's whole life as spans without gaps, each of one kind."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from tracker.records import training
from tracker.records.events import Event

Span = dict[str, Any]
PARTS = ("starting", "training", "repeated", "stalled", "recovering", "unknown")
_FORMED = ("running", "stalled")
_KINDS = {"training": "running", "unknown": "running"}


def spans_of(events: Sequence[Event], runs: dict[int, list[training.StepRun]], end: float) -> list[Span]:
    """Each has its `part` of the breakdown, and the event that is its `cause`, or None."""
    failures = {event["generation"]: event for event in events if event["event"] == "failure"}
    last = events[-1]["generation"]
    ends_in_loop = last in failures and last in runs and (failures[last].get("repeats") or 0) > 1
    lost = training.lost_from(runs, ends_in_loop)
    phases = _phases(events, end)
    ends: dict[int, Event] = {}  # What ended a generation pays for its repeated work, and for the next one's start.
    for before, span in itertools.pairwise(phases):
        if before["kind"] in _FORMED and span["kind"] not in _FORMED:
            ends[before["generation"]] = span["cause"]
    spans: list[Span] = []
    for span in phases:
        generation = span["generation"]
        if span["kind"] != "running":
            part = {"forming": "recovering" if span["cause"] else "starting"}.get(span["kind"], span["kind"])
            spans.append({**span, "part": part})
            continue
        own, lost_from, failure = runs.get(generation, []), lost.get(generation, math.inf), failures.get(generation)
        for part, start, stop in _parts(own, lost_from, failure):
            cause = None
            if part == "starting":
                cause = (ends.get(generation - 1) or failure) if generation or not own else None
            elif part == "repeated" or (own and lost_from < min(start, own[-1].points[-1].time)):
                cause = ends.get(generation)  # Whatever followed a step that was lost is lost too.
            if (start := max(start, span["start"])) < (stop := min(stop, span["end"])):
                kind = _KINDS.get(part, part)
                spans.append({**span, "kind": kind, "part": part, "start": start, "end": stop, "cause": cause})
    return spans


def _parts(runs: list[training.StepRun], lost_from: float, failure: Event | None) -> Iterator[tuple[str, float, float]]:
    """What a formed group did, and from when until when."""
    if not runs:
        yield "starting" if failure and failure.get("was_starting") else "unknown", -math.inf, math.inf
        return
    stepping = sorted((run for run in runs if run.counts_steps), key=lambda run: run.began)
    until = (stepping or runs)[0].began
    yield "starting", -math.inf, until
    if math.isnan(lost_from) or not stepping:
        yield "unknown", until, math.inf
        return
    for run in stepping:
        began, ended = max(run.began, until), max(run.ended, until)
        kept_until = min(max(lost_from, began), ended)
        yield "unknown", until, began  # Between two phases.
        yield "training", began, kept_until
        yield "repeated", kept_until, ended
        until = ended
    yield "unknown", until, math.inf


def _phases(events: Sequence[Event], end: float) -> list[Span]:
    """A failure and a stall reach back to their first sign."""
    spans: list[Span] = []

    def begin(kind: str, start: float, event: Event, cause: Event | None = None) -> None:
        start = min(max(start, spans[-1]["start"]), end) if spans else start  # Two trackers' clocks may differ.
        if spans:
            spans[-1]["end"] = start
        spans.append({"kind": kind, "start": start, "end": end, "generation": event["generation"], "cause": cause})

    begin("forming" if events[0]["phase"] == "forming" else "running", events[0]["time"], events[0])
    for event in events:
        kind, now, time = event["event"], spans[-1]["kind"], event["time"]
        # A tracker that resumes the job knows of no stall. If that still lasts, it is told again, with its true start.
        if kind == "requeued" or (kind == "resumed" and event.get("run") and now != "forming"):
            begin("forming", time, event, event)
        elif kind == "formed" or (kind in ("moving", "resumed") and now == "stalled"):
            begin("running", time, event)
        elif kind == "stall" and now == "running":
            begin("stalled", event["since"], event, event)
        elif kind == "failure":
            begin("recovering", time if now == "stalled" else event["since"], event, event)
        elif kind == "restarting" and now != "recovering":
            begin("forming", time, event, event)
    return spans
