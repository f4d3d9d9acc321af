"""What many jobs' records say of each host."""

import json
import os

from support.lab import ROOT
from tracker.records import events, hosts, story

FORMED = [["gpu1", 0, 8], ["gpu2", 8, 8]]


def record(*happenings, rows=FORMED):
    """Each happening comes 100 s after the last. After a failure, the next group forms 10 s later."""
    lines, generation, now = [], 0, 0

    def add(event, phase="running", **facts):
        common = {"time": now, "event": event, "phase": phase, "generation": generation, "world_size": 16, "text": ""}
        lines.append(common | facts)

    add("started", "forming", format=1, id="a", job="", command="train", host="gpu1", addresses=[])
    add("formed", hosts=rows)
    for event, facts in happenings:
        now += 100
        add(event, **{"since": now, "rank": 8, "ranks": [8], "host": "gpu2", "cause": ""} | facts)
        if event == "failure":
            generation, now = generation + 1, now + 10
            add("formed", hosts=rows)
    add("ended", "finished")
    return lines


def job(*happenings, **options):
    return story.tell(record(*happenings, **options), "finished", 0)


def failure(kind="gpu_fault", counts=True, **facts):
    return "failure", {"kind": kind, "counts_against_host": counts, **facts}


def totals(*jobs):
    return [(one.host, one.jobs, one.failures, one.stalls, one.lost_seconds) for one in hosts.totals(jobs)]


def test_failures_and_the_stalls_that_ended_in_them_add_up():
    jobs = job(failure(), failure()), job(("stall", {}), failure("hang")), job(("stall", {}), ("moving", {}))
    assert totals(*jobs) == [("gpu2", 3, 3, 1, 130), ("gpu1", 3, 0, 0, 0)]


def test_what_is_the_programs_or_everybodys_counts_against_no_host():
    loop = failure("exception", repeats=1), failure("exception", False, is_programs=True, repeats=2)
    followed = failure("exit"), failure("exit"), failure("exit", False, host="gpu1", cleared_host="gpu2")
    jobs = job(*loop), job(*followed), job(failure("disk_full", False)), job(("failure", {"kind": "preempted"}))
    assert totals(*jobs) == [("gpu1", 4, 0, 0, 0), ("gpu2", 4, 0, 0, 0)]


def test_an_earlier_releases_record_counts():
    recorded = events.read(ROOT / "tests/fixtures/format-1/record.jsonl")[0]
    told = story.tell(recorded, recorded[-1]["phase"], 0)
    assert sum(one.failures for one in hosts.totals([told])) == sum(told["blamed"].values()) > 0


def test_several_means_three_of_a_hosts_last_five_jobs():
    def named(jobs, group=("gpu1", "gpu2")):
        return [text for _, text in hosts.repeat_offenders(jobs, group)]

    bad, good, bug = job(failure()), job(), job(failure("exception"), rows=FORMED[1:])
    assert named([bad, good, bad, bad]) == ["gpu2 was blamed in 3 of its last 4 jobs (gpu_fault); see `tracker hosts`"]
    assert named([good] * 3 + [bad] * 9) == named([bad] * 3, ["gpu1"]) == named([job(*[failure()] * 3)]) == []
    assert (named([bug] * 3, ["gpu2"]), len(named([bug] * 3))) == ([], 1)


def test_only_recent_and_sound_records_are_read_as_a_job_starts(tmp_path):
    for name in ("a", "b", "c", "own", "old"):
        (tmp_path / f"{name}.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in record(failure())))
    os.utime(tmp_path / "old.jsonl", (0, 0))
    (tmp_path / "damaged.jsonl").write_text("{")
    assert len(hosts.recent_stories(tmp_path, apart_from="own")) == 3
