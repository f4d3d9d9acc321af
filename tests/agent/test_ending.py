"""The launcher's decisions about ending, with a fake clock."""

import dataclasses
import signal

import pytest

from tracker.agent.ending import Ending, Phase
from tracker.agent.ending_events import (
    AskGrace,
    AskScheduler,
    Counted,
    Depart,
    Exited,
    Freeze,
    GotSignal,
    Heard,
    Kill,
    KillSeats,
    LetGo,
    Report,
    Say,
    SchedulerKills,
    StopTracker,
    Suspended,
    Tell,
    Terminate,
    Terms,
    Thaw,
)
from tracker.agent.system.clock import Clock
from tracker.signals import is_echo
from tracker.telling.describe import describe
from tracker_proto.v1 import tracker_pb2 as pb

TERM, INT = signal.SIGTERM, signal.SIGINT
FINISHED = pb.Down(finished=pb.Empty())
FAILED = pb.Down(failure=pb.Failure(rank=0, cause="elsewhere"))
RESTARTING = pb.Down(failure=pb.Failure(rank=0, cause="elsewhere", restarting=True))


class Launcher:
    """Has ranks 4 and 5, and a grace of 10 s."""

    def __init__(self, **terms):
        self.ending, self.now, self.heard = Ending(Terms(range(4, 6), **{"grace": 10, **terms})), 0, Heard()
        self.actions = []

    def get(self, event):
        self.actions += self.ending.handle(event, self.now)
        return self

    def hear(self, **news):
        self.heard = dataclasses.replace(self.heard, **news)
        return self.get(self.heard)

    def wait(self, seconds):
        for _ in range(round(4 * seconds)):
            self.now += 0.25
            self.hear()
        return self

    def exit(self, *statuses):
        for seat, status in enumerate(statuses):
            self.get(Exited(seat, pb.Exit(status=status, cause="failed" * bool(status))))
        return self.left(*range(len(statuses), 2))

    def left(self, *seats):
        return self.get(Counted(set(seats), set(seats)))

    def did(self, kind):
        return [action for action in self.actions if isinstance(action, kind)]

    @property
    def said(self):
        said = (describe(one.notice, 0) if isinstance(one, Tell) else one for one in self.did(Say | Tell))
        return "\n".join(words.text for words in said)

    @property
    def phase(self):
        return self.ending.phase


def test_a_launcher_whose_children_have_finished_waits_for_the_job():
    launcher = Launcher().exit(0, 0).wait(60)
    assert launcher.said == "this machine's processes have ended; waiting for the rest of the job"
    assert launcher.hear(outcome=FINISHED).phase is Phase.OVER
    assert (launcher.ending.rejoins, launcher.ending.exit_status) == (False, 0)


@pytest.mark.parametrize(("rank", "status", "expected"), [(4, 7, 7), (4, -9, 137), (0, 7, 1)])
def test_only_the_culprits_launcher_exits_with_its_status(rank, status, expected):
    launcher = Launcher().exit(status).hear(outcome=pb.Down(failure=pb.Failure(rank=rank, cause="x"))).left()
    assert (launcher.phase, launcher.ending.exit_status) == (Phase.OVER, expected)


def test_sigterm_comes_first_and_sigkill_after_the_grace():
    launcher = Launcher().hear(outcome=FAILED).wait(9.75)
    assert (launcher.did(Terminate), launcher.did(AskGrace), launcher.did(Kill)) == ([Terminate(TERM)], [], [])
    assert launcher.said == "giving 2 workers 10 s to end; Ctrl-C kills at once"
    assert launcher.wait(0.25).did(Kill)


def test_the_next_generation_waits_until_the_killed_are_gone_but_not_for_ever():
    launcher = Launcher().hear(outcome=RESTARTING, grace=False).left(1).wait(29)
    assert launcher.phase is Phase.KILLING
    assert launcher.wait(1).ending.rejoins and launcher.phase is Phase.OVER
    assert "a process of rank 5 outlives SIGKILL" in launcher.said


