"""The diagnosis on generated jobs. The transcripts tell its rules one by one, and the traces play real runs."""

import math
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.lab import ROOT
from tracker.core.diagnosis import graph, policy, words
from tracker.core.diagnosis.observations import unheard
from tracker.core.diagnosis.scene import Basis, Scene, StallKind
from worker._common.ranks import as_spans
from worker._probe.waits import SOME_COLLECTIVE, SOME_WORK
from worker._watch.state import Place, RankState, RecordedCall, RunState, Sign, Wait

SPINS = (Sign.SPIN, Sign.CPU, Sign.RAN)
ON_GPU = {"counted_groups": ("g",), "recorder_variable": "V"}


def rank(where="", wait=None, shows=(), since=0, count=9, **fields):
    """It has stood since `since`, but for the signs that it `shows`."""
    last = {sign: since for sign in Sign if sign not in shows}
    return RankState(place=Place(where), wait=wait, last=last, counts={"g": count}, **{"is_readable": True, **fields})


def scene(*states, now=60, **fields):
    return Scene(dict(enumerate(states)), len(states), now, is_training=True, **fields)


def stall(*states, **fields):
    return graph.diagnose(scene(*states, **fields), 60)


def why(*states):
    return words.why(stall(*states), scene(*states))


@given(st.data())
def test_the_one_rank_that_does_not_wait_is_found_through_any_chain_of_waits(data):
    order = data.draw(st.permutations(range(data.draw(st.integers(2, 12)))))
    states = [rank()] * len(order)
    for index, waiter in enumerate(order[1:], 1):
        other = order[data.draw(st.integers(0, index - 1))]
        pair = Wait("all_reduce", 0, f"group {waiter}", tuple(as_spans(sorted([waiter, other]))))
        states[waiter] = rank(wait=data.draw(st.sampled_from([pair, Wait("recv", 0, receives_from=(other,))])))
    assert stall(*states).culprits == [order[0]]
    assert stall(*states, now=59) is None


def test_a_rank_that_began_to_wait_a_moment_later_is_listed_with_the_others():
    found = stall(rank(wait=Wait("all_reduce", 0, "g")), rank(wait=Wait("all_reduce", 0.5, "g")), rank())
    assert (found.culprits, found.others) == ([2], [0, 1])


def test_a_stop_that_is_noticed_late_is_still_the_explanation():
    stopped = rank("a.py:4", process=RunState.STOPPED)
    stopped.last[Sign.RAN] = 1
    waiter = rank(wait=Wait("all_reduce", 0, "g"))
    assert stall(waiter, stopped).kind is StallKind.STOPPED
    assert why(rank("a.py:8"), rank("a.py:8"), stopped) == "it is stopped by a signal"


def test_the_root_of_a_gather_is_not_blamed_for_waiting_on_a_line_of_its_own():
    states = map(rank, ["root", "leaf", "load", "leaf", "leaf"])
    assert why(*states) == (
        "one of them is probably at fault: rank 0 stays at root; rank 2 stays at load; ranks 1, 3-4 stay at leaf"
    )


def test_without_a_majority_the_rarer_lines_are_still_a_tie():
    found = stall(*map(rank, ["root", "leaf", "load", "leaf"]))
    assert (found.culprits, found.is_tie) == ([0, 2], True)


@pytest.mark.parametrize("size", [3, 4])
def test_a_spinning_rank_that_is_starved_of_cpu_waits_with_the_others_on_its_line(size):
    assert stall(rank("sleep"), rank("allreduce"), *[rank("allreduce", shows=SPINS)] * (size - 2)).culprits == [0]


def test_of_two_that_stand_the_one_whose_other_thread_spins_probably_waits():
    found = stall(rank("step", shows=[Sign.CPU]), rank("sleep"))
    assert (found.culprits, found.is_certain) == ([1], False)


def test_a_guess_is_held_back_while_a_proof_is_about_to_be_due():
    states = rank("a.py:8", Wait("update", 1)), rank("a.py:8"), rank("a.py:8"), rank("a.py:4")
    assert stall(*states) is None
    assert stall(*states, now=61).is_certain


