"""The checks of a job's training: on recorded runs, and on facts that no small job can give."""

import re

import pytest

from benchmarks import replay, trace_file
from benchmarks.training import reviewer
from benchmarks.training_table import CASES, WINDOW
from tracker.core import recovery
from tracker.core.model import events, notices
from tracker.core.model.rules import Rules
from tracker_proto.kinds import OF_TRAINING
from tracker_proto.v1 import tracker_pb2 as pb
from tracker_proto.v1.training_pb2 import Training


def play(name, **rules):
    trace = trace_file.load(trace_file.FOLDER / f"training/{name}{trace_file.SUFFIX}")
    return replay.Replay(trace, **{"slow_window": WINDOW, **rules}).run(trace.events[-1][0]), trace.marks


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.id)
def test_a_recorded_program_gets_the_warning_that_is_due_and_no_other(case):
    played, marks = play(case.id)
    assert [warning.kind for warning in played.warnings] == ([case.kind] if case.kind else [])
    for warning in played.warnings:
        assert re.search(case.says.format(**marks), warning.text)
        assert warning.is_guess == ("probably" in warning.text)


def test_every_kind_has_a_recorded_program():
    assert {case.kind for case in CASES} >= OF_TRAINING - {"nan", "not_resumed"}


@pytest.mark.parametrize("name", ["inner_model", "no_sampler", "no_set_epoch", "world_of_one", "port_of_its_own"])
def test_a_job_that_ends_within_its_first_window_is_judged_at_its_end(name):
    assert len(play(name, slow_window=600)[0].warnings) == 1


def test_a_recorded_program_that_runs_again_from_its_start_has_not_resumed():
    reached = play("local_sgd")[0].job.group.review.reached()
    (warning,) = play("local_sgd", reached=reached)[0].warnings
    assert re.search(r"has not resumed: it began again at step \d, though it had reached step 128", warning.text)


