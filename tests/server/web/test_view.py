"""The page's figures, its table of hosts, and the plot that it shares with the report."""

import re

import pytest

from tracker.records import plot, story
from tracker.server.web.machines import table_of
from tracker.server.web.view import figures_of
from tracker.status_json import progress_as_json
from tracker_proto.v1 import tracker_pb2 as pb
from tracker_proto.v1.vitals_pb2 import Vitals


def event(time, kind, generation=0, phase="running", **facts):
    return {"time": time, "event": kind, "generation": generation, "phase": phase, "world_size": 2, "text": "", **facts}


def formed(time, generation=0):
    return event(time, "formed", generation, hosts=[["n1", 0, 2]])


def test_the_figures_foretell_only_what_is_known():
    def shown(has_ended=False, source=pb.Steps.FRAMEWORK, **facts):
        told = figures_of(progress_as_json(pb.Steps(source=source, per_second=2, **facts)), has_ended)
        return [text for _, text in told["figures"]], told["share"]

    halfway = {"latest": {"step": 1000}, "total": 2000, "left": 1000}
    assert shown(**halfway) == (["1,000 of 2,000", "2 steps a second", "8 min 20 s"], 0.5)
    assert shown(True, **halfway) == (["1,000 of 2,000"], 0.5)
    assert shown(latest={"step": 5, "epoch": 2}, total=10) == (["2", "5 of 10", "2 steps a second"], None)
    assert shown(source=pb.Steps.COLLECTIVES) == (["2 collectives a second"], None)


def test_hosts_in_trouble_come_first_and_an_empty_column_is_left_out():
    def host(name, used=1, limit=8, gpus=()):
        return Vitals(host=name, memory_used=used << 30, memory_limit=limit << 30, gpus=gpus)

    plain = {"memory_used": 79 << 30, "memory_total": 80 << 30, "utilization": 99}
    sound = {**plain, "temperature": 60, "power": 660, "power_limit": 700}
    hot = {**plain, "index": 1, "power": 131, "power_limit": 700, "throttled": "too hot"}
    titles, *rows = table_of([host("a", gpus=[sound]), host("b", 0, 0), host("c", 8), host("d", gpus=[sound, hot])])
    assert titles == ["Host", "Memory", "GPUs"] and [row[0].text for row in rows] == ["d", "c", "a", "b"]
    assert (rows[1][1], rows[3][1].text) == (("8 GiB of 8 GiB", 1, True), "not known")
    assert rows[0][2].text == (
        "2 GPUs, 19 to 94% of full power (1 probably waiting), 60 °C, up to 79 GiB of 80 GiB\n"
        "GPU 1: throttled (too hot)"
    )
    assert "99% busy or waiting" in table_of([host("a", gpus=[plain])])[1][2].text
    assert table_of([]) == []


def test_a_disk_that_is_nearly_full_for_all_hides_no_host_that_is_short_of_memory():
    disk = {"mount": "/shared", "used": 915 << 40, "size": 1000 << 40}
    hosts = [Vitals(host=f"n{n}", memory_used=10, memory_limit=100, disks=[disk]) for n in range(256)]
    hosts[200].memory_used = 92
    _, first, second, *_ = table_of(hosts)
    assert (first[0].text, second[0].text, first[2].text) == ("n200", "n0", "915 TiB of 1,000 TiB in /shared")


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
