"""The one sentence that says how a job is."""

import pytest

from tracker.cli import status_view
from tracker.records.headline import headline_of
from tracker_proto.kinds import WarningKind
from tracker_proto.v1 import tracker_pb2 as pb

CRASH = {"rank": 1, "host": "n1", "cause": "OSError: bad shard", "restarting": True, "time": 1e9}
STEPS = {"source": "FRAMEWORK", "latest": {"step": 6, "age": 25}, "total": 100, "left": 94, "per_second": 2}


def status(phase="running", joined=2, states=("running", "running"), **facts):
    workers = [{"rank": rank, "host": f"n{rank}", "state": state} for rank, state in enumerate(states)]
    return pb.JobStatus(phase=phase, progress={"joined": joined, "world_size": 2}, workers=workers, **facts)


def memory(per_cent):
    return [{"host": "n1", "memory_used": per_cent, "memory_limit": 100}]


@pytest.mark.parametrize(
    ("facts", "tone", "text"),
    [
        ({}, "calm", "is running"),
        ({"phase": "forming", "joined": 1}, "calm", "is waiting for 1 more worker"),
        ({"stall": {"ranks": [1], "host": "n1"}}, "alarm", "is stalled by rank 1 on n1"),
        ({"stall": {"ranks": [1, 0], "host": "n1", "is_tie": True}}, "alarm", "is stalled"),
        ({"note": {"is_note": True}}, "calm", "is running, but in a long wait"),
        ({"steps": {**STEPS, "due_in": -1}}, "calm", "is running, but without a step for 25 s"),
        ({"waiting": {"missing": [1], "waited": 0.1}}, "calm", "is running"),
        ({"waiting": {"missing": [1], "waited": 3}}, "calm", "is waiting for rank 1 on n1"),
        ({"waiting": {"missing": [1], "waited": 30}}, "watch", "is waiting for rank 1 on n1"),
        (
            {"waiting": {"missing": [1], "waited": 3}, "stragglers": [1]},
            "watch",
            "is running, but held back by rank 1 on n1",
        ),
        ({"states": ["reconnecting"] * 256}, "watch", "is waiting for n0, n1, n2 and 253 more to reconnect"),
        ({"held": [0, 1]}, "watch", "is running, but with ranks 0-1 held for a debugger"),
        (
            {"stall": {"ranks": [1], "host": "n1"}, "debugged": [1]},
            "alarm",
            "is stalled by rank 1 on n1, and with rank 1 in a debugger",
        ),
        ({"full_size": 8}, "watch", "is running, but with only 2 of its 8 workers"),
        ({"failure": CRASH, "restarts": 1}, "calm", "is running, after a failure of rank 1 on n1"),
        (
            {"failure": CRASH, "restarts": 3, "hosts": memory(99)},
            "watch",
            "is running, but short of memory on n1, after 3 failures, the last of rank 1 on n1",
        ),
        (
            {"slowdown": "Slowdown", "warnings": [{"kind": "nan"}]},
            "watch",
            "is running, but slower than usual, with 1 warning (nan)",
        ),
        (
            {"phase": "failed", "failure": {**CRASH, "restarting": False}, "restarts": 1},
            "alarm",
            "has failed, because of rank 1 on n1, after 1 restart",
        ),
        ({"phase": "failed", "failure": {**CRASH, "restarting": False, "no_culprit": True}}, "alarm", "has failed"),
        (
            {"phase": "failed", "failure": CRASH, "joined": 1},
            "alarm",
            "has failed, because its group did not form in time, after a failure of rank 1 on n1",
        ),
        ({"phase": "failed", "stopped": "by \x1b[2J"}, "watch", "was stopped by \\x1b[2J"),
    ],
)
def test_it_has_all_that_is_true_and_status_opens_with_it(facts, tone, text):
    assert headline_of(status(**facts))[1:3] == (tone, text)
    assert status_view.as_text(status(**facts)).splitlines()[0] == f"The job {text}"


@pytest.mark.parametrize("kind", WarningKind)
def test_every_kind_of_warning_shows_with_its_time_however_many_others_follow(kind):
    warnings = [{"kind": kind, "text": "the first", "time": 1e9}, *[{"kind": "other", "time": 2e9}] * 30]
    for phase in ("running", "finished"):
        headline = headline_of(status(phase, warnings=warnings))
        assert headline.text.endswith(f", with 31 warnings ({kind.value}, other)")
        assert len(headline.lines) == 4 and "the first [2001-09-" in headline.lines[-1]


@pytest.mark.parametrize(("then", "now", "holds"), [(0.96, 40, False), (0.99, 92, True), (0.6, 62, True), (0, 1, True)])
def test_a_warning_lapses_once_what_it_warned_of_is_freed_but_the_end_tells_of_it(then, now, holds):
    disks = [{"host": "n1", "disks": [{"mount": "/d", "used": now, "size": 100}]}]
    for kind, hosts in (("memory", memory(now)), ("disk", disks)):
        facts = {"warnings": [{"kind": kind, "subject": "/d", "host": "n1", "share": then}], "hosts": hosts}
        assert ("warning" in headline_of(status(**facts)).text) == holds
        assert headline_of(status("finished", **facts)).text == f"has finished, with 1 warning ({kind})"


def test_status_has_a_note_and_foretells_nothing_for_a_job_that_stands():
    assert "step 6 of 100, 2 steps a second, 47 s left\n" in status_view.as_text(status(steps=STEPS))
    for facts in ({"steps": {**STEPS, "due_in": -1}}, {"steps": STEPS, "stall": {}}):
        assert "Progress: step 6 of 100\n" in status_view.as_text(status(**facts))
    note = {"ranks": [1], "host": "n1", "seconds": 70, "why": "it saves", "is_note": True}
    assert status_view.as_text(status(note=note)).splitlines()[1] == "Waiting: rank 1 on n1 for 70 s: it saves"
