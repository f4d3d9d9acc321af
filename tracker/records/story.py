"""What a record's events add up to. This is `tracker report --json`, and the other forms are made from it."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from tracker.records.events import ENDED, Event, Outcome

Story = dict[str, Any]
_TOLD = (
    "failure",
    "stall",
    "straggler",
    "excluded",
    "readmitted",
    "unhealthy",
    "restarting",
    "resumed",
    "left",
    "ended",
)
_FAILURES_KEYS = (
    "time",
    "generation",
    "rank",
    "host",
    "kind",
    "cause",
    "traceback",
    "last_lines",
    "consequences",
    "lost_seconds",
)


def tell(events: Sequence[Event], phase: str, until: float) -> Story:
    """`until` is when the job was last known to be going on, unless its end is recorded."""
    first, last = events[0], events[-1]
    end = last["time"] if last["phase"] in ENDED else max(until, last["time"])
    events = [
        {**event, "event": "resumed"} if index and event["event"] == "started" else dict(event)
        for index, event in enumerate(events)
    ]
    timeline = _timeline(events, end)
    for span in timeline:
        if (cause := span.pop("cause")) is not None:
            cause["lost_seconds"] = cause.get("lost_seconds", 0) + span["end"] - span["start"]
    failures = [event for event in events if event["event"] == "failure"]
    useful = sum(span["end"] - span["start"] for span in timeline if span["kind"] == "running")
    return {
        **{key: first.get(key) or None for key in ("id", "job", "command", "folder", "host", "version")},
        "phase": phase,
        "outcome": _outcome(last),
        "started": first["time"],
        "ended": end if last["phase"] in ENDED else None,
        "seconds": end - first["time"],
        "useful_seconds": useful,
        "generations": _generations(events, end),
        "failures": [{key: event.get(key) for key in _FAILURES_KEYS} for event in failures],
        "blamed": dict(Counter(event["host"] for event in failures if event["host"]).most_common()),
        "events": [
            {
                "text": "",
                "lost_seconds": 0,
                **{key: event[key] for key in ("time", "event", "generation", "text", "lost_seconds") if key in event},
            }
            for event in events
            if event["event"] in _TOLD
        ],
        "timeline": timeline,
    }


def _outcome(last: Event) -> str | None:
    if last["phase"] not in ENDED:
        return None
    # Releases up to 0716cd0 wrote no outcome, so in their records only the words can tell.
    was_stopped = last["phase"] == "failed" and " was stopped " in last.get("text", "")
    return str(last.get("outcome") or (Outcome.STOPPED.value if was_stopped else last["phase"]))


def _timeline(events: Sequence[Event], end: float) -> list[dict[str, Any]]:
    """Spans without gaps. A failure and a stall reach back to their first sign."""
    spans: list[dict[str, Any]] = []

    def begin(kind: str, start: float, event: Event, cause: Event | None = None) -> None:
        start = min(max(start, spans[-1]["start"]), end) if spans else start  # Two trackers' clocks may differ.
        if spans:
            spans[-1]["end"] = start
        spans.append({"kind": kind, "start": start, "end": end, "generation": event["generation"], "cause": cause})

    begin("forming" if events[0]["phase"] == "forming" else "running", events[0]["time"], events[0])
    for event in events:
        kind, now, time = event["event"], spans[-1]["kind"], event["time"]
        if kind == "formed" or (kind == "moving" and now == "stalled"):
            begin("running", time, event)
        elif kind == "stall" and now == "running":
            begin("stalled", event["since"], event, event)
        elif kind == "failure":
            begin("recovering", time if now == "stalled" else event["since"], event, event)
        elif kind == "restarting" and now != "recovering":
            begin("forming", time, event, event)
    return spans


def _generations(events: Sequence[Event], end: float) -> list[dict[str, Any]]:
    generations: list[dict[str, Any]] = []
    for event in events:
        if event["event"] == "formed":
            facts = {"generation": event["generation"], "world_size": event["world_size"], "started": event["time"]}
            hosts = [{"host": host, "first_rank": first, "ranks": ranks} for host, first, ranks in event["hosts"]]
            generations.append({**facts, "ended": end, "hosts": hosts, "why": None})
        elif event["event"] in ("failure", "restarting", "ended") and generations and generations[-1]["why"] is None:
            generations[-1] |= {"ended": event["time"], "why": event.get("text", "").partition("\n")[0]}
    return generations