@pytest.mark.parametrize(
    "states",
    [
        (rank("a"), rank("a"), rank("b", shows=[Sign.ADVANCED])),
        (rank("a"), rank("a"), rank("b", is_readable=False)),
        (rank("a"), rank("b", shows=[Sign.NEW_STACK])),
        (unheard(rank("a"), RunState.UNRESPONSIVE),) * 2,
    ],
    ids=["one advances", "one cannot be seen", "half work", "no member answers"],
)
def test_nothing_is_guessed_while(states):
    assert stall(*states) is None


def test_the_jobs_step_and_our_own_barriers_are_advances():
    assert stall(rank("a"), stepped_at=1) is stall(rank("a"), met_at=1) is None


WAITER = rank(wait=Wait("all_reduce", 0, "g"))


@pytest.mark.parametrize(
    ("culprit", "other"),
    [
        (rank(), rank(since=40)),
        (rank(), rank(shows=SPINS)),
        (rank(), rank(is_readable=False)),
        (rank(process=RunState.UNRESPONSIVE), rank()),
        (rank(), rank(shows=SPINS, process=RunState.UNRESPONSIVE, count=1, **ON_GPU)),
    ],
    ids=["came later", "spins", "cannot be seen", "answers", "launches a kernel"],
)
def test_of_two_absent_ranks_the_less_likely_is_not_named(culprit, other):
    assert stall(WAITER, other, culprit).culprits == [2]


def test_another_threads_collectives_do_not_hide_a_main_thread_that_stands():
    assert stall(WAITER, rank(shows=[Sign.ADVANCED])).culprits == [1]
    assert stall(WAITER, rank(shows=[Sign.ADVANCED, Sign.RAN])) is None


def test_a_rank_that_has_ended_is_absent_only_from_its_own_groups():
    ended = rank(process=RunState.ENDED)
    assert stall(rank(wait=Wait("update", 0)), ended, rank()).culprits == [2]


def test_the_stages_of_a_pipeline_differ_in_their_counts_on_old_torch():
    stages = [rank("a", shows=SPINS, count=count, counts_batches=True, **ON_GPU) for count in (8, 9, 9)]
    assert stall(*stages).culprits == []


def test_a_rank_that_is_behind_and_spins_is_only_probably_at_fault():
    found = stall(*(rank("a", shows=SPINS, count=count, **ON_GPU) for count in (8, 9, 9)))
    assert (found.culprits, found.basis, found.is_certain) == ([0], Basis.COUNTED, False)


def test_a_loop_of_computations_that_prints_is_not_one_wait():
    assert stall(rank("a", Wait("a JAX computation", 0), shows=[Sign.OUTPUT, Sign.NEW_STACK])) is None


def test_where_all_are_in_one_unrecorded_call_the_minority_line_is_named():
    found = stall(*(rank(line, Wait("a JAX computation", 0)) for line in ("save", "step", "step")))
    assert (found.kind, found.culprits, found.is_certain) == (StallKind.MISMATCH, [0], False)
    assert stall(*(rank(line, Wait("a JAX computation", 0), [Sign.CPU]) for line in "abb")).culprits == []
    assert stall(*(rank(line, Wait("all_reduce", 0, "g", number=9)) for line in "abb")).culprits == []


def test_ranks_in_different_unrecorded_calls_are_a_mismatch():
    assert stall(*(rank("a", Wait(op, 0)) for op in ("update", "eval", "update"))).culprits == [1]


def test_ranks_that_all_wait_for_unrecorded_work_probably_wait_for_each_other():
    assert stall(*[rank("a", Wait(SOME_WORK, 0))] * 2).kind is StallKind.CYCLE


def test_gpus_that_are_all_at_their_own_work_prove_no_wait():
    wait = Wait("all_reduce", 0, "g", number=9, is_on_gpu=True, has_started=False)
    assert stall(*[rank(wait=wait)] * 2).basis is Basis.LIKELY


def test_only_tensors_of_another_size_are_a_mismatch_and_only_once_all_have_called():
    def waits(shape):
        return rank(wait=Wait("all_reduce", 0, "g", number=9, shape=shape))

    assert stall(waits("[2, 3]"), waits("[6]"), waits("[6]")).kind is StallKind.NOBODY
    assert stall(waits("[7]"), waits("[6]"), rank(count=8)).culprits == [2]
    gone_on = rank(calls=(RecordedCall("all_reduce", "g", 9, "[6]"),))
    assert stall(waits("[7]"), waits("[6]"), gone_on).culprits == [0]


