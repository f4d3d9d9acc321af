import dataclasses

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tracker.core.blame import causes
from tracker.core.healing import policy
from tracker.core.healing.policy import Fault, Standing
from tracker.core.model.decisions import Action, Reason
from tracker.core.model.rules import Rules
from tracker_proto.v1 import journal_pb2 as journal
from tracker_proto.v1 import tracker_pb2 as pb

RULES = Rules(world_size=8, min_workers=1, max_restarts=1000)


def symptom_of(cause):
    causes.classify(report := pb.Exit(cause=cause), [])
    return report.symptom


def play(faults_of, hosts=8, rounds=30, rules=RULES):
    """`faults_of` gets the hosts in rank order, and gives a rank and a cause."""
    history, alive, decisions = journal.History(), [f"gpu{n}" for n in range(hosts)], []
    while len(decisions) < rounds and (found := faults_of(alive)):
        fault = Fault(alive[found[0]], found[0], symptom_of(found[1]), is_shared=False, lasted=1)
        decision, history = policy.after_failure(rules, history, Standing(dict.fromkeys(alive, 1)), fault)
        alive = [host for host in alive if decision.action is not Action.EXCLUDE or host != decision.host]
        decisions.append(decision)
    return decisions, alive


@given(st.sampled_from([0, 3, -1]), st.sampled_from(["exit status 1", "ValueError: step {}", "killed by SIGSEGV"]))
def test_a_bug_of_one_rank_costs_one_host(rank, cause):
    steps = iter(range(100))
    decisions, alive = play(lambda alive: (rank % len(alive), cause.format(next(steps))))
    assert (len(alive), decisions[-1].reason) == (7, Reason.FOLLOWS)


@given(st.lists(st.tuples(st.integers(0, 7), st.sampled_from("abc")), max_size=200), st.integers(1, 3))
def test_no_series_of_failures_costs_more_than_half_of_the_hosts(faults, after):
    def next_fault(alive):
        return faults and (faults[-1][0] % len(alive), faults.pop()[1])

    history, hosts = journal.History(), [f"gpu{n}" for n in range(8)]
    rules = dataclasses.replace(RULES, exclude_after=after)
    while faults:
        alive = [host for host in hosts if host not in {one.host for one in history.excluded}]
        rank, cause = next_fault(alive)
        fault = Fault(alive[rank], rank, cause, is_shared=False, lasted=1)
        history = policy.after_failure(rules, history, Standing(dict.fromkeys(alive, 1)), fault)[1]
        assert len(history.excluded) <= 4


def test_two_bad_hosts_with_faults_of_their_own_both_go():
    faults = {"gpu1": "CUDA error", "gpu6": "killed by SIGBUS"}
    _, alive = play(lambda alive: next(((n, faults[host]) for n, host in enumerate(alive) if host in faults), None))
    assert sorted(set(faults) - set(alive)) == ["gpu1", "gpu6"]


def test_pauses_double_up_to_a_limit_and_a_long_run_resets_them():
    decisions, _ = play(lambda alive: (0, "boom"), hosts=1, rounds=9)
    assert [decision.pause for decision in decisions] == [0, 1, 2, 4, 8, 16, 30, 30, 30]
    late = Fault("gpu0", 0, "boom", is_shared=False, lasted=3600)
    assert policy.after_failure(RULES, journal.History(quick_failures=9), Standing({}), late)[0].pause == 0


def test_a_host_is_named_as_people_type_it():
    standing = Standing({"GPU1.lab.example": 1, "gpu2.a": 1, "gpu2.b": 1})
    found = [policy.on_exclude(RULES, journal.History(), standing, name, "") for name in (" gpu1", "gpu2.b", "gpu2")]
    assert [(one.action, one.host) for one in found[:2]] == [
        (Action.EXCLUDE, "GPU1.lab.example"),
        (Action.EXCLUDE, "gpu2.b"),
    ]
    assert found[2].action is Action.REFUSE


def loop(steps, rules=RULES, lasted=100, **facts):
    """The same error of rank 3, at each of these steps. None stands for a script that shows none."""
    history, decisions = journal.History(), []
    for step in steps:
        shown = pb.Steps() if step is None else pb.Steps(source="LINES", stride=1, latest={"step": step})
        fault = Fault("gpu3", 3, symptom_of("KeyError: 'label'"), False, lasted, shown, **facts)
        decision, history = policy.after_failure(rules, history, Standing({f"gpu{n}": 1 for n in range(8)}), fault)
        decisions.append(decision)
    return decisions


def test_the_same_failure_at_the_same_step_is_the_programs_and_costs_no_host():
    decisions = loop([10] * 5)
    assert {decision.action for decision in decisions} == {Action.FORM_AGAIN}
    assert "at step 10" in decisions[1].why and "--max-repeats" in decisions[1].why


@pytest.mark.parametrize(
    ("steps", "facts", "ends_at"),
    [
        ([10, 10, 10, 10], {}, 2),
        ([10, 8, 9, 10], {}, 2),
        ([10, 10, 20, 20, 20], {}, 4),
        ([10, 20, 30, 40], {}, None),
        ([None] * 4, {"was_starting": True}, 2),
        ([None] * 4, {}, None),
    ],
)
def test_max_repeats_ends_the_job_only_when_no_step_is_gained(steps, facts, ends_at):
    decisions = loop(steps, dataclasses.replace(RULES, max_repeats=3, exclude_after=0), **facts)
    assert next((index for index, one in enumerate(decisions) if one.action is not Action.FORM_AGAIN), None) == ends_at


@pytest.mark.parametrize(
    ("failures", "excluded_at"),
    [
        (["hang", "JSONDecodeError"], None),
        (["JSONDecodeError", "hang"], None),
        (["JSONDecodeError", "KeyError"], None),
        (["JSONDecodeError", "JSONDecodeError"], 1),
        (["hang", "killed by SIGSEGV"], 1),
        (["hang", "AcceleratorError", "hang"], 2),
        (["AcceleratorError", "hang", "AcceleratorError"], 2),
    ],
)
def test_only_related_failures_add_up_against_a_host(failures, excluded_at):
    history, actions = journal.History(), []
    for cause in failures:
        fault = Fault("gpu1", 1, symptom_of(cause), False, lasted=100, is_own_error=cause.endswith("Error"))
        decision, history = policy.after_failure(RULES, history, Standing({"gpu0": 1, "gpu1": 1}), fault)
        actions.append(decision.action)
    assert (actions.index(Action.EXCLUDE) if Action.EXCLUDE in actions else None) == excluded_at
