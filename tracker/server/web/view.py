"""What the page shows, worked out here so that its script only has to draw."""

import itertools
import re
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from tracker.core import queries
from tracker.logs import render
from tracker.logs.history import History
from tracker.logs.record import Record
from tracker.records import story, words
from tracker.records.events import ENDED, Event
from tracker.server.runtime import JobRuntime
from tracker.tasks import paced
from tracker_proto.v1 import tracker_pb2 as pb
from worker._common.ranks import name_ranks
from worker._common.reports import describe_checks, describe_failure, describe_progress, describe_stall
from worker._common.text import count, cut, inert, inert_lines, natural_key, some

CAUSE, LATE, SLOW = "cause", "late", "slow"  # It failed first; others wait for it; it is a straggler.
_TROUBLE = (CAUSE, LATE, "reconnecting", SLOW, "failed")  # The worst first.
_MOST_RANKS = 16_384
_FEW_HOSTS = 16
_NAMED_RANKS = 1000
_MISSING_SHOWN = 24
_EVENTS_SHOWN, _SPANS_SHOWN = 50, 500
_TAIL_RECORDS = 1000
_TAIL_CHARS = 2000
_NUMBERED = re.compile(r"([^.]*?)([0-9]{1,9})((?:\..*)?)")


class _Block(NamedTuple):
    trouble: int
    host: str
    first_rank: int | None
    states: Sequence[str]


async def job_view(runtime: JobRuntime) -> dict[str, Any]:
    status = runtime.summary()
    failure, progress = status.failure, status.progress
    is_cause = status.HasField("failure") and not failure.restarting and status.phase == "failed" and not status.stopped
    marks = dict.fromkeys(status.stragglers, SLOW) | dict.fromkeys([*status.waiting.missing, *status.stall.ranks], LATE)
    marks |= {failure.rank: CAUSE} if is_cause and not failure.no_culprit else {}
    tally: Counter[str] = Counter()
    blocks = []
    async for host, first, states, _ in paced(queries.blocks(runtime.job)):
        if first is not None and marks and not marks.keys().isdisjoint(ranks := range(first, first + len(states))):
            states = [_marked(state, marks.get(rank)) for rank, state in zip(ranks, states, strict=True)]
        counts = {state: states.count(state) for state in set(states)}
        tally.update(counts)
        blocks.append(
            _Block(next((n for n, state in enumerate(_TROUBLE) if state in counts), len(_TROUBLE)), host, first, states)
        )
    hosts = _shown(blocks)
    restarts = f", after {count(status.restarts, 'restart')}" if status.restarts else ""
    about = [status.job and f"job {inert(status.job)}", f"{progress.joined:,} of {progress.world_size:,} joined"]
    return {
        "job": status.job,
        "state": "stopped" if status.stopped else status.phase,
        "has_ended": status.phase in ENDED,
        "headline": _headline(status, blocks, tally),
        "about": " · ".join([*filter(None, about), f"generation {status.generation}{restarts}"]),
        "joined": progress.joined,
        "world_size": progress.world_size,
        "missing": _missing(progress),
        "out": [inert(f"{host} is excluded, because {why}") for host, why in sorted(status.excluded.items())]
        + ["\n".join(inert_lines(f"{host} stays out: {why}")) for host, why in sorted(status.unhealthy.items())],
        "failure": describe_failure(failure) if is_cause else None,
        "stall": describe_stall(status.stall) if status.HasField("stall") else None,
        "states": tally,
        "hosts": hosts,
        "hidden": tally.total() - sum(len(seats) for _, seats in hosts),
        **_story_view(runtime.recorder.events, status.phase, is_cause),
    }


def log_view(history: History, after: int, picked_after: int, wanted: Sequence[range]) -> dict[str, Any]:
    """`picked` are the lines of the wanted ranks, for a reader that may have begun elsewhere."""
    start = min(after, picked_after) if wanted else after
    records, end = history.since(start)
    held_from = end - len(records)
    picked = (
        [one for one in records[max(picked_after - held_from, 0) :] if any(one.rank in span for span in wanted)]
        if wanted
        else []
    )
    return {
        "lines": _lines(records[max(after - held_from, 0) :], max(held_from - after, 0)),
        "picked": _lines(picked, 0),
        "end": end,
    }


def _lines(records: Sequence[Record], forgotten: int) -> list[list[object]]:
    skipped = forgotten + max(len(records) - _TAIL_RECORDS, 0)
    note: list[object] = [0, None, "", "", f"{count(skipped, 'line')} skipped here; --log-file keeps all"]
    return [note] * bool(skipped) + [
        [one.time, one.rank, inert(one.host), one.level, cut("\n".join(render.body(one)), _TAIL_CHARS)]
        for one in records[-_TAIL_RECORDS:]
    ]


def _marked(state: str, mark: str | None) -> str:
    return mark if mark == CAUSE or (mark and state in ("running", "waiting")) else state