def test_exits_that_the_launcher_has_caused_are_no_failures():
    assert not Launcher().hear(outcome=FAILED).exit(-15, 1).did(Report)


def test_a_planned_end_tells_who_was_in_time():
    launcher = Launcher().hear(wind_down="asked").hear(grace=True).left(1).wait(10).left().hear(outcome=RESTARTING)
    assert [(one.seat, bool(one.report.cause)) for one in launcher.did(Report)] == [(0, False), (1, True)]
    assert launcher.said.endswith("rank 4 ended in time; rank 5 did not end within the 10 s of --grace")


def test_a_rank_that_has_ended_is_in_time_whatever_its_helpers_do():
    launcher = Launcher().get(GotSignal(TERM)).get(Counted(set(), {0, 1})).wait(10).left()
    assert launcher.did(Kill) and launcher.said.endswith("ranks 4-5 ended in time")


def test_a_signal_is_told_to_the_tracker_before_any_child_gets_it():
    depart, terminate = Launcher().get(GotSignal(INT)).actions
    assert (depart.report.kind, terminate) == (pb.KIND_PREEMPTED, Terminate(INT))
    assert Launcher(owns_tracker=True).get(GotSignal(TERM)).actions[0] == StopTracker("by SIGTERM")


def test_a_launcher_that_was_told_to_go_stays_only_to_host_the_tracker():
    assert Launcher().get(GotSignal(TERM)).left().phase is Phase.OVER
    host = Launcher(owns_tracker=True).hear(is_hosted=True).get(GotSignal(TERM)).left().wait(5)
    assert host.phase is Phase.WAITING
    assert host.hear(outcome=RESTARTING).phase is Phase.OVER and not host.ending.rejoins


@pytest.mark.parametrize("number", [TERM, INT])
def test_a_signal_that_every_launcher_gets_cuts_no_planned_end_short(number):
    launcher = Launcher().hear(wind_down="asked").hear(grace=True).get(GotSignal(number)).wait(9)
    assert launcher.did(Depart) and not launcher.did(Kill)


@pytest.mark.parametrize(("number", "kills"), [(TERM, False), (INT, True)])
def test_after_a_failure_only_ctrl_c_kills_at_once(number, kills):
    assert bool(Launcher().hear(outcome=FAILED).get(GotSignal(number)).did(Kill)) == kills


def test_a_second_signal_cuts_the_grace_short_and_the_message_says_so():
    launcher = Launcher().get(GotSignal(INT)).left(1).wait(1).get(GotSignal(INT)).left()
    assert launcher.said.endswith("rank 4 ended in time; rank 5 was killed, because SIGINT cut the grace short")


@pytest.mark.parametrize(
    ("number", "gap", "is_under_slurm", "expected"),
    [
        (TERM, 0.001, False, True),
        (TERM, 1, False, True),
        (TERM, 5, False, False),
        (TERM, 25, True, True),
        (INT, 0.001, False, True),
        (INT, 0.2, True, False),
        (signal.SIGHUP, 5, False, True),
    ],
)
def test_which_signals_are_echoes(number, gap, is_under_slurm, expected):
    assert is_echo(number, gap, is_under_slurm) == expected


@pytest.mark.parametrize("news", [{"wind_down": "asked"}, {"outcome": RESTARTING}])
class TestBeforeALaterGeneration:
    def test_children_save_only_once_the_tracker_agrees(self, news):
        launcher = Launcher().hear(**news).wait(4)
        assert launcher.did(AskGrace) and not launcher.did(Terminate)
        assert launcher.hear(grace=True).did(Terminate)

    @pytest.mark.parametrize("answer", [False, None])
    def test_otherwise_they_are_killed(self, news, answer):
        launcher = Launcher().hear(**news).hear(grace=answer).wait(5)
        assert launcher.did(Kill) and not launcher.did(Terminate)
        assert "killed this machine's processes at once" in launcher.said

    def test_an_answer_that_came_during_a_suspension_is_too_old(self, news):
        launcher = Launcher().hear(**news).get(Suspended(60)).hear(grace=True)
        assert launcher.did(Kill) and not launcher.did(Terminate)

    def test_a_suspension_uses_up_the_grace(self, news):
        launcher = Launcher().hear(**news).hear(grace=True).get(Suspended(7)).wait(2.75)
        assert not launcher.did(Kill) and launcher.wait(0.25).did(Kill)

    def test_unless_the_tracker_was_suspended_too(self, news):
        launcher = Launcher(owns_tracker=True).hear(is_hosted=True, **news).hear(grace=True).get(Suspended(3600))
        assert not launcher.wait(9).did(Kill)


