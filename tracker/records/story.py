"""What a record's events add up to. This is `tracker report --json`, and the other forms are made from it."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from tracker.records import log_places, provenance, timeline, training
from tracker.records.events import ENDED, Event, as_progress, faults_of, outcome_of
from tracker.records.headline import NO_PACE, headline_of, is_advancing, recorded_headline
from tracker.records.timeline import Span
from tracker.status_json import progress_as_json
from tracker_proto.v1 import tracker_pb2 as pb

Story = dict[str, Any]
INCIDENTS = ("failure", "stall", "waiting", "straggler", "slowdown", "warning", "excluded", "unhealthy")
_TOLD = (*INCIDENTS, "slowdown_over", "readmitted", "restarting", "recovered", "resumed", "left", "requeued", "ended")
_OF_DEBUGGERS = ("held", "debug", "released")
_AFTER_A_STALL = {"recovering": "failure", "forming": "restart"}  # Its outcome, by the kind of the next span.
_FAILURES_KEYS = (
    "time",
    "generation",
    "rank",
    "host",
    "role",
    "kind",
    "cause",
    "traceback",
    "last_lines",
    "consequences",
    "lost_seconds",
    "step",
    "repeats",
    "is_programs",
    "counts_against_host",
    "cleared_host",
    "last_reading",
)
_END_A_GENERATION = ("failure", "restarting", "requeued", "ended")
_EVENTS_KEYS = ("time", "event", "generation", "text", "lost_seconds", "stall", "kind")


def tell(events: Sequence[Event], phase: str, until: float, status: pb.JobStatus | None = None) -> Story:
    """`until` is when the job was last known to be going on, unless its end is recorded. `status` is its tracker's."""
    first, last = events[0], events[-1]
    end = last["time"] if last["phase"] in ENDED else max(until, last["time"])
    events = [
        {**event, "event": "resumed"} if index and event["event"] == "started" else dict(event)
        for index, event in enumerate(_as_one_job(events))
    ]
    runs = training.runs_of(events)
    spans = timeline.spans_of(events, runs, end)
    stalls = _stalls(spans, is_over=phase != "running")
    breakdown = dict.fromkeys(timeline.PARTS, 0.0)
    for span in spans:
        breakdown[span["part"]] += span["end"] - span["start"]
        if (cause := span.pop("cause")) is not None:
            cause["lost_seconds"] = cause.get("lost_seconds", 0) + span["end"] - span["start"]
    failures = [event for event in events if event["event"] == "failure"]
    _blame_the_program(failures)
    progress = next((as_progress(event) for event in reversed(events) if event["event"] == "progress"), None)
    headline = headline_of(status) if status else recorded_headline(events, phase)
    progress = (status and progress_as_json(status.steps)) or progress
    if progress and phase not in ENDED and not (is_advancing(status) if status else headline.state == "running"):
        progress |= NO_PACE
    return {
        "headline": headline._asdict(),
        **{key: first.get(key) or None for key in ("id", "job", "command", "folder", "host", "version")},
        "phase": phase,
        "outcome": outcome_of(last),
        "warnings": faults_of(events),
        "started": first["time"],
        "ended": end if last["phase"] in ENDED else None,
        "seconds": end - first["time"],
        "useful_seconds": breakdown["training"] if training.has_steps(runs) else None,
        "breakdown": breakdown,
        "progress": progress,
        "rates": list(training.rates(runs)),
        "stalls": stalls,
        "last_reading": _last_reading(events) if phase in ("lost", "unreachable") else None,
        "logs": [*log_places.places(events, "log_file"), *log_places.places(events, "log_dir")],
        "launches": provenance.launches(events),
        "generations": _generations(events, end),
        "failures": [{key: event.get(key) for key in _FAILURES_KEYS} for event in failures],
        "blamed": dict(Counter(event["host"] for event in failures if event["host"]).most_common()),
        "events": [
            {"text": "", "lost_seconds": 0} | {key: event[key] for key in _EVENTS_KEYS if key in event}
            for event in events
            if event["event"] in _TOLD + _OF_DEBUGGERS
        ],
        "timeline": spans,
    }


def _as_one_job(events: Sequence[Event]) -> Iterator[Event]:
    """Each run of a requeued job counts its generations from 0. Here they are counted on, so that no two are equal."""
    offset, latest, run = 0, -1, events[0].get("run")
    for event in events:
        if event["event"] == "started" and event.get("run") != run:
            offset, run = latest + 1, event.get("run")
        latest = event["generation"] + offset
        yield {**event, "generation": latest} if offset else event


def _last_reading(events: Sequence[Event]) -> dict[str, Any] | None:
    """Of the machine of a tracker that has gone without a word."""
    last = next((event for event in reversed(events) if event["event"] == "reading"), None)
    return last and {key: last[key] for key in ("time", "host", "memory_used", "memory_limit", "text")}


def _stalls(spans: Sequence[Span], is_over: bool) -> list[dict[str, Any]]:
    """A stall counts against its host only if it has ended in a failure. Any other may have been a checkpoint."""
    stalls: list[dict[str, Any]] = []
    for span, following in zip(spans, [*spans[1:], None], strict=True):
        if span["kind"] == "stalled":
            stall, outcome = span["cause"], "ended" if is_over else None
            if following:
                outcome = _AFTER_A_STALL.get(following["kind"], "moving")
            stall["stall"] = {
                "start": span["start"],
                "end": outcome and span["end"],
                "seconds": span["end"] - span["start"],
                "outcome": outcome,
                **{key: stall[key] for key in ("generation", "ranks", "host")},
            }
            stalls.append(stall["stall"])
    return stalls


def _blame_the_program(failures: Sequence[Event]) -> None:
    """A loop shows only at its second failure, and was the program's from its first."""
    for later, earlier in itertools.pairwise(reversed(failures)):
        is_in_loop = later.get("is_programs") and later.get("repeats", 0) > 1
        earlier["is_programs"] = earlier.get("is_programs") or is_in_loop


def _generations(events: Sequence[Event], end: float) -> list[dict[str, Any]]:
    generations: list[dict[str, Any]] = []
    for event in events:
        if event["event"] == "formed":
            facts = {"generation": event["generation"], "world_size": event["world_size"], "started": event["time"]}
            rows = zip(event["hosts"], itertools.chain(event.get("roles", ()), itertools.repeat("")), strict=False)
            hosts = [
                {"host": host, "first_rank": first, "ranks": ranks, "role": role or None}
                for (host, first, ranks), role in rows
            ]
            generations.append({**facts, "ended": end, "hosts": hosts, "why": None})
        elif event["event"] in _END_A_GENERATION and generations and generations[-1]["why"] is None:
            generations[-1] |= {"ended": event["time"], "why": event.get("text", "").partition("\n")[0]}
    return generations
