"""Stragglers, slowdowns and crash loops, with a fake clock."""

import zlib

import pytest

from support.transcript import Stage
from tracker.core import queries
from tracker.core.model import events
from tracker.core.progress.count import Count, Reading, Trust
from tracker_proto.v1 import tracker_pb2 as pb

WINDOW = 20
USUAL = {"forward": 0.7, "load": 0.1, "wait": 0.2}


def waiting(share):
    return {"forward": 0.875 * (1 - share), "load": 0.125 * (1 - share), "wait": share}


def slower(by):
    """The paces of four ranks, of which rank 2 takes longer to load."""
    forward = 0.7 / (1 + by)
    peer = {"forward": forward, "load": 0.1 / (1 + by), "wait": (0.2 + by) / (1 + by)}
    return [peer, peer, {"forward": forward, "load": (0.1 + by) / (1 + by), "wait": 0.2 / (1 + by)}, peer]


class Training:
    """Four launchers of one rank."""

    def __init__(self, *rules):
        self.stage, self.said = Stage(), []
        self.stage.perform(["rules", "world_size=4", f"slow_window={WINDOW}.", *rules])
        self.stage.perform(["launchers"])
        self.stage.seen.clear()
        self.begin()

    def begin(self, trust=Trust.LINES, series=1):
        self.step, self.total = 0, 100_000
        self.count = Count(trust, series, Reading(0, self.total), self.stage.now)

    def send(self, who, **seen):
        self.said += self.stage.handle(events.Received(who, pb.Up(seen=seen)))

    def steps(self, seconds, rate):
        for _ in range(seconds):
            self.said += self.stage.perform(["wait", "1"])
            self.step += rate
            if self.count.take(Reading(int(self.step), self.total), self.stage.now):
                self.send("a", steps=self.count.told(self.stage.now))

    def windows(self, count, shares=(USUAL,) * 4, rate=10, pause=0, **facts):
        for _ in range(count):
            self.steps(pause, 0)
            self.steps(WINDOW - pause, rate)
            for who, own in zip("abcd", shares, strict=True):
                places = [self.place(name, share) for name, share in own.items()]
                waits = sum(place["share"] for place in places if place["may_wait"])
                pace = {"glances": 600, "waiting": waits, "places": places, "communicates": True}
                self.send(who, paces=[pace | facts])
        said, self.said = self.said, []
        return said

    def place(self, name, share):
        digest, function = zlib.crc32(name.encode()), 2 if name == "serve" else 1
        return {"where": name, "line": digest, "function": function, "share": share, "may_wait": "wait" in name}


@pytest.mark.parametrize("by", [0.25, 0.4, 0.8])
def test_a_rank_a_quarter_slower_is_named_after_two_windows_and_once(by):
    job = Training()
    assert job.windows(1, slower(by)) == []
    assert job.windows(5, slower(by)) == [
        f"Straggler: rank 2 on host-c is {by:.0%} slower than its peers, who wait for it. "
        "It spends the extra time at load"
    ]


def test_a_rank_a_tenth_slower_is_not():
    assert Training().windows(10, slower(0.1)) == []


def test_ranks_that_take_turns_at_being_slow_are_not():
    job, other = Training(), slower(0.8)[::-1]
    assert [job.windows(1, shares) for shares in (slower(0.8), other) * 3] == [[]] * 6


def test_nobody_is_a_straggler_while_the_job_stands():
    job = Training()
    assert job.windows(1) + job.windows(4, slower(50), rate=0) == []


@pytest.mark.parametrize(
    ("line", "own", "is_named"), [("wait in join", 0.1, False), ("wait", 0.1, True), ("wait", 0, True)]
)
def test_peers_that_only_stand_by_on_a_line_of_their_own_make_no_straggler(line, own, is_named):
    shares = [{line: 1}] * 3 + [{name: share for name, share in waiting(own).items() if share}]
    assert bool(Training().windows(4, shares)) is is_named


def test_on_a_gpu_only_start_events_make_it_certain():
    assert " is probably 80% slower" in Training().windows(2, slower(0.8), is_on_gpu=True)[0]


@pytest.mark.parametrize(("peers_wait", "is_named"), [(0.4, False), (0.6, True)])
def test_a_pipelines_stage_is_named_only_from_twice_as_slow(peers_wait, is_named):
    shares = [waiting(peers_wait)] * 3 + [waiting(0)]
    said = Training().windows(4, shares, is_pipelined=True)
    assert ["rank 3" in one and "by design" in one for one in said] == [True] * is_named


def test_a_slowdown_is_told_with_the_line_that_has_grown_and_so_is_its_end():
    job, loading = Training(), [{"forward": 0.28, "load": 0.64, "wait": 0.08}] * 4
    assert job.windows(3) == []
    (began,) = job.windows(4, loading, rate=4)
    assert began.startswith("Slowdown: the job runs at 4") and "40% of its usual 10" in began and "load" in began
    (ended,) = job.windows(2)
    assert "10" in ended and "over" in ended