def test_children_save_if_the_tracker_dies_just_after_it_has_asked_them_to():
    launcher = Launcher().hear(wind_down="asked").hear(is_down=True).wait(9)
    assert launcher.did(Terminate) and not launcher.did(Kill)


def test_after_a_suspension_they_wait_for_that_tracker_to_return():
    launcher = Launcher().get(Suspended(60)).hear(wind_down="asked", is_down=True).wait(30)
    assert launcher.phase is Phase.ASKING
    assert launcher.hear(is_down=False, grace=True).phase is Phase.SAVING


def test_a_launcher_that_is_cut_off_in_a_planned_end_rejoins_when_the_link_heals():
    launcher = Launcher().hear(wind_down="asked").hear(grace=True).wait(3).left().hear(lost="Lost").wait(50)
    assert launcher.phase is Phase.WAITING and "waiting up to 60 s for the tracker" in launcher.said
    assert launcher.hear(lost="", outcome=RESTARTING).ending.rejoins


def test_if_it_never_heals_the_launcher_fails_and_says_why():
    launcher = Launcher().hear(wind_down="asked").hear(grace=True).left().hear(lost="Lost the tracker").wait(60)
    assert (launcher.phase, launcher.ending.exit_status) == (Phase.OVER, 1)
    assert "leaving without the job's outcome. Lost the tracker" in launcher.said


def test_children_go_on_without_a_tracker_and_their_status_is_the_launchers():
    launcher = Launcher(may_form_again=True).hear(lost="Lost", is_down=True, may_be_given_up=True).wait(600)
    assert launcher.said == "Lost. This machine's processes go on."
    assert (launcher.exit(0, 0).phase, launcher.ending.exit_status) == (Phase.OVER, 0)


@pytest.mark.parametrize(("is_down", "action", "phase"), [(True, Terminate, Phase.OVER), (False, Kill, Phase.WAITING)])
def test_without_a_tracker_one_failure_ends_the_rest(is_down, action, phase):
    launcher = Launcher(may_form_again=True).hear(lost="Lost", is_down=is_down).exit(7)
    assert [type(one) for one in launcher.did(Terminate | Kill)] == [action]
    assert "one of them has failed" in launcher.said
    assert (launcher.left().phase, launcher.ending.exit_status) == (phase, 7)


def test_on_lost_tracker_kill_kills_waits_and_rejoins():
    launcher = Launcher(on_lost_tracker="kill", may_form_again=True).hear(may_be_given_up=True, lost="Lost")
    assert launcher.did(Kill) and [one.report.kind for one in launcher.did(Report)] == [pb.KIND_SILENCE] * 2
    assert launcher.left().wait(30).hear(lost="", outcome=RESTARTING).ending.rejoins


CUT_OFF = {"may_be_given_up": True, "lost": "Lost"}


def cut_off(**terms):
    return Launcher(**{"on_lost_tracker": "auto", "may_form_again": True, **terms}).hear(**CUT_OFF)


def test_ranks_that_could_be_replaced_are_frozen_until_the_tracker_says_that_they_are_not():
    launcher = cut_off().wait(100).hear(may_be_given_up=False, lost="")
    assert launcher.did(Freeze) and not launcher.did(Thaw | Kill)
    assert launcher.hear(is_confirmed=True).did(Thaw) and launcher.phase is Phase.RUNNING


def test_ranks_that_could_not_be_replaced_go_on():
    assert cut_off(may_form_again=False).wait(600).phase is Phase.RUNNING


