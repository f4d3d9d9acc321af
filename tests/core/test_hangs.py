"""The diagnosis on generated jobs. The transcripts tell its rules one by one."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tracker.core.stalls import wording
from tracker.core.stalls.diagnosis import diagnose
from tracker.core.stalls.facts import Doing, Observation, Wait
from worker._common.ranks import as_spans
from worker._probe.waits import SOME_COLLECTIVE


@given(st.data())
def test_the_one_rank_that_does_not_wait_is_found_through_any_chain_of_waits(data):
    order = data.draw(st.permutations(range(data.draw(st.integers(2, 12)))))
    seen = {order[0]: Observation(Doing.OUTSIDE, 0, is_sampled=True)}
    for index, rank in enumerate(order[1:], 1):
        other = order[data.draw(st.integers(0, index - 1))]
        pair = Wait("all_reduce", f"group {rank}", tuple(as_spans(sorted([rank, other]))))
        seen[rank] = Observation(
            Doing.WAITING, 0, data.draw(st.sampled_from([pair, Wait("recv", receives_from=(other,))]))
        )
    assert diagnose(seen, len(order), 60, 60).ranks == [order[0]]
    assert diagnose(seen, len(order), 59, 60) is None


def test_a_rank_that_began_to_wait_a_moment_later_is_listed_with_the_others():
    wait = Wait("all_reduce", "world")
    seen = {rank: Observation(Doing.WAITING, since, wait) for rank, since in ((0, 0), (1, 0.5), (3, 0))}
    found = diagnose({**seen, 2: Observation(Doing.OUTSIDE, 0, is_sampled=True)}, 4, 60, 60)
    assert (found.ranks, sorted(found.others)) == ([2], [0, 1, 3])


def test_a_stop_that_is_noticed_late_is_still_the_explanation():
    stands = {"standing_since": 2, "in_place_since": 0, "is_sampled": True, "is_idle": True}
    seen = {rank: Observation(Doing.OUTSIDE, 0, where="a.py:8", **stands) for rank in (0, 1)}
    seen[2] = Observation(Doing.STOPPED, 1, where="a.py:4", **stands)
    assert wording.why(diagnose(seen, 3, 60, 60), seen) == "it is stopped by a signal"


def test_the_root_of_a_gather_is_not_blamed_for_waiting_on_a_line_of_its_own():
    seen = {
        rank: Observation(Doing.OUTSIDE, 0, where=where, standing_since=0, is_sampled=True)
        for rank, where in enumerate(["root", "leaf", "load", "leaf"])
    }
    found = diagnose(seen, 4, 60, 60)
    assert (found.ranks, found.is_tie) == ([0, 2], True)
    assert wording.why(found, seen) == (
        "one of them is probably at fault: rank 0 stays at root; rank 2 stays at load; ranks 1, 3 stay at leaf"
    )


@pytest.mark.parametrize("size", [3, 4])
def test_a_spinning_rank_that_is_starved_of_cpu_waits_with_the_others_on_its_line(size):
    def rank(where, is_idle):
        return Observation(Doing.OUTSIDE, 0, where=where, in_place_since=0, is_idle=is_idle, is_sampled=True)

    ranks = [rank("sleep", True), rank("allreduce", True), *[rank("allreduce", False)] * (size - 2)]
    assert diagnose(dict(enumerate(ranks)), size, 60, 60).ranks == [0]


def test_a_guess_is_held_back_while_a_proof_is_about_to_be_due():
    stands = {"in_place_since": 0, "is_sampled": True, "is_idle": True}
    seen = {rank: Observation(Doing.WAITING, 1, Wait("update"), where="a.py:8", **stands) for rank in (0, 1)}
    seen[2] = Observation(Doing.OUTSIDE, 0, where="a.py:4", **stands)
    assert diagnose(seen, 3, 60, 60) is None
    assert (diagnose(seen, 3, 61, 60).ranks, diagnose(seen, 3, 61, 60).is_certain) == ([2], True)


def test_a_wait_whose_entry_is_unread_closes_no_cycle():
    ring = [Wait("batch", sends_to=((rank + 1) % 3,), receives_from=((rank - 1) % 3,)) for rank in range(3)]
    ring[1] = Wait(SOME_COLLECTIVE, is_on_gpu=True)
    found = diagnose({rank: Observation(Doing.WAITING, 0, wait) for rank, wait in enumerate(ring)}, 3, 60, 60)
    assert (found.ranks, found.others) == ([], [0, 1, 2])


PEERS = st.lists(st.integers(0, 6), max_size=2).map(tuple)
WAITS = st.builds(
    Wait,
    st.sampled_from(["all_reduce", "send", "recv"]),
    st.sampled_from(["", "a", "b"]),
    st.lists(st.builds(range, st.integers(0, 6), st.integers(0, 9)), max_size=2).map(tuple),
    st.integers(0, 2),
    sends_to=PEERS,
    receives_from=PEERS,
    is_on_gpu=st.booleans(),
    has_started=st.none() | st.booleans(),
)
TIMES = st.sampled_from([0, 99])
OBSERVATIONS = st.builds(
    Observation,
    st.just(Doing.WAITING) | st.sampled_from(Doing),
    TIMES,
    WAITS,
    standing_since=TIMES,
    is_sampled=st.booleans(),
    in_place_since=TIMES,
    is_idle=st.booleans(),
    has_advanced=st.booleans(),
    where=st.sampled_from(["a.py:1", "a.py:2"]),
)


@given(st.lists(OBSERVATIONS, min_size=1, max_size=5))
def test_whatever_members_claim_there_is_an_answer_in_words(claims):
    seen = dict(enumerate(claims))
    if found := diagnose(seen, len(seen), 100, 60):
        assert set(found.ranks or found.others) & seen.keys() and wording.why(found, seen)


@given(st.sets(st.integers(0, 40)))
def test_spans_hold_exactly_their_ranks(ranks):
    assert [rank for span in as_spans(sorted(ranks)) for rank in span] == sorted(ranks)
