"""The core with many members, and at its limits."""

import random
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.growth import steps
from tracker.core import queries, recovery
from tracker.core.forming import missing, ranks
from tracker.core.model import events, notices
from tracker.core.model.member import Member, Seating
from tracker.core.model.rules import Rules
from tracker_proto import limits
from tracker_proto.seats import pack_seats
from tracker_proto.v1 import tracker_pb2 as pb
from worker._common.reports import describe_failure, describe_progress, error_of_problem


def formed(tasks):
    job = recovery.restore(Rules(len(tasks), len(tasks)), None, 0)
    for task in tasks:
        job.handle(events.Joined(pb.Join(incarnation=task, task_id=task, seats=1, machine=f"h{task}"), "net"), 0)
    return job


def numbered(size):
    return formed([str(task) for task in range(size)])


def send(job, member, now=0, **kind):
    return [send.message for send in job.handle(events.Received(member, pb.Up(**kind)), now).sends]


def test_the_same_ids_get_the_same_ranks_in_any_order():
    tasks = ["n1", "n2", "n10", "n11"]
    for seed in range(20):
        job = formed(random.Random(seed).sample(tasks, 4))
        assert [owner.id for owner in job.group.seats.owners] == tasks


@given(st.lists(st.tuples(st.integers(1, 4), st.none() | st.integers(0, 12)), min_size=1, max_size=6))
def test_seats_tile_the_world_and_requests_are_honoured(wishes):
    members = [Member(str(n), pb.Join(seats=seats, rank=rank), "") for n, (seats, rank) in enumerate(wishes)]
    size = sum(seats for seats, _ in wishes)
    placed = ranks.assign(members, size, {})
    assert placed or any(rank is not None for _, rank in wishes)
    if placed:
        assert sorted(first + n for one, first in placed.items() for n in range(one.join.seats)) == list(range(size))
        assert all(placed[one] == one.join.rank for one in members if one.join.HasField("rank"))


def test_a_thousand_consequences_fold_into_a_short_list():
    job = numbered(1000)
    job.handle(events.Dropped("617"), 1)
    for task in set(range(1000)) - {617}:
        send(job, str(task), 1.05, exit={"cause": f"peer of {task} has gone"})
    job.handle(events.Tick(), 5)
    report = describe_failure(job.life.failure)
    assert report.startswith("First failure: rank 617 on h617")
    assert len(report.splitlines()) == 8


def calls_of(work, *arguments):
    count = 0

    def tally(*event):
        nonlocal count
        count += 1

    sys.setprofile(tally)
    try:
        work(*arguments)
    finally:
        sys.setprofile(None)
    return count


def test_work_is_linear_in_the_number_of_workers():
    def life(size):
        job = numbered(size)
        for task in range(size):
            send(job, str(task), enter={})
        list(queries.workers(job))
        send(job, "0", exit={"cause": "boom"})
        for task in range(size):
            send(job, str(task), 1, leave={})
        assert job.phase.value == "failed"

    assert calls_of(life, 4000) / 4000 < 1.1 * calls_of(life, 100) / 100


def test_work_grows_with_launchers_and_not_with_their_seats():
    def life(seats):
        job = recovery.restore(Rules(50 * seats, 50 * seats, preflight="off"), None, 0)
        for task in map(str, range(50)):
            join = pb.Join(incarnation=task, task_id=task, seats=seats, role="LAUNCHER")
            job.handle(events.Joined(join, "net"), 0)
        for task in map(str, range(50)):
            answers = send(job, task, arrivals={"enter": {}, "seats": pack_seats((1 << seats) - 1)})
        assert answers[0].round.over

    assert calls_of(life, 4096) < 1.1 * calls_of(life, 2)


def test_a_crowd_that_retries_a_barrier_costs_linear_work_and_is_reported():
    def retry(size):
        job, noticed = numbered(size), []
        for second in range(0, 70, 10):
            for task in range(1, size):  # Each times out at a moment of its own, and tries again at once.
                now = second + task / size / 10
                noticed += job.handle(events.Tick(), now).notices
                send(job, str(task), now, enter={"timeout": 9.9})
            for tenth in range(2, 100):
                noticed += job.handle(events.Tick(), second + tenth / 10).notices
        (overdue,) = (notice for notice in noticed if isinstance(notice, notices.RoundOverdue))
        assert list(overdue.round.missing) == [0]

    small, medium, large = (calls_of(retry, size) for size in (50, 100, 150))
    assert large - medium < 1.015 * (medium - small)


