"""What the page shows, worked out here so that its script only has to draw."""

import time
from typing import Any

from tracker.core import queries
from tracker.dates import date, duration, rate_text, zone
from tracker.records import plot, story, words
from tracker.records.events import ENDED
from tracker.records.headline import headline_of, hosts_left_out, open_failure
from tracker.server.runtime import JobRuntime
from tracker.server.web.absence import absentees
from tracker.server.web.machines import table_of
from tracker.server.web.ranks import RankStates, marks
from tracker.tasks import paced
from worker._common.reports import describe_failure, describe_stall
from worker._common.text import inert, inert_lines

_EVENTS_SHOWN = 50
_COSTS = ("Useful", "Blamed")


async def job_view(runtime: JobRuntime) -> dict[str, Any]:
    status, events, now = runtime.summary(), runtime.recorder.events[:], time.time()
    ranks = RankStates(marks(status))
    async for block in paced(queries.blocks(runtime.job)):
        ranks.add(block)
    status.workers.extend(ranks.in_trouble.values())
    failure, headline, hosts = open_failure(status), headline_of(status), ranks.by_host()
    told = story.tell(events, status.phase, now, status) if events else None
    joined = f"{status.progress.joined:,} of {status.full_size:,} joined"
    return {
        "job": status.job,
        "state": "failed" if headline.state == "timed_out" else headline.state,
        "tone": headline.tone,
        "headline": f"The job {headline.text}",
        "detail": headline.lines,
        "has_ended": status.phase in ENDED,
        "is_resumed": any(event["event"] == "started" and event.get("text") for event in events),
        "about": " · ".join(filter(None, [inert(status.job), joined, f"generation {status.generation}"])),
        "zone": zone(*(event["time"] for event in events[:1]), now),
        "utc_offset": time.localtime(now).tm_gmtoff,
        "progress": figures_of(told and told["progress"], has_ended=status.phase in ENDED),
        "has_formed": bool(told and told["generations"]),
        "joined": status.progress.joined,
        "world_size": status.progress.world_size,
        "missing": absentees(status, ranks.joined, events),
        "out": hosts_left_out(status),
        "failure": describe_failure(failure) if failure else None,
        "stall": describe_stall(status.stall) if status.HasField("stall") else None,
        "states": ranks.tally,
        "hosts": [(inert(host), seats) for host, seats in hosts.items()],
        "machines": table_of(status.hosts),
        "hidden": ranks.tally.total() - sum(map(len, hosts.values())),
        **(_story_view(told) if told else {"plot": "", "costs": [], "events": []}),
    }


def figures_of(progress: dict[str, Any] | None, has_ended: bool) -> dict[str, Any]:
    """Takes the `progress` of a story. What is not known is left out."""
    known = progress or {}
    step, total, epoch = known.get("step"), known.get("total"), known.get("epoch")
    rate, left = known.get("steps_per_second") or known.get("collectives_per_second"), known.get("eta_seconds")
    figures = {
        "Epoch": epoch is not None and words.out_of(epoch, known["epochs"]),
        "Step": step is not None and words.out_of(step, total),
        "Rate": rate and not has_ended and rate_text(rate, "collective" if step is None else "step"),
        "Time left": left and not has_ended and duration(left),
    }
    return {
        "figures": [(name, text) for name, text in figures.items() if text],
        # Within an epoch, a bar would pass for the whole job's.
        "share": min(step / total, 1) if step is not None and total and epoch is None else None,
        "note": f"{words.NO_STEP.capitalize()}." if step is None else "",
    }


def _story_view(told: story.Story) -> dict[str, Any]:
    rows = []
    for event in reversed(told["events"][-_EVENTS_SHOWN:]):
        first, *rest = inert_lines(event["text"])
        rows.append([event["event"], date(event["time"]), event["generation"], first, "\n".join(rest)])
    costs = [(name, text) for name, text in words.facts(told) if name in _COSTS]
    return {"plot": plot.as_html(told), "costs": costs, "events": rows}
