"""A story for people, as plain text and in the parts that the HTML report shares."""

import shlex
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from tracker.dates import date, duration, rate_text, zone
from tracker.records import provenance
from tracker.records.hosts import against_hosts
from tracker.records.story import INCIDENTS, Story
from tracker.vitals import NEARLY_FULL
from worker._common.ranks import name_ranks
from worker._common.text import count, inert, inert_lines, short, some
from worker._common.tracebacks import place_of

_ADVICE = {
    "out_of_memory": "Ask for more memory, or use fewer loader workers",
    "gpu_out_of_memory": "Use a smaller batch, or free the GPU",
    "shared_memory_full": "Enlarge /dev/shm on {host}, or use fewer loader workers",
    "disk_full": "Make room on the disk of {host}",
    "gpu_fault": "Have the GPUs of {host} checked",
    "silence": "Find out whether {host} has died or was cut off",
    "network": "Have the network between the hosts checked",
}
_STALL_ENDS = {"moving": "by itself", "failure": "in a failure", "restart": "in a restart", "ended": "with the job"}
NO_STEP = "the step is not known, and --progress can say how to read it"
_SHOWN_HOSTS = 8
_SUMMED_UP, _SUMMARY_CHARS = 3, 300
_NOTABLE_SHARE = 0.1
_SHORTEST_SECONDS = 0.05  # Anything less would read 0.0 s.


def headline(story: Story) -> str:
    name = f"{story['id']} ({story['job']})" if story["job"] else story["id"]
    return inert(f"Job {name} {story['headline']['text']}")


def summary(story: Story) -> list[tuple[str, str]]:
    """The last few incidents of each kind, a line for each, and what to do. A hang and its failure are one."""
    by_kind: defaultdict[object, list[dict[str, Any]]] = defaultdict(list)
    hung: defaultdict[int, float] = defaultdict(float)
    for event in story["events"]:
        kind = event["event"]
        if event.get("stall", {}).get("outcome") == "failure":
            hung[event["generation"]] += event["lost_seconds"]
        elif kind in INCIDENTS or event["lost_seconds"]:
            lost = event["lost_seconds"] + (hung[event["generation"]] if kind == "failure" else 0)
            by_kind[kind, event.get("kind")].append({**event, "lost_seconds": lost})
    shown = sorted((one for own in by_kind.values() for one in own[-_SUMMED_UP:]), key=lambda one: one["time"])
    rows = [(date(one["time"]), short(inert_lines(one["text"])[0], _SUMMARY_CHARS) + _cost(one)) for one in shown]
    if more := sum(map(len, by_kind.values())) - len(shown):
        rows.insert(0, ("Earlier", f"{more:,} more of these kinds, which are told below"))
    return [*rows, ("What to do", inert(advice))] if (advice := _advice(story)) else rows


def _advice(story: Story) -> str:
    job, state, kinds = story["id"], story["headline"]["state"], {one["event"] for one in story["events"]}
    if state == "stalled":
        return f"`tracker stacks {job}` shows where every rank stands, and `tracker stop {job}` ends the job"
    if state == "running" and kinds & {"straggler", "slowdown"}:
        return f"`tracker profile {job}` shows where the time goes"
    if state == "timed_out":
        return "Start the workers that were missing, or raise --timeout"
    if not (last := next((one for one in reversed(story["failures"]) if one["kind"] != "preempted"), None)):
        return "Mend what the warnings name" if "warning" in kinds else ""
    place = place_of(last["traceback"] or "")
    first = _ADVICE.get(last["kind"], "").format(host=last["host"] or "the host") or (place and f"Look at {place}")
    lines = f"{_logs_command(story, last['rank'])} has the lines that led to the last failure"
    return f"{first}. {lines}" if first else lines


def time_taken(story: Story) -> dict[str, float]:
    """The parts of the breakdown that are long enough to show."""
    return {part: seconds for part, seconds in story["breakdown"].items() if seconds >= _SHORTEST_SECONDS}


def facts(story: Story) -> list[tuple[str, str]]:
    folder = f", in {story['folder']}" if story["folder"] else ""
    rows = [
        ("Command", story["command"]),
        ("Started", f"{date(story['started'])} on {story['host']}{folder}"),
        ("Ended", story["ended"] and date(story["ended"])),
        ("Progress", story["progress"] and progress_text(story["progress"], has_ended=bool(story["ended"]))),
        ("Useful", _useful(story)),
        ("Time", ", ".join(f"{part} {duration(seconds)}" for part, seconds in time_taken(story).items())),
        ("Blamed", _blamed(story)),
        ("Machine", story["last_reading"] and _last_reading(story["last_reading"])),
        ("Logs", _logs(story)),
    ]
    return [(name, inert(text)) for name, text in rows if text]


def generation_title(generation: dict[str, Any]) -> str:
    lasted = duration(generation["ended"] - generation["started"])
    return f"Generation {generation['generation']}: {count(generation['world_size'], 'rank')} for {lasted}"


def places(generation: dict[str, Any]) -> str:
    ranks: dict[str, list[int]] = {}
    others: set[str] = set()
    for row in generation["hosts"]:
        place = f"({row['role']}) on {row['host']}" if row["role"] else f"on {row['host']}"
        if place in ranks or len(ranks) < _SHOWN_HOSTS:
            ranks.setdefault(place, []).extend(range(row["first_rank"], row["first_rank"] + min(row["ranks"], 4096)))
        else:
            others.add(place)
    more = f"; and {count(len(others), 'more host')}" if others else ""
    return inert("; ".join(f"{name_ranks(own)} {place}" for place, own in ranks.items() if own)) + more


