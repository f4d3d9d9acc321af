import math

import pytest

from support.simulated_world import World
from support.simulation import simulate
from tracker.agent import ending
from tracker.agent.proxy import session
from tracker.core import lifecycle
from tracker.core.blame import ordering, suspects
from tracker.core.checks import network
from tracker.core.forming import lobby, preflight, preparing, quorum, ranks
from tracker.core.group import collectives
from tracker.core.healing import fences
from tracker.core.model import member
from worker._client import requests
from worker._client.session import Session


@pytest.mark.parametrize("first", range(0, 2000, 500))
def test_every_schedule_keeps_the_invariants(first):
    endings = {simulate(seed) for seed in range(first, first + 500)}
    assert endings == {"finished", "failure", "join_timeout"}


def test_a_member_whose_stream_is_reset_as_it_is_asked_does_not_count_as_silent():
    assert simulate(16441) == "finished"


def test_a_seed_replays_the_same_story(capsys):
    stories = []
    for _ in range(2):
        World(8, verbose=True).run()
        stories.append(capsys.readouterr().out)
    assert "tracker does" in stories[0]
    assert stories[0] == stories[1]


# Where the search for a rare schedule begins. It goes on from there if a change to the simulator has moved it.
FIRST_SEEDS = {
    "the_journal_forgets_answers": 637,
    "a_refusal_unseats_the_holder": 341,
    "a_launcher_without_an_outcome_exits_0": 713,
    "a_launcher_lets_its_children_save_unasked": 196,
    "a_silent_launcher_counts_as_unreachable": 58,
    "a_launcher_takes_no_notice_of_its_suspension": 2555,
    "a_launcher_that_is_cut_off_freezes_nothing": 748,
    "nobody_waits_for_checks": 261,
    "reports_are_dated_by_their_arrival": 1249,
}


def search(patch, plant, symptom, **mode):
    plant(patch)
    first = FIRST_SEEDS.get(plant.__name__, 0)
    with pytest.raises(AssertionError, match=symptom):
        for seed in range(first, first + 4000):
            simulate(seed, **mode)


def after(patch, owner, name, change):
    original = getattr(owner, name)

    def changed(*arguments):
        result = original(*arguments)
        change(result, *arguments)
        return result

    patch.setattr(owner, name, changed)


def two_members_share_a_rank(patch):
    after(patch, ranks, "assign", lambda placed, *_: placed and placed.update({list(placed)[-1]: 0}))


def the_journal_forgets_answers(patch):
    after(patch, member.Member, "decode", lambda member, data: member.answers.clear())


def the_journal_forgets_rounds(patch):
    after(patch, collectives.Rounds, "_arrive", lambda _, self, *rest: self._context.erase(collectives.KEY))


def blame_goes_to_the_latest(patch):
    patch.setattr(ordering, "first_of", lambda some: max(some, key=lambda suspect: suspect.at))


def a_drop_is_waited_for_for_ever(patch):
    patch.setattr(suspects.Suspects, "expect_back", lambda *arguments, **more: None)


def any_collective_passes_for_a_retry(patch):
    patch.setattr(requests, "_is_retry", lambda enter, earlier: True)


def the_caller_leaves_its_deadline_to_the_tracker(patch):
    patch.setattr(requests.Requests, "tick", lambda self, now: setattr(self, "due", math.inf))


def reports_are_dated_by_their_arrival(patch):
    patch.setattr(ordering, "date_of", lambda report, context: context.now)


def a_refusal_unseats_the_holder(patch):
    def unseat(_, self, member, refusal):
        if self.forming and (holder := self.seating.by_task.get(member.join.task_id)):
            self.withdraw(holder)

    after(patch, lobby.Lobby, "refuse", unseat)


def an_agent_repeats_nothing_after_a_drop(patch):
    patch.setattr(session.ProxySession, "_welcomed", Session._welcomed)


def an_agent_waits_for_all_its_children(patch):
    patch.setattr(session.ProxySession, "flush", lambda self, now: setattr(self, "flush_at", math.inf) or self._take())