@pytest.mark.parametrize(("is_durable", "phase"), [(False, Phase.RUNNING), (True, Phase.FROZEN)])
def test_so_do_those_whose_tracker_is_dead_for_good(is_durable, phase):
    launcher = Launcher(on_lost_tracker="auto", may_form_again=True, is_durable=is_durable)
    assert launcher.hear(is_down=True, **CUT_OFF).phase is phase


def test_a_port_that_is_found_closed_after_a_suspension_proves_nothing():
    launcher = Launcher(on_lost_tracker="auto", may_form_again=True).get(Suspended(60))
    assert launcher.hear(is_down=True, is_closed=True, **CUT_OFF).did(Kill)


@pytest.mark.parametrize(
    "then",
    [
        lambda launcher: launcher.hear(is_down=True, is_closed=True),
        lambda launcher: launcher.hear(lost="", outcome=RESTARTING).hear(grace=False),
        lambda launcher: launcher.hear(lost="", outcome=FINISHED).hear(is_down=True, is_closed=True),
        lambda launcher: launcher.get(GotSignal(TERM)),
        lambda launcher: launcher.wait(600),
    ],
    ids=["the job has ended meanwhile", "it has gone on", "it has finished", "a signal", "nothing"],
)
def test_frozen_ranks_never_run_again_without_the_trackers_word(then):
    launcher = then(cut_off())
    assert launcher.did(Kill) and not launcher.did(Thaw | Terminate)


@pytest.mark.parametrize("news", [{"outcome": FINISHED}, {"lost": "Lost", "is_down": True}])
def test_what_finished_ranks_leave_running_is_let_go(news):
    launcher = Launcher().exit(0, 0).get(Counted(set(), {0})).hear(**news).wait(0.5)
    assert launcher.did(LetGo) and not launcher.did(Terminate | Kill)
    assert (launcher.phase, launcher.ending.exit_status) == (Phase.OVER, 0)


def test_but_not_if_the_job_fails_elsewhere():
    launcher = Launcher().exit(0, 0).get(Counted(set(), {0})).hear(outcome=FAILED)
    assert launcher.did(Terminate) and not launcher.did(LetGo)


@pytest.mark.parametrize(
    ("news", "killed"),
    [({"outcome": FAILED}, [{0}]), ({"outcome": RESTARTING}, [{0}]), ({"wind_down": "asked"}, [])],
    ids=["a failure", "a restart", "a planned end"],
)
def test_after_a_failure_a_lifeless_rank_gets_only_ten_seconds_of_the_grace(news, killed):
    launcher = Launcher(grace=30).hear(**news).hear(grace=True).get(Counted({0, 1}, {0, 1}, {0: 99, 1: 9}))
    assert not launcher.wait(9.75).did(KillSeats)
    assert [action.seats for action in launcher.wait(19).did(KillSeats)] == killed
    assert not launcher.did(Kill)


@pytest.mark.parametrize(
    "end",
    [
        lambda launcher: launcher.get(GotSignal(TERM)),
        lambda launcher: launcher.hear(wind_down="asked", wind_down_ends_job=True).hear(grace=True),
    ],
)
def test_a_scheduler_that_ends_the_job_keeps_the_time_itself(end):
    launcher = end(Launcher())
    assert launcher.did(AskScheduler) and not launcher.get(SchedulerKills()).wait(600).did(Kill)
    assert launcher.hear(outcome=RESTARTING).did(Kill)


def test_it_is_not_asked_where_a_generation_follows():
    assert not Launcher().hear(wind_down="asked").hear(grace=True).did(AskScheduler)


def test_the_clock_leaves_out_a_suspension_and_nothing_else():
    clock = Clock(iter([0, 0.25, 1, 61, 61.25]).__next__)
    assert ([clock.now() for _ in range(4)], clock.suspended_seconds) == ([0.25, 1, 1.25, 1.5], 59.75)


def test_the_clock_knows_for_a_moment_how_long_the_launcher_was_held_up():
    clock = Clock(iter([0, 0.25, 1, 1.25, 4, 4.25, 4.5]).__next__)
    assert [clock.held_for() for _ in range(6)] == [0, 0.75, 1, 2.75, 3, 0]