def test_a_stopped_rank_with_the_odd_call_holds_up_only_those_that_still_wait():
    stopped = rank(calls=(RecordedCall("barrier", "g", 9),), process=RunState.STOPPED, since=30)
    gone_on = rank(calls=(RecordedCall("all_reduce", "g", 9),))
    found = stall(rank(wait=Wait("all_reduce", 0, "g", number=9)), stopped, gone_on)
    assert (found.kind, found.culprits, found.others) == (StallKind.STOPPED, [1], [0])


def test_calls_that_differ_are_no_mismatch_if_none_of_their_ranks_waits():
    outsider = rank(wait=Wait(SOME_COLLECTIVE, 0, "g", (range(1, 3),), number=9))
    found = stall(outsider, *(rank(calls=(RecordedCall(op, "g", 9),)) for op in ("barrier", "all_reduce")))
    assert (found.kind, found.culprits) == (StallKind.ABSENT, [1, 2])


def test_a_wait_whose_entry_is_unread_closes_no_cycle():
    ring = [Wait("batch", 0, sends_to=((one + 1) % 3,), receives_from=((one - 1) % 3,)) for one in range(3)]
    ring[1] = Wait(SOME_COLLECTIVE, 0, is_on_gpu=True)
    found = stall(*(rank(wait=wait) for wait in ring))
    assert (found.culprits, found.others) == ([], [0, 1, 2])


def test_a_victim_of_the_watchdog_that_has_gone_on_is_not_blamed():
    """As on a GPU, where one was found busy in `destroy_process_group`."""
    cleaning = rank("destroy", shows=[*SPINS, Sign.NEW_STACK], count=4, counted_groups=("g",), timed_out_since=0)
    found = stall(replace(cleaning, place=Place("step")), cleaning, rank("load", count=3, counted_groups=("g",)))
    assert (found.culprits, found.others, found.basis) == ([2], [0, 1], Basis.TIMED_OUT)


def test_a_long_pause_that_has_ended_before_earns_time():
    states = WAITER, replace(rank(), place=Place("save", usual_seconds=100))
    assert policy.seconds_for(stall(*states), scene(*states), policy.ON_TIME, 60) == 200


def test_a_stopped_rank_is_named_though_nobody_waits_and_is_killed_on_time_before_any_step():
    seen = Scene({0: rank(process=RunState.STOPPED), 1: rank(shows=[Sign.ADVANCED])}, 2, 60)
    found = graph.diagnose(seen, 60)
    assert (found.culprits, policy.rule_for(found, seen, 60).kill) == ([0], policy.ON_TIME)


def test_level_counts_show_a_wait_only_beside_one_that_is_known():
    assert stall(rank("load", **ON_GPU), *[rank("replay", shows=SPINS, **ON_GPU)] * 2).basis is Basis.GUESSED


def test_most_ranks_that_stand_on_one_line_probably_wait_for_one_that_works():
    found = stall(rank("recv"), rank("recv"), rank("save", shows=[Sign.NEW_STACK]))
    assert (found.kind, found.culprits) == (StallKind.ABSENT, [2])


def test_a_rank_that_spins_in_its_wait_is_not_advanced_by_what_is_over_elsewhere():
    waiter = rank(wait=Wait("all_reduce", 0, "g"), shows=SPINS)
    waiter.last[Sign.ADVANCED] = 30
    assert stall(waiter, rank()).since == 0


def test_a_victim_has_waited_since_its_wait_began_or_else_for_longer_than_any_limit():
    states = rank(since=50), rank()
    assert stall(*states, now=70, victims={0: Wait("all_reduce", 10, "g")}).since == 10
    assert stall(*states, victims={0: None}).culprits == [1]


def test_a_receive_waits_for_its_peer_alone():
    assert stall(rank(wait=Wait("recv", 0, receives_from=(2,))), rank(), rank()).culprits == [2]


def test_a_wait_that_has_only_just_begun_still_leads_to_the_culprit():
    first, second = Wait("recv", 0, receives_from=(1,)), Wait("recv", 59, receives_from=(2,))
    assert stall(rank(wait=first), rank(wait=second), rank()).culprits == [2]


def test_a_send_and_its_receive_lack_nobody_whoever_else_is_in_the_job():
    pair = rank(wait=Wait("send", 0, sends_to=(1,))), rank(wait=Wait("recv", 0, receives_from=(0,)))
    found = stall(*pair, rank(shows=[Sign.ADVANCED]))
    assert (found.kind, found.others) == (StallKind.NOBODY, [0, 1])