@pytest.mark.parametrize(
    ("plant", "symptom"),
    [
        (an_agent_repeats_nothing_after_a_drop, "did not end"),
        (an_agent_waits_for_all_its_children, "did not end|did not finish"),
        (two_members_share_a_rank, "given twice|wrong size"),
        (the_journal_forgets_answers, "counted twice"),
        (the_journal_forgets_rounds, "out of step|did not end"),
        (blame_goes_to_the_latest, "innocent"),
        (a_drop_is_waited_for_for_ever, "did not end|innocent"),
        (any_collective_passes_for_a_retry, "another round's values"),
        (the_caller_leaves_its_deadline_to_the_tracker, "outlasted its timeout"),
        (reports_are_dated_by_their_arrival, "innocent"),
        (a_refusal_unseats_the_holder, "refusal changed"),
    ],
)
def test_a_planted_bug_is_caught(monkeypatch, plant, symptom):
    search(monkeypatch, plant, symptom)


def test_every_healing_schedule_finishes():
    seen = set().union(*(simulate(seed, healing=True) for seed in (*range(100), 167)))
    assert seen >= {
        "growth",
        "struck out",
        "Excluded",
        "Readmitted",
        "WoundDown",
        "Blamed",
        "Stalled",
        "hang",
        "checks",
    }
    assert seen >= {phase.name for phase in ending.Phase}


def no_fence_holds(patch):
    patch.setattr(fences.Fences, "__bool__", lambda self: False)


def an_operators_wish_spends_a_restart(patch):
    after(
        patch,
        lifecycle.Lifecycle,
        "_plan_end",
        lambda _, self, *why: setattr(self.history, "restarts", self.generation + 1),
    )


def a_launcher_lets_its_children_save_unasked(patch):
    patch.setattr(ending.Ending, "_ask", ending.Ending._save)
    patch.setitem(ending.TRANSITIONS, ending.Phase.FROZEN, tuple(ending.Phase))


def a_launcher_takes_no_notice_of_its_suspension(patch):
    patch.setattr(ending.Ending, "_hear_suspension", lambda self, seconds: None)


def a_launcher_that_is_cut_off_freezes_nothing(patch):
    patch.setattr(ending.Ending, "_must_freeze", False)


def a_launcher_without_an_outcome_exits_0(patch):
    patch.setattr(ending.Ending, "exit_status", property(lambda self: int(self._tracker.outcome is not None)))


def nobody_waits_for_checks(patch):
    patch.setattr(preparing.Preparing, "add", lambda self, launcher, seconds: None)


def a_pause_never_ends(patch):
    patch.setattr(quorum.Quorum, "stop_backing_off", lambda self: None)


@pytest.mark.parametrize(
    ("plant", "symptom"),
    [
        (no_fence_holds, "stale generation saved"),
        (a_launcher_lets_its_children_save_unasked, "stale generation saved"),
        (a_launcher_takes_no_notice_of_its_suspension, "stale generation saved"),
        (a_launcher_that_is_cut_off_freezes_nothing, "could still write"),
        (a_launcher_without_an_outcome_exits_0, "exited 0 in mid-job"),
        (nobody_waits_for_checks, "running its checks"),
        (an_operators_wish_spends_a_restart, "spent without a failure"),
        (a_pause_never_ends, "did not end"),
    ],
)
def test_a_planted_bug_in_healing_is_caught(monkeypatch, plant, symptom):
    search(monkeypatch, plant, symptom, healing=True)


def test_every_schedule_with_checks_finishes_and_raises_no_false_alarm():
    assert set().union(*(simulate(seed, checks=True) for seed in range(40))) >= {"network", "mismatch", "Restarting"}


def a_silent_launcher_counts_as_unreachable(patch):
    def take_answers(self):
        for source, targets in self._targets.items():
            misses = self._answers.get(self._hosts[source].id, network.Dialled()).misses
            for target in targets:
                self._take(source, target, {miss.endpoint: miss.outcome for miss in misses if miss.peer == target})

    patch.setattr(network.NetworkCheck, "_take_answers", take_answers)


def a_check_holds_the_group_for_ever(patch):
    patch.setattr(preflight.Preflight, "release", lambda self: None)


@pytest.mark.parametrize(
    ("plant", "symptom"),
    [
        (a_silent_launcher_counts_as_unreachable, "false alarm|good host"),
        (a_check_holds_the_group_for_ever, "did not end|did not finish"),
    ],
)
def test_a_planted_bug_in_the_checks_is_caught(monkeypatch, plant, symptom):
    search(monkeypatch, plant, symptom, checks=True)
