"""A failure's kind, consequence and symptom, from a member's report through the server's intake to the verdict."""

import asyncio
import threading

import pytest

from tracker.core import queries, recovery
from tracker.core.model import events, notices
from tracker.core.model.rules import Rules
from tracker.logs import ops
from tracker.logs.pipeline import Flow, Pipeline
from tracker.server.intake import Intake
from tracker.status_json import as_json
from tracker_proto import limits
from tracker_proto.errors import ProtocolError
from tracker_proto.v1 import tracker_pb2 as pb
from worker._client import exits
from worker._common.reports import error_of
from worker._common.text import cut, cut_middle
from worker._watch.state import Sign

GLOO = "RuntimeError: Timed out waiting 30000ms for recv operation to complete"
OUTSIDE, WAITING = {}, {"wait": {"op": "all_reduce", "age": 100}}


def intake(*patterns):
    return Intake(Flow(Pipeline(tuple(map(ops.Redact, patterns))), pytest.fail))


class Stage:
    """Launchers of one seat each, on hosts of their own."""

    def __init__(self, *patterns, size=2, **rules):
        self.intake, self.rules = intake(*patterns), Rules(size, size, preflight="off", **rules)
        self.now, self.journal, self.notices, self.activities = 1000.0, {}, [], {}
        self.job = recovery.restore(self.rules, {}, self.now)
        for rank in range(size):
            join = pb.Join(incarnation=str(rank), role="LAUNCHER", seats=1, machine=f"h{rank}")
            self.handle(events.Joined(join, "127.0.0.1"))

    def handle(self, event):
        step = self.job.handle(event, self.now)
        self.journal |= {key: encode() if encode else b"" for key, encode in step.changes.items()}
        self.notices += step.notices
        for send in (send for send in step.sends if send.message.HasField("look")):
            for rank in self.activities.keys() & map(int, send.members):
                self.see(rank, send.message.look.request, **self.activities[rank])
        return step

    def see(self, rank, request=0, **fields):
        self.activities[rank] = fields
        ages = {"ages": {sign.value: 100 for sign in Sign}}
        seen = pb.Seen(request=request, seats=[{"pid": 1, "is_readable": True, "counts": {"g": 9}, **ages, **fields}])
        asyncio.run(self.intake.seen(seen))
        self.handle(events.Received(str(rank), pb.Up(seen=seen)))

    def report(self, rank, report, how="exit"):
        asyncio.run(self.intake.report(report))
        self.handle(events.Received(str(rank), pb.Up(**{how: report})))

    def wait(self, seconds):
        for _ in range(int(seconds * 4)):
            self.now += 0.25
            self.handle(events.Tick())

    def verdict(self):
        self.wait(6)
        return self.job.life.failure

    def noticed(self, kind):
        return [notice for notice in self.notices if isinstance(notice, kind)]

    def kinds(self):
        """As the status and a surviving worker give it."""
        error = error_of(pb.Down(failure=self.verdict()))
        return as_json(queries.summary(self.job))["failure"]["kind"], error.kind


@pytest.mark.parametrize(
    ("report", "kind"),
    [
        (exits.failure_of(KeyError("x")), "exception"),
        (exits.failure_of(SystemExit("bye")), "exit"),
        (pb.Exit(cause="exit status 1", status=1, kind="KIND_HANG"), "hang"),
        (pb.Exit(cause="of no known kind", status=-9, kind=99), None),
        (pb.Exit(was_asked=True, cause="it had to be killed"), "preempted"),
        # A client in another language may send no kind.
        (pb.Exit(cause="x", traceback="Traceback", status=1), "exception"),
        (pb.Exit(cause="x", status=3), "exit"),
        (pb.Exit(cause="x", traceback="the stack of a crash", status=-11), "signal"),
        (pb.Exit(cause="x"), None),
    ],
)
def test_a_report_gives_the_kind(report, kind):
    stage = Stage()
    stage.report(1, report)
    assert stage.kinds() == (kind, kind or "")


def test_the_trackers_own_findings_have_kinds():
    dropped, departed, hung, planned = Stage(), Stage(), Stage(hang_timeout=2), Stage()
    dropped.handle(events.Dropped("1"))
    departed.report(1, pb.Exit(cause="its launcher got SIGTERM", status=-15), how="depart")
    hung.see(0, **WAITING)
    hung.see(1, **OUTSIDE)
    assert [stage.kinds()[0] for stage in (dropped, departed, hung)] == ["silence", "preempted", "hang"]
    planned.handle(events.Intervened(pb.Intervention(restart={}), "here"))
    planned.wait(3)
    assert error_of(pb.Down(failure=planned.noticed(notices.Restarting)[0].cause)).kind == ""