def test_the_one_rank_in_a_call_of_jax_is_named_if_the_many_stand_together():
    found = stall(rank("save", Wait("a JAX computation", 0)), rank("step"), rank("step"))
    assert (found.kind, found.culprits, found.is_certain) == (StallKind.MISMATCH, [0], False)


def test_a_gpu_that_has_not_reached_the_operation_is_late_if_another_has():
    waits = [Wait("all_reduce", 0, "g", number=9, is_on_gpu=True, has_started=has) for has in (True, False, True)]
    found = stall(*(rank(wait=wait) for wait in waits))
    assert (found.kind, found.culprits) == (StallKind.LATE_GPU, [1])


def test_where_all_wait_alike_the_weakest_evidence_counts_unless_one_has_timed_out():
    assert stall(WAITER, WAITER).basis is Basis.RECORDED
    assert stall(WAITER, replace(WAITER, timed_out_since=0)).basis is Basis.TIMED_OUT


def test_a_rank_whose_script_has_ended_is_said_to_be_exiting():
    assert why(WAITER, rank(is_leaving=True)) == "it is exiting, and rank 0 waits for it in all_reduce"


def test_the_only_rank_of_a_job_is_named():
    assert stall(rank("a")).culprits == [0]


PEERS = st.lists(st.integers(0, 6), max_size=2).map(tuple)
TIMES = st.sampled_from([0, 99])
GROUPS = st.sampled_from(["", "a", "b"])
OPS = st.sampled_from(["all_reduce", "send", "recv", SOME_COLLECTIVE, "a JAX computation"])
WAITS = st.builds(
    Wait,
    OPS,
    TIMES,
    GROUPS,
    st.lists(st.builds(range, st.integers(0, 6), st.integers(0, 9)), max_size=2).map(tuple),
    st.integers(0, 2),
    st.sampled_from(["", "[2]"]),
    sends_to=PEERS,
    receives_from=PEERS,
    is_on_gpu=st.booleans(),
    has_started=st.none() | st.booleans(),
)
STATES = st.builds(
    RankState,
    st.just(RunState.RUNNING) | st.sampled_from(RunState),
    st.sampled_from([Place("a.py:1"), Place("a.py:2")]),
    st.none() | WAITS,
    st.just(dict.fromkeys(Sign, 0)) | st.dictionaries(st.sampled_from(Sign), TIMES),
    st.dictionaries(GROUPS, st.integers(0, 2)),
    st.lists(GROUPS, max_size=1).map(tuple),
    calls=st.lists(st.builds(RecordedCall, OPS, GROUPS, st.integers(0, 2), st.just("")), max_size=1).map(tuple),
    recorder_variable=st.sampled_from(["", "V"]),
    timed_out_since=st.sampled_from([math.inf, math.inf, 0]),
    is_readable=st.booleans(),
)


@given(st.lists(STATES, min_size=1, max_size=5))
def test_whatever_members_claim_there_is_an_answer_in_words(claims):
    if found := graph.diagnose(seen := scene(*claims, now=100), 60):
        assert found.ranks[0] in seen.states and words.why(found, seen) and policy.rule_for(found, seen, 60)


@given(st.sets(st.integers(0, 40)))
def test_spans_hold_exactly_their_ranks(ranks):
    assert [one for span in as_spans(sorted(ranks)) for one in span] == sorted(ranks)


def test_the_manual_has_the_policy(request):
    times = {policy.AT_ONCE: "At once", policy.ON_TIME: "On time", policy.TENFOLD: "At tenfold", policy.NEVER: "Never"}
    head = "| What is seen | `Waiting:` | `Stalled:` | Killed |\n|---|---|---|---|\n"
    rows = [
        (rule.text, "On time" if rule.is_told and rule.alarm > 1 else "", times[rule.alarm], times[rule.kill])
        for rule in policy.RULES
    ]
    path = ROOT / "docs/diagnosis.md"
    before, _, rest = path.read_text().partition(head)
    text = before + head + "".join(f"| {' | '.join(row)} |\n" for row in rows) + rest[f"\n{rest}".index("\n\n") :]
    if request.config.getoption("--rewrite"):
        path.write_text(text)
    assert path.read_text() == text
