"""What the page puts at its top, its figures, and the plot that it shares with the report."""

import re
from collections import Counter

import pytest

from tracker.core.queries import Block
from tracker.records import plot, story
from tracker.server.web.absence import absence_of
from tracker.server.web.attention import attention_of, marks
from tracker.server.web.figures import figures_of
from tracker.server.web.machines import table_of
from tracker.server.web.ranks import Ranks
from tracker.status_json import progress_as_json
from tracker_proto.v1 import tracker_pb2 as pb


def event(time, kind, generation=0, phase="running", **facts):
    return {"time": time, "event": kind, "generation": generation, "phase": phase, "world_size": 2, "text": "", **facts}


def formed(time, generation=0):
    return event(time, "formed", generation, hosts=[["n1", 0, 2]])


def headline(now=10, events=(), **facts):
    status = pb.JobStatus(phase="running", progress={"joined": 2, "world_size": 2}, **facts)
    ranks = Ranks(marks(status))
    ranks.add(Block("n1", 0, ["waiting" if "waiting" in facts else "running", "running"], None))
    events = [formed(0), *events]
    return attention_of(status, ranks, absence_of(status, Counter(), events), events, now).headline


def test_a_warning_heads_the_page_until_it_is_old_and_something_else_lasts():
    warned = [event(5, "warning", text="Warning: the loss is nan")]
    assert headline(10, warned, slowdown="Slowdown") == headline(9000, warned) == "Running, with 1 warning"
    assert headline(9000, warned, slowdown="Slowdown") == "Running, but slower than usual"
    assert headline(10, warned, stall={"ranks": [1]}) == "Stalled by rank 1 on n1"
    assert headline(10, [*warned, formed(6, 1)]) == "Running, with no trouble seen"


@pytest.mark.parametrize(
    ("waited", "stragglers", "begins"),
    [
        (0.1, [], "Running, with no"),
        (3, [], "Waiting for rank 1"),
        (3, [1], "Running, but held back by rank 1"),
        (30, [1], "Waiting for rank 1"),
    ],
)
def test_a_brief_wait_at_a_barrier_is_no_news_and_hides_no_straggler(waited, stragglers, begins):
    assert headline(waiting={"missing": [1], "waited": waited}, stragglers=stragglers).startswith(begins)


def test_the_figures_foretell_only_what_is_known():
    def shown(is_advancing=True, source=pb.Steps.FRAMEWORK, **facts):
        told = figures_of(progress_as_json(pb.Steps(source=source, per_second=2, **facts)), is_advancing)
        return [text for _, text in told["figures"]], told["share"]

    halfway = {"latest": {"step": 1000}, "total": 2000, "left": 1000}
    assert shown(**halfway) == (["1,000 of 2,000", "2 steps a second", "8 min 20 s"], 0.5)
    assert shown(False, **halfway) == (["1,000 of 2,000"], 0.5)
    assert shown(latest={"step": 5, "epoch": 2}, total=10) == (["2", "5 of 10", "2 steps a second", "not known"], None)
    assert shown(source=pb.Steps.COLLECTIVES) == (["2 collectives a second"], None)


def test_hosts_in_trouble_come_first_and_an_empty_column_is_left_out():
    def host(name, used=1, limit=8, gpus=()):
        return {"host": name, "memory_used": used << 30, "memory_limit": limit << 30, "disks": [], "gpus": gpus}

    sound = {"index": 0, "memory_used": 79 << 30, "memory_total": 80 << 30, "utilization": 99, "temperature": 60}
    sound |= {"fault": None, "throttled": None, "power": 660, "power_limit": 700, "waiting": False}
    hot = {**sound, "index": 1, "power": 131, "waiting": True, "temperature": None, "throttled": "too hot"}
    titles, *rows = table_of([host("a", gpus=[sound]), host("b", 0, 0), host("c", 8), host("d", gpus=[sound, hot])])
    assert titles == ["Host", "Memory", "GPUs"] and [row[0].text for row in rows] == ["c", "d", "a", "b"]
    assert (rows[0][1], rows[3][1].text) == (("8.0 of 8.0 GiB", 1, True), "not known")
    assert rows[1][2].text == (
        "2 GPUs, 19 to 94% of full power (1 probably waiting), 60 °C, up to 79.0 of 80.0 GiB\n"
        "GPU 1: throttled (too hot)"
    )
    assert "99% busy or waiting" in table_of([host("a", gpus=[sound | {"waiting": None}])])[1][2].text
    assert table_of([]) == []


@pytest.mark.parametrize("generations", [41, 2000])
def test_the_plot_of_a_long_night_reaches_its_end_and_keeps_its_size(generations):
    events = [event(0, "started", phase="forming", id="a")]
    for number in range(generations):
        at = 100 * number
        first, latest = ({"time": at + 10 + n, "step": at + n, "epoch": 0, "position": n} for n in (0, 40))
        facts = {"series": 1, "source": "text", "stride": 1, "first": first, "latest": latest}
        events += [
            formed(at + 5, number),
            event(at + 50, "progress", number, **facts),
            event(at + 70, "stall", number, since=at + 60, ranks=[1], host="n1"),
            event(at + 90, "failure", number, since=at + 60, rank=1, host="n1"),
        ]
    markup = plot.as_html(story.tell(events, "running", 100 * generations))
    boxes = [(float(x), float(width)) for x, width in re.findall(r'x="([\d.]+)%" width="([\d.]+)%"', markup)]
    assert max(x + width for x, width in boxes) == pytest.approx(100, abs=0.02)
    assert markup.count('<g class="failure">') == markup.count('<g class="stall">') == min(generations, 100)
    assert len(markup) < 150_000
