"""What the page shows, worked out here so that its script only has to draw."""

import time
from collections.abc import Sequence
from typing import Any

from tracker.core import queries
from tracker.records import plot, story, words
from tracker.records.events import ENDED, Event
from tracker.server.runtime import JobRuntime
from tracker.server.web.absence import absence_of
from tracker.server.web.attention import attention_of, marks, open_failure
from tracker.server.web.figures import figures_of
from tracker.server.web.machines import table_of
from tracker.server.web.ranks import Ranks
from tracker.status_json import as_json
from tracker.tasks import paced
from tracker_proto.v1 import tracker_pb2 as pb
from worker._common.dates import date, zone
from worker._common.reports import describe_failure, describe_stall
from worker._common.text import count, inert, inert_lines

_EVENTS_SHOWN = 50
_WARNINGS_SHOWN = 20
_COSTS = ("Useful", "Blamed", "Stalls")


async def job_view(runtime: JobRuntime) -> dict[str, Any]:
    status, events, now = runtime.summary(), runtime.recorder.events[:], time.time()
    ranks = Ranks(marks(status))
    async for block in paced(queries.blocks(runtime.job)):
        ranks.add(block)
    failure, absence, hosts = open_failure(status), absence_of(status, ranks.joined, events), ranks.by_host()
    attention = attention_of(status, ranks, absence, events, now)
    told = story.tell(events, status.phase, now) if events else None
    facts = as_json(status)
    progress = facts["progress"] or (told["progress"] if told else None)
    return {
        "job": status.job,
        "state": _state(status),
        "has_ended": status.phase in ENDED,
        "is_resumed": any(event["event"] == "started" and event.get("text") for event in events),
        "about": _about(status),
        "zone": zone(*(event["time"] for event in events[:1]), now),
        "utc_offset": time.localtime(now).tm_gmtoff,
        **attention._asdict(),
        "warnings": _warnings(events, but=attention.detail),
        "progress": figures_of(progress, is_advancing=_state(status) == "running" and bool(status.steps.source)),
        "has_formed": bool(told and told["generations"]),
        "joined": status.progress.joined,
        "world_size": status.progress.world_size,
        "missing": absence.names,
        "out": [inert(f"{host} is excluded, because {why}") for host, why in sorted(status.excluded.items())]
        + ["\n".join(inert_lines(f"{host} stays out: {why}")) for host, why in sorted(status.unhealthy.items())],
        "failure": describe_failure(failure) if failure else None,
        "stall": describe_stall(status.stall) if status.HasField("stall") else None,
        "note": describe_stall(status.note) if status.HasField("note") else None,
        "states": ranks.tally,
        "hosts": [(inert(host), seats) for host, seats in hosts.items()],
        "machines": table_of(facts.get("hosts", ())),
        "hidden": ranks.tally.total() - sum(map(len, hosts.values())),
        **_story_view(told, shows_last_failure=bool(failure)),
    }


def _state(status: pb.JobStatus) -> str:
    if status.stopped:
        return "stopped"
    return "stalled" if status.phase == "running" and status.HasField("stall") else status.phase


def _about(status: pb.JobStatus) -> str:
    restarts = f", after {count(status.restarts, 'restart')}" if status.restarts else ""
    joined = f"{status.progress.joined:,} of {status.progress.world_size:,} joined"
    return " · ".join(
        filter(None, [status.job and f"job {inert(status.job)}", joined, f"generation {status.generation}{restarts}"])
    )


def _warnings(events: Sequence[Event], but: str) -> list[tuple[str, str]]:
    """The latest first. They come from the record, so they outlast a resume."""
    latest = [event for event in events if event["event"] == "warning"][-_WARNINGS_SHOWN:]
    rows = [(date(event["time"]), "\n".join(inert_lines(event["text"]))) for event in reversed(latest)]
    return [] if [text for _, text in rows] == [but] else rows


def _story_view(told: story.Story | None, shows_last_failure: bool) -> dict[str, Any]:
    if not told:
        return {"plot": "", "costs": [], "events": []}
    rows = []
    for event in reversed(told["events"][-_EVENTS_SHOWN:]):
        first, *rest = inert_lines(event["text"])
        if shows_last_failure and event["event"] == "failure":  # It stands at the top, in full.
            shows_last_failure, rest = False, []
        rows.append([event["event"], date(event["time"]), event["generation"], first, "\n".join(rest)])
    costs = [(name, text) for name, text in words.facts(told) if name in _COSTS]
    return {"plot": plot.as_html(told), "costs": costs, "events": rows}