def test_a_slowdown_that_one_rank_causes_gives_its_line_and_not_its_victims():
    job = Training()
    job.windows(3)
    (began,) = job.windows(1, slower(1.5), rate=4)
    assert began.endswith("probably wait for rank 2 on host-c, where load takes 64% of the time, and usually 10%")


@pytest.mark.parametrize("pause", [5, 12, 19, 20])
def test_an_evaluation_or_a_checkpoint_is_no_slowdown(pause):
    job = Training()
    assert job.windows(3) + job.windows(3, [{"evaluate": 1}] * 4, pause=pause) + job.windows(2) == []


@pytest.mark.parametrize("new", ["count", "total", "trial", "place"])
def test_a_new_phase_has_a_usual_rate_of_its_own(new):
    job, shares = Training(), [{"distil": 1} if new == "place" else USUAL] * 4
    job.windows(3)
    if new == "count":
        job.begin(series=2)
    job.total = 90_000 if new == "total" else job.total
    job.step = 0 if new == "trial" else job.step
    assert job.windows(4, shares, rate=3) == []
    (began,) = job.windows(3, shares, rate=1)
    assert "33% of its usual 3" in began


@pytest.mark.parametrize(
    ("shares", "is_told"),
    [({"forward": 0.28, "load": 0.64, "wait": 0.08}, True), (USUAL, False), ({"forward": 0.9, "score": 0.1}, False)],
)
def test_without_steps_a_slowdown_needs_the_same_lines_and_one_that_has_grown(shares, is_told):
    job = Training()
    job.begin(Trust.COLLECTIVES)
    job.windows(3)
    assert bool(job.windows(3, [shares] * 4, rate=4)) == is_told


def test_a_slowdown_is_told_also_where_no_line_is_known():
    job = Training()
    job.windows(3)
    assert len(job.windows(2, [{}] * 4, rate=4)) == 1


def test_the_rates_of_an_earlier_phase_do_not_count_in_one_of_long_steps():
    job = Training()
    job.windows(3)
    job.total = 90_000
    assert job.windows(12, rate=1 / 16) == []


def test_windows_that_are_slow_in_part_do_not_lower_the_usual_rate():
    job = Training()
    job.windows(2)
    for _ in range(5):
        job.steps(8, 10)
        job.steps(12, 3)
        for who in "abcd":
            job.send(who, paces=[{"glances": 600}])
    (began,) = job.windows(2, rate=3)
    assert "of its usual 10" in began


def test_steps_that_are_longer_than_the_window_are_judged_over_several():
    job = Training()
    assert job.windows(20, rate=1 / 32) == []
    (began,) = job.windows(30, rate=1 / 128)
    assert began.startswith("Slowdown")


def test_a_logged_loss_is_judged_as_a_printed_one_is_and_may_be_told_again():
    job, said = Training(), []
    for step, loss in enumerate(["nan", "nan", 0.3, 0.3, "nan", 0.3, 0.3, *["nan"] * 9], 1):
        said += job.stage.handle(events.LoggedSteps("b", 1, "host-b", [(step, 0, f"loss={loss}")]))
    assert said == [f"Warning: the loss is nan at step {step}, on rank 1 on host-b" for step in (5, 11)]


def test_the_rate_falls_towards_nothing_while_no_step_comes():
    job = Training()
    job.windows(2)
    assert queries.summary(job.stage.job).steps.per_second == pytest.approx(10)
    assert queries.summary(job.stage.job).steps.due_in > 0
    job.steps(200, 0)
    assert queries.summary(job.stage.job).steps.per_second < 1
    assert queries.summary(job.stage.job).steps.due_in < 0


def test_the_first_step_after_a_failure_says_where_the_restarts_time_went():
    job = Training("max_restarts=1")
    for command in ("a exits cause=boom", "wait 0.5", "wait 2", "a leaves", "b leaves", "c leaves", "d leaves"):
        job.stage.perform(command.split())
    for who in "efgh":
        job.stage.perform([who, "joins", "role=LAUNCHER"])
    job.stage.perform(["wait", "4"])
    job.begin()
    for step in (1, 2, 3):
        job.stage.perform(["wait", "1"])
        job.count.take(Reading(step, job.total), job.stage.now)
        job.send("e", steps=job.count.told(job.stage.now))
    assert job.said == [
        "the job trains again, 6.5 s after the failure: 0.5 s to find it, 2.0 s to end the ranks and form again, "
        "and 4.0 s from their start to the first step"
    ]


def test_the_history_of_steps_is_bounded():
    job = Training()
    job.steps(400, 1)
    assert len(job.stage.job.group.steps.history) == 240