@pytest.mark.parametrize(("limit", "value"), [("STORE_KEYS", 2), ("STORE_BYTES", 25)])
def test_a_full_store_refuses_and_has_room_again_after_a_delete(monkeypatch, limit, value):
    monkeypatch.setattr(limits, limit, value)
    job = numbered(1)

    def ask(number, op, key):
        return send(job, "0", call={"id": number, "op": op, "keys": [key], "value": b"x" * 10})[0].reply.problem.detail

    assert [ask(1, "SET", "a"), ask(2, "SET", "b")] == ["", ""]
    assert "the store is full" in ask(3, "SET", "c")
    assert [ask(4, "DELETE", "a"), ask(5, "SET", "c")] == ["", ""]


def test_open_store_calls_are_limited():
    job = numbered(1)
    replies = [send(job, "0", call={"id": n, "keys": ["absent"]}) for n in range(limits.OPEN_STORE_CALLS + 1)]
    assert not any(replies[:-1])
    assert "4096 store calls open" in replies[-1][0].reply.problem.detail


def test_finished_rounds_and_answered_calls_are_freed():
    job = numbered(1)
    for number in range(5000):
        send(job, "0", enter={"round": number, "kind": "ALLGATHER", "value": b"x", "timeout": 600})
        send(job, "0", call={"id": number, "oldest_open": number, "op": "ADD", "keys": ["n"], "amount": 1})
    assert job.group.store.values == {"n": b"5000"}
    assert (len(job.group.seats.owners[0].answers), len(job.group.rounds.arrivals)) == (1, 0)
    assert len(job.context._timers) < 1100


def test_no_more_launchers_are_kept_as_preparing_than_could_get_a_place():
    job = recovery.restore(Rules(20, 20, spares=2), None, 0)
    for name in map(str, range(100)):
        job.handle(events.Prepared(pb.Join(incarnation=name, role="LAUNCHER", seats=1, machine=name), "net", 0), 0)
    assert describe_progress(job.lobby.progress()).endswith("7 and 14 more are running their checks")
    job.handle(events.Tick(), 61)
    assert not job.lobby.progress().preparing


def test_the_trackers_steps_for_a_call_do_not_grow_with_the_open_ones():
    def call(id_):
        message = pb.Up(call=pb.StoreCall(id=id_, oldest_open=1, op=pb.StoreCall.ADD, keys=["n"], amount=1))
        return steps(lambda: job.handle(events.Received("0", message), 0))

    job = numbered(1)
    taken = [call(id_) for id_ in range(1, 300)]
    assert taken[-1] <= taken[2]


def test_a_timeout_lists_a_thousand_keys_and_counts_the_rest():
    keys, job = [str(number) for number in range(5000)], numbered(1)
    job.handle(events.Received("0", pb.Up(call=pb.StoreCall(id=1, op=pb.StoreCall.WAIT, keys=keys, timeout=0.1))), 0)
    (sent,) = job.handle(events.Tick(), 0.2).sends
    error = error_of_problem(sent.message.reply.problem, absent_keys=sent.message.reply.number)
    assert (error.missing, str(error).endswith("'7' and 4,992 more")) == (keys[:1000], True)


def seated(*joins):
    seating = Seating()
    for number, join in enumerate(joins):
        seating.add(Member(str(number), pb.Join(seats=1, **join), "net"))
    return seating


@pytest.mark.parametrize(
    ("join", "kind", "first"),
    [
        ({"machine": "N1.lab"}, "host", ["n0", "n2"]),
        ({"task_id": "1"}, "task", ["0", "2"]),
        ({"rank": 1}, "rank", ["0", "2"]),
    ],
)
def test_a_report_takes_no_more_steps_for_more_absentees(join, kind, first):
    def report(size):
        rules = Rules(size, size, hosts=tuple(f"n{n}" for n in range(size)) if kind == "host" else ())
        progress = missing.progress(seated(join), rules, {}, 0)
        assert (progress.missing_kind, progress.missing[:2], progress.missing_count) == (kind, first, size - 1)
        assert len(progress.missing) == limits.LISTED_ABSENT
        return steps(lambda: missing.progress(seated(join), rules, {}, 0))

    assert report(20_000) < 1.1 * report(2000)


def test_hosts_below_their_share_are_missing_once_somebody_has_come_from_each():
    rules = Rules(6, 6, hosts=("a", "b", "c"))
    early = missing.progress(seated({"machine": "b"}), rules, {}, 0)
    assert (early.missing, early.short) == (["a", "c"], {"b": 1})
    late = missing.progress(seated(*({"machine": name} for name in "cbba")), rules, {}, 0)
    assert (late.missing, late.short) == (["a", "c"], {"a": 1, "c": 1})