def _shown(blocks: list[_Block]) -> list[tuple[str, list[tuple[int | None, str]]]]:
    """In natural order. Where they cannot all be in view, those in trouble come first."""
    by_host: dict[str, list[_Block]] = {}
    room = _MOST_RANKS
    for block in sorted(blocks, key=lambda block: block.trouble):
        if room <= 0:
            break
        by_host.setdefault(block.host, []).append(block)
        room -= len(block.states)
    is_crowded = len(by_host) > _FEW_HOSTS
    return [
        (
            inert(host),
            [seat for block in sorted(own, key=lambda block: block.first_rank or 0) for seat in _seats(block)],
        )
        for host, own in sorted(
            by_host.items(), key=lambda item: (item[1][0].trouble * is_crowded, natural_key(item[0]))
        )
    ]


def _seats(block: _Block) -> Iterable[tuple[int | None, str]]:
    return (
        enumerate(block.states, block.first_rank)
        if block.first_rank is not None
        else ((None, state) for state in block.states)
    )


def _missing(progress: pb.Progress) -> list[str]:
    absent = [name for name in progress.missing if name not in progress.short]
    entries = [f"{progress.missing_kind} {names}" for names in _folded(absent)]
    entries += [f"host {host}, {progress.short[host]} short" for host in sorted(progress.short, key=natural_key)]
    is_cut = len(entries) > _MISSING_SHOWN or progress.missing_count > len(progress.missing)
    return [inert(entry) for entry in entries[:_MISSING_SHOWN]] + [
        f"and more, {progress.missing_count:,} in all"
    ] * is_cut


def _folded(names: Sequence[str]) -> list[str]:
    """Three or more in a row become `gpu3 to gpu9`."""

    def run_of(entry: tuple[int, str]) -> object:
        numbered = _NUMBERED.fullmatch(entry[1])
        return (numbered[1], numbered[3], int(numbered[2]) - entry[0]) if numbered else entry

    runs = (
        [name for _, name in run] for _, run in itertools.groupby(enumerate(sorted(names, key=natural_key)), run_of)
    )
    return [text for run in runs for text in (run if len(run) < 3 else [f"{run[0]} to {run[-1]}"])]


def _story_view(events: Sequence[Event], phase: str, shows_last_failure: bool) -> dict[str, Any]:
    if not events:
        return {"timeline": [], "totals": {}, "events": []}
    told = story.tell(events[:], phase, time.time())
    rows = []
    for event in reversed(told["events"][-_EVENTS_SHOWN:]):
        first, *rest = inert_lines(event["text"])
        if shows_last_failure and event["event"] == "failure":  # It stands at the top, in full.
            shows_last_failure, rest = False, []
        rows.append([event["event"], event["time"], event["generation"], first, "\n".join(rest)])
    return {
        "timeline": [
            [span["kind"], span["end"] - span["start"], words.span_title(span), span["generation"]]
            for span in told["timeline"][-_SPANS_SHOWN:]
        ],
        "totals": words.totals(told["timeline"]),
        "events": rows,
    }


def _headline(status: pb.JobStatus, blocks: Sequence[_Block], tally: Counter[str]) -> str:
    def those(wanted: str) -> str:
        seats = (
            (rank or 0, block.host)
            for block in blocks
            if wanted in block.states
            for rank, state in _seats(block)
            if state == wanted
        )
        found = list(itertools.islice(seats, _NAMED_RANKS)) if tally[wanted] else []
        hosts = [inert(host) for host in dict.fromkeys(host for _, host in found)]
        return (
            f"{name_ranks((rank for rank, _ in found), tally[wanted], shown=4)} on {some(hosts, shown=3)}"
            if found
            else ""
        )

    progress, failure = status.progress, status.failure
    if status.phase == "forming":
        if (absent := progress.world_size - progress.joined) <= 0 or progress.is_fenced:
            return f"About to form again: {describe_progress(progress)}"
        waiting = f"Waiting for {count(absent, 'more worker')}: {progress.joined:,} of {progress.world_size:,} joined"
        return f"{waiting}; {inert(describe_checks(progress))}" if progress.preparing else waiting
    if status.phase == "finished":
        return "Every rank has finished"
    if status.stopped:
        return f"The job was stopped {inert(status.stopped)}"
    if status.phase == "failed" and status.HasField("failure") and not failure.restarting:
        if failure.no_culprit:
            return "The job has failed, with no rank known to be the cause"
        return f"Rank {failure.rank} on {inert(failure.host)} failed first"
    if status.phase == "failed":
        return f"The group never formed: {describe_progress(progress)}"
    if status.winding_down:
        return f"Asking every rank to end: {inert(status.winding_down)}"
    if who := those("failed"):
        return f"Failed: {who}. The tracker is finding the first cause"
    if who := those("reconnecting"):
        return f"Waiting for {who} to reconnect"
    if status.HasField("stall"):
        return f"Stalled by {who}" if (who := those(LATE)) else "Stalled, with no rank known to be at fault"
    if status.HasField("waiting") and (who := those(LATE)):
        return f"Waiting for {who}: {inert(status.waiting.what)}, {status.waiting.waited:.0f} s so far"
    if who := those(SLOW):
        return f"Running, but held back by {who}"
    if who := those("waiting"):
        return f"Waiting in a collective, or for a key of the store: {who}"
    return "Running, and waiting for nobody"