def chapters(story: Story) -> Iterator[tuple[dict[str, Any] | None, list[dict[str, Any]]]]:
    """Each generation with its events. None stands for one that never formed."""
    by_number: dict[int, list[dict[str, Any]]] = {one["generation"]: [] for one in story["generations"]}
    formed = {one["generation"]: one for one in story["generations"]}
    for event in _with_each_stack_once(story):
        by_number.setdefault(event["generation"], []).append(event)
    for number in sorted(by_number):
        yield formed.get(number), by_number[number]


def _with_each_stack_once(story: Story) -> Iterator[dict[str, Any]]:
    tracebacks = {one["time"]: textwrap.indent(one["traceback"] or "", "  ", bool) for one in story["failures"]}
    shown: dict[str, float] = {}
    for event in story["events"]:
        text = event["text"]
        own = text.partition("\n")[2] if event["event"] == "stall" else tracebacks.get(event["time"], "")
        stack = own.rstrip()
        if same := next((one for one in (stack, *list(shown)[-1:]) if one in shown and one in text), None):
            text = text.replace(same, f"  The same stack as at {date(shown[same])}")
        elif "\n" in stack:
            shown[stack] = event["time"]
        yield {**event, "text": text}


def _cost(event: dict[str, Any]) -> str:
    return f" ({duration(event['lost_seconds'])} lost)" if event["lost_seconds"] >= _SHORTEST_SECONDS else ""


def event_lines(event: dict[str, Any]) -> list[str]:
    first, *rest = inert_lines(event["text"])
    if stall := event.get("stall"):
        lasted = f"It began at {date(stall['start'])}, and"
        how = _STALL_ENDS.get(stall["outcome"])
        ending = f"ended after {duration(stall['seconds'])}, at {date(stall['end'] or 0)}, {how}"
        rest.insert(0, f"  {lasted} {ending if stall['end'] else 'goes on'}")
    return [first + _cost(event), *rest]


def progress_text(progress: dict[str, Any], has_ended: bool = False) -> str:
    """Takes the `progress` of `tracker status --json`."""
    rate, left = progress["steps_per_second"], progress["eta_seconds"]
    if progress["step"] is None:
        rate = progress["collectives_per_second"]
        return f"{rate_text(rate, 'collective')}; {NO_STEP}" if rate else NO_STEP
    epoch = "" if progress["epoch"] is None else f"epoch {out_of(progress['epoch'], progress['epochs'])}"
    step = f"step {out_of(progress['step'], progress['total'])}"
    parts = (epoch, step, rate and rate_text(rate, "step"), f"{duration(left)} left" if left and not has_ended else "")
    return ", ".join(filter(None, parts))


def out_of(number: int, total: int | None) -> str:
    return f"{number:,} of {total:,}" if total else f"{number:,}"


def _useful(story: Story) -> str:
    useful, whole, unknown = story["useful_seconds"], story["seconds"], story["breakdown"]["unknown"]
    if useful is None:
        return "not known. No step was recorded, so start-up and repeated work cannot be told from training"
    text = f"{useful / whole if whole > 0 else 0:.0%} of the time: {duration(useful)} of {duration(whole)}"
    return text if unknown <= _NOTABLE_SHARE * whole else f"at least {text}"


def _blamed(story: Story) -> str:
    hosts = Counter(one["host"] for one in against_hosts(story))
    entries = [f"{host} ({count(times, 'time')})" for host, times in hosts.most_common()]
    if loop := [one for one in story["failures"] if one["is_programs"]]:
        when = "in the ranks' set-up" if loop[-1]["step"] is None else f"at step {loop[-1]['step']:,}"
        entries.insert(0, f"the program ({count(len(loop), 'time')}, {when})")
    return some(entries, shown=5)


def _last_reading(reading: dict[str, Any]) -> str:
    is_full = reading["memory_used"] >= NEARLY_FULL * reading["memory_limit"] > 0
    guess = " probably ran out of memory. Its" if is_full else "'s"
    return f"{reading['host']}{guess} last reading, at {date(reading['time'])}: {reading['text']}"


def _logs_command(story: Story, rank: int | None) -> str:
    source = shlex.quote(story["bundle"]) if "bundle" in story else story["id"]
    return f"`tracker logs {source}`" if rank is None else f"`tracker logs {source} --rank {rank}`"


def _logs(story: Story) -> str:
    culprit = next((one["rank"] for one in reversed(story["failures"]) if one["rank"] is not None), None)
    command = _logs_command(story, culprit)
    return f"{' and '.join(story['logs'])}; see {command}" if story["logs"] else f"see {command}"


def as_text(story: Story) -> str:
    lines = [headline(story), *(f"  {name:<19}  {text}" for name, text in summary(story)), ""]
    lines += [f"  {name:<8} {text}" for name, text in facts(story)]
    lines.append(f"  {'Zone':<8} {zone(story['started'], story['started'] + story['seconds'])}")
    for generation, events in chapters(story):
        lines += ["", generation_title(generation) if generation else "While no group ran"]
        rows = [(generation["started"], [f"Formed: {places(generation)}"])] if generation else []
        rows += [(event["time"], event_lines(event)) for event in events]
        for time, (first, *rest) in sorted(rows, key=lambda row: row[0]):
            lines += [f"  {date(time)}  {first}", *(textwrap.indent(line, "    ") for line in rest)]
    if again := provenance.as_lines(story["launches"]):
        lines += ["", provenance.TITLE, *(f"  {line}" for line in again)]
    return "\n".join(lines)
