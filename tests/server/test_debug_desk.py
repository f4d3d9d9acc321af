"""The tracker's rules for debuggers, on a fake clock."""

import pytest

from tracker.core.model.notices import Debugging, Held
from tracker.server.debug_desk import CannotDebug, DebugOffer, Desk
from tracker_proto import limits
from tracker_proto.errors import ProtocolError
from tracker_proto.v1 import debug_pb2 as pb


class Job:
    """Eight launchers of eight."""

    def __init__(self):
        self.told, self.shown, self.orders = [], [], [[] for _ in range(8)]
        self.desk = Desk("job", self.told.append)
        self.launchers = [DebugOffer(range(8 * n, 8 * n + 8), f"host{n}", self.orders[n].append) for n in range(8)]
        for launcher in self.launchers:
            self.desk.add(launcher, 0)

    def hold(self, launcher, seats, now, **facts):
        holds = [pb.Hold(seat=seat, **{"where": "train.py:3", **facts}) for seat in seats]
        self.desk.hear(self.launchers[launcher], pb.Offered(holds=pb.Offered.Holds(holds=holds)), now)

    def tick(self, now, waited=0, may_tell=True):
        self.desk.tick(now, lambda: waited, may_tell)
        return [list(notice.ranks) for notice in self.told if isinstance(notice, Held)]

    def open(self, rank, torch_timeout=0):
        session = self.desk.open(rank, "10.0.0.1", self.shown.append)
        self.desk.hear(session.launcher, pb.Offered(session=session.number, torch_timeout=torch_timeout), 0)
        return session

    def prompt(self, session, launcher=None):
        self.desk.hear(launcher or session.launcher, pb.Offered(session=session.number, shown={"prompt": "(Pdb) "}), 0)


def test_ranks_that_come_one_after_the_other_are_told_once_and_a_latecomer_is_no_news():
    job = Job()
    for launcher in range(7):
        job.hold(launcher, range(8), launcher / 2)
        assert job.tick(launcher / 2 + 0.4) == []
    assert job.tick(4) == [list(range(56))]
    job.hold(7, range(8), 60)
    assert len(job.tick(70)) == 1
    assert job.desk.release(None, "10.0.0.1") == "ranks 0-63 go on" and not job.desk.is_busy
    assert all(list(orders[-1].release.seats) == list(range(8)) for orders in job.orders)
    job.hold(0, [0], 71)
    assert job.tick(72)[1:] == [[0]]


def test_a_crash_straight_after_a_breakpoint_is_news_unless_the_job_is_failing():
    job = Job()
    job.hold(0, [0], 0)
    job.tick(1)
    job.hold(0, [0], 2, cause="KeyError: 3")
    assert job.tick(3, may_tell=False) == [[0]]
    assert job.tick(4) == [[0], [0]]


def test_the_first_crash_is_chosen_before_its_victims_and_before_a_breakpoint():
    job = Job()
    job.hold(0, [1], 0)
    job.hold(3, [2], 1, cause="KeyError: 3")
    job.hold(1, range(8), 2, cause="RuntimeError: timed out", where="train.py:9")
    assert job.desk.first_held() == 26
    job.open(26)
    assert job.desk.first_held() == 8


def test_a_rank_has_one_session_and_every_launcher_hears_whether_any_is_open():
    job = Job()
    session = job.open(9)
    with pytest.raises(CannotDebug, match="has a session already"):
        job.open(9)
    with pytest.raises(CannotDebug, match="no launcher with --debug"):
        job.open(64)
    assert job.orders[7][-1].is_anyone_debugging
    job.desk.remove(session.launcher, 5)
    assert "cut" in job.shown[-1].refusal and job.told[-1] == Debugging(9, "host1", "10.0.0.1", 5)
    assert job.orders[7][-1] == pb.Ordered(is_anyone_debugging=False) and not job.desk.is_busy


def test_a_prompt_takes_one_reply_and_only_its_own_launcher_can_show_one():
    job = Job()
    session = job.open(0)
    job.prompt(session, job.launchers[1])
    with pytest.raises(ProtocolError, match="not expected"):
        job.desk.type(session, pb.Typed(line="p 1"))
    job.prompt(session)
    with pytest.raises(ProtocolError, match="may have"):
        job.desk.type(session, pb.Typed(line="x" * 2 * limits.DEBUG_LINE_BYTES))
    job.desk.type(session, pb.Typed(line="p 1"))
    job.desk.type(session, pb.Typed(interrupt=True))
    with pytest.raises(ProtocolError, match="not expected"):
        job.desk.type(session, pb.Typed(line="p 2"))
    assert [order.typed.line for order in job.orders[0] if order.HasField("typed")] == ["p 1", ""]
    with pytest.raises(ProtocolError, match="not this launcher's"):
        job.hold(0, [8], 0)


def test_torchs_timeout_is_named_once_it_is_near():
    job = Job()
    job.open(0, torch_timeout=1800)
    job.tick(100, waited=1400)
    assert len(job.shown) == 1
    job.tick(300, waited=1600), job.tick(301, waited=1601)
    assert [one.note for one in job.shown[1:]] == [
        "torch's own timeout of 1800 s goes on meanwhile: a rank that waits in a collective may fail in about 200 s"
    ]