class Job:
    """Each launcher has two seats, on a host of its own."""

    def __init__(self, roles=("", ""), **rules):
        self.rules, self.roles, self.now = Rules(2 * len(roles), 2 * len(roles), preflight="off", **rules), roles, 0
        self.job, self.notices, self.journal = recovery.restore(self.rules, {}, 0), [], {}
        self.form()

    def form(self):
        self.members = [f"{self.job.life.generation}.{place}" for place in range(len(self.roles))]
        for place, (member, role) in enumerate(zip(self.members, self.roles, strict=True)):
            join = pb.Join(incarnation=member, role="LAUNCHER", seats=2, machine=f"n{place}", role_name=role)
            self.handle(events.Joined(join, "127.0.0.1"))

    def handle(self, event):
        step = self.job.handle(event, self.now)
        self.notices += step.notices
        self.journal |= {key: encode and encode() for key, encode in step.changes.items()}

    def send(self, rank=0, **message):
        self.handle(events.Received(self.members[rank // 2], pb.Up(**message)))

    def wait(self, seconds):
        self.now += seconds
        self.handle(events.Tick())
        return self

    def tell(self, facts_of):
        for rank in range(2 * len(self.roles)):
            self.send(rank, seen={"trainings": [Training(seat=rank % 2, steps=100, **facts_of(rank))]})
        return self.wait(5)

    def count(self, points, seconds=10, **steps):
        """Each point is a step, or a step with its epoch."""
        first = None
        for number, point in enumerate(points):
            step, epoch = point if isinstance(point, tuple) else (point, None)
            latest = {"step": step, "epoch": epoch, "position": step + 1000 * (epoch or 0)}
            first = (first or latest) | {"age": number * seconds}
            told = {"source": "LINES", "weight": 5, "series": 1, "stride": 10, "first": first, "latest": latest}
            self.send(seen={"steps": told | steps})
            self.wait(seconds)
        return self

    def restart(self):
        self.send(exit={"cause": "boom", "status": 1})
        self.wait(60)
        for rank in range(0, 2 * len(self.roles), 2):
            self.send(rank, leave={})
        self.form()
        return self.wait(60)

    def finish(self):
        for rank in range(2 * len(self.roles)):
            self.send(rank, exit={"seat": rank % 2})
        return self

    @property
    def warnings(self):
        return [notice.warning for notice in self.notices if isinstance(notice, notices.Warned)]


def reads(shard, group="0/0", ranks=4, **more):
    data = {"digests": range(shard, shard + 8), "batch_elements": 8, "input_elements": 8, "group": group}
    return {"world_size": 4, "data": data | {"ranks": ranks}, **more}


def test_hosts_that_shard_by_the_local_rank_probably_repeat_each_other_and_are_not_stopped():
    job = Job(stop_on={"same_data"}).tell(lambda rank: reads(rank % 2))
    assert job.warnings[0].text.startswith("ranks 0, 2 probably repeat") and not job.job.ending


@pytest.mark.parametrize(("shard_of", "warnings"), [(lambda rank: rank // 2, 0), (lambda rank: 0, 1)])
def test_under_tensor_parallelism_only_the_ranks_that_average_are_compared(shard_of, warnings):
    def facts(rank):
        return reads(shard_of(rank), f"dp{rank % 2}/{rank % 2}", 2, busy_groups=[f"dp{rank % 2}", f"tp{rank // 2}"])

    assert len(Job().tell(facts).warnings) == warnings


def test_made_up_batches_that_never_change_are_not_compared():
    facts = reads(0)
    facts["data"]["digests"] = [7] * 8
    assert not Job().tell(lambda rank: facts).warnings


@pytest.mark.parametrize(
    ("roles", "texts"), [(("", ""), ["ranks 0-3 probably train apart"]), (("actor", "critic"), [])]
)
def test_a_world_for_each_host_is_wrong_unless_it_is_a_roles(roles, texts):
    job = Job(roles).tell(lambda rank: {"world_size": 2, "collectives": 100})
    assert [warning.text[:30] for warning in job.warnings] == texts


@pytest.mark.parametrize(
    ("address", "replaced", "present", "text"),
    [
        ("localhost", ["MASTER_ADDR"], range(4), "ranks 2-3 look for rank 0 in the wrong place"),
        ("old-head", ["MASTER_ADDR"], range(4), "ranks 1-3 probably look for rank 0"),
        ("old-head", ["MASTER_ADDR"], range(3), None),
        ("localhost", ["MASTER_ADDR"], range(1, 4), None),
        ("n0", [], range(4), None),
    ],
    ids=["loopback", "a stale name", "one is late", "rank 0 is late", "as given"],
)
def test_a_replaced_address_is_blamed_only_where_ranks_cannot_meet(address, replaced, present, text):
    meeting = {"address": address, "port": 29500, "world_size": 4, "replaced": replaced, "seconds": 60}
    job = Job().tell(lambda rank: {"meeting": meeting | {"rank": rank}} if rank in present else {})
    assert [warning.text[: len(text)] for warning in job.warnings] == ([text] if text else [])


def test_one_rank_that_waits_for_its_data_does_not_make_the_job_input_bound():
    assert not Job().tell(lambda rank: {"is_on_cpu": True, "loader": {"share": 0.9 * (rank == 0)}}).warnings


def test_a_wait_for_data_on_a_gpu_that_cannot_be_read_proves_nothing():
    assert not Job().tell(lambda rank: {"loader": {"share": 0.9}}).warnings


FAR = range(10, 500, 10)


@pytest.mark.parametrize(
    ("before", "after", "steps", "is_told"),
    [
        (FAR, FAR, {}, True),
        (FAR, range(250, 500, 10), {}, False),
        (FAR[:4], FAR, {}, False),
        (FAR, [10, *range(400, 500, 10)], {}, False),
        (FAR, FAR, {"total": 510}, False),
        (FAR, FAR, {"series": 2}, False),
        ([(step, epoch) for epoch in range(4) for step in FAR], [(step, 0) for step in FAR], {}, True),
        ([(step, epoch) for epoch in range(4) for step in FAR], [(step, 3) for step in FAR], {}, False),
        ([(step, 0) for step in FAR], [(step, 0) for step in FAR], {}, False),
    ],
    ids=["again", "resumed", "not far", "skips", "what is left", "other count", "epoch 0", "its epoch", "one epoch"],
)
def test_a_generation_that_begins_again_has_not_resumed(before, after, steps, is_told):
    job = Job(max_restarts=1).count(before).restart().count(after, **steps)
    assert job.job.life.generation == 1
    assert [warning.kind for warning in job.warnings] == ["not_resumed"] * is_told


def test_a_count_that_has_once_begun_again_by_itself_may_always():
    job = Job(max_restarts=2).count(FAR, is_epoch_counted=True).restart().count(FAR).restart().count(FAR)
    assert job.job.life.generation == 2 and not job.warnings


def test_a_tracker_that_resumes_knows_how_far_the_job_had_come():
    job = Job(max_restarts=1).count(FAR).restart()
    resumed = recovery.restore(job.rules, {key: data for key, data in job.journal.items() if data is not None}, job.now)
    assert resumed.life.reached.latest.step == 490


@pytest.mark.parametrize("kind", ["nan", "disk"])
def test_stop_on_fails_the_job_with_no_restart(kind):
    job = Job(stop_on={kind}, max_restarts=3)
    job.send(seen={"warnings": [{"kind": kind, "text": "it is bad"}]})
    failure = job.job.ending.failure
    assert (failure.kind, failure.restarting) == (pb.KIND_WARNING, False)
    assert failure.cause == f"--stop-on {kind} ends the job, because it is bad"


def test_stop_on_fails_a_job_whose_fault_shows_only_at_its_end():
    job = Job(stop_on={"same_data"})
    for rank in range(4):
        job.send(rank, seen={"trainings": [Training(seat=rank % 2, **reads(0))]})
    assert job.finish().job.ending.failure.kind == pb.KIND_WARNING


def test_a_crash_beside_the_warning_lets_nobody_save_or_restart():
    job = Job(stop_on={"same_data"}, max_restarts=1)
    for rank in range(4):
        job.send(rank, seen={"trainings": [Training(seat=rank % 2, **reads(0))]})
    job.send(exit={"cause": "boom", "status": 1, "traceback": "Traceback"})
    assert job.wait(60).job.ending.failure.kind == pb.KIND_WARNING and not job.job.life.generation


def test_a_large_job_gets_one_short_warning_of_each_kind():
    warnings = reviewer(2000)()
    assert [warning.kind for warning in warnings] == ["unsynced", "same_data", "same_order", "input_bound"]
    assert all(warning.text.startswith("ranks 0-1999 ") for warning in warnings)