@pytest.mark.parametrize("pattern", ["nothing", r"\d{4,}", ".+"])
@pytest.mark.parametrize(
    ("fields", "blamed"),
    [
        ({"cause": GLOO, "traceback": "Traceback", "status": 1}, 1),
        ({"cause": "exit status 1", "status": 1, "last_lines": [{"text": GLOO}]}, 1),
        ({"cause": "killed by SIGABRT", "status": -6, "consequence": "CONSEQUENCE_TIMEOUT"}, 1),
        ({"cause": GLOO, "traceback": "Traceback", "consequence": 99}, 1),
        ({"cause": GLOO, "traceback": "Traceback", "consequence": "CONSEQUENCE_NONE"}, 0),
    ],
)
def test_redaction_does_not_change_who_is_blamed(pattern, fields, blamed):
    stage = Stage(pattern, hang_warn=1000)
    stage.see(1, **OUTSIDE)
    stage.report(0, pb.Exit(**fields))
    assert stage.verdict().rank == blamed


def test_a_victim_that_is_still_raising_is_known_as_one_under_redaction():
    stage = Stage(r"\d{4,}", size=3, hang_warn=1000)
    stage.see(1, **OUTSIDE, raised={"cause": GLOO, "is_uncaught": True})
    stage.see(2, **OUTSIDE)
    stage.report(0, pb.Exit(cause=GLOO, traceback="Traceback"))
    assert stage.verdict().rank == 2


def test_lines_that_read_alike_once_redacted_are_still_told_apart():
    stage = Stage(r"\d+", size=3)
    for rank, line in enumerate((10, 10, 77)):
        stage.see(rank, **OUTSIDE, where=f"train.py:{line} in main")
    stage.wait(1)
    assert [list(notice.stall.ranks) for notice in stage.noticed(notices.Stalled)] == [[2]]


@pytest.mark.parametrize(("other", "is_shared"), [("KeyError: hunter-two 8", True), ("OSError: hunter-two", False)])
def test_a_symptom_is_of_the_real_text_and_keeps_it_out_of_the_journal(other, is_shared):
    stage = Stage(".+", max_restarts=1)
    for rank, cause in enumerate(("KeyError: hunter-two 7", other)):
        stage.report(rank, pb.Exit(cause=cause, traceback=cause))
        assert b"hunter" not in b"".join(stage.journal.values())
    stage.verdict()
    assert stage.job.life.history.streak.is_program_bug == is_shared
    assert b"hunter" not in b"".join(stage.journal.values())


def test_a_report_has_one_time_limit_and_the_next_report_does_not_pay_it_again(monkeypatch):
    tried, released = [], threading.Event()

    def hide(self, text):
        if text != "boom":
            tried.append(text)
            released.wait()
        return text

    monkeypatch.setattr(ops.Redact, "hide", hide)
    taken = intake("hard")
    for _ in range(3):
        report = pb.Exit(cause="boom", last_lines=[{"text": f"hard {n}"} for n in range(20)])
        asyncio.run(taken.report(report))
        assert (report.cause, {line.text for line in report.last_lines}) == ("boom", {ops.REDACTED_WHOLE})
    released.set()
    assert tried == ["hard 19"]


def test_a_text_that_is_cut_on_each_step_of_its_way_gives_the_true_count():
    first = exits.failure("x" * 5000, "y" * (limits.TRACEBACK_CHARS + 7000))
    report = exits.failure(first.cause, first.traceback)
    report.last_lines.add(text=cut("z" * 5000, 4000))
    asyncio.run(intake().report(report))
    assert report.cause == "x" * 1000 + "… [4,000 characters cut]"
    assert (report.traceback.count("y"), "[7,000 characters cut]" in report.traceback) == (limits.TRACEBACK_CHARS, True)
    assert report.last_lines[0].text == "z" * 500 + "… [4,500 characters cut]"
    assert cut_middle(cut_middle("y" * 5000, 1000), 101) == cut_middle("y" * 5000, 101)


def test_an_operators_look_that_gets_no_answer_harms_nobody():
    stage = Stage(hang_warn=1000)
    stage.see(1, ages={})
    stage.see(0, **OUTSIDE, stack="in train")
    del stage.activities[1]
    stage.handle(events.StacksWanted(7, [], 1))
    stage.wait(1.25)
    (taken,) = stage.noticed(notices.StacksTaken)
    assert [(list(group.ranks), group.text[:16]) for group in taken.groups] == [
        ([0], "in train"),
        ([1], "no answer in 1 s"),
    ]
    assert (taken.asker, stage.job.group.seen.told[1].process.name) == (7, "RUNNING")


def test_an_operators_look_ends_with_its_generation():
    stage = Stage(max_restarts=1)
    stage.handle(events.StacksWanted(0, [0], 600))
    stage.report(1, pb.Exit(cause="boom"))
    stage.wait(1)
    assert [group.text for group in stage.noticed(notices.StacksTaken)[0].groups] == ["has left the group"]


@pytest.mark.parametrize("fields", [{"ages": {99: 1}}, {"process": 99}])
def test_a_sign_or_a_state_that_does_not_exist_is_refused(fields):
    with pytest.raises(ProtocolError, match="does not exist"):
        Stage().see(0, **fields)
