"""How one generation ends on this machine: whether the children save or are killed, and whether the launcher waits.

It has no I/O and no clock. The supervisor gives it events and performs its actions, and so does the simulator.

One rule shapes it: an old generation must never save over a new one. What the launcher reads from the tracker may be
old, as after a cut link or a freeze. So where the group forms again, the children may save only on a fresh answer from
the tracker, which then holds the next group back for the length of the grace. For the same reason, a launcher that is
cut off freezes its children before the tracker would form a group without them.
"""

import enum
import math
import signal
from collections.abc import Callable
from collections.abc import Set as AbstractSet

from tracker.agent import ending_events as events
from tracker.core.model.notices import WindingDown, WoundDown
from tracker_proto.v1 import tracker_pb2 as pb
from worker._common.ranks import name_ranks
from worker._common.text import count

_ANSWER_SECONDS = 5.0
_PROMPT_SECONDS = 0.5  # A shorter wait for the children is not worth a word.
_QUIET_SECONDS = 10.0  # Nor is a shorter one for the other machines.
_LIFELESS_SECONDS = 10.0  # After a failure, a rank that hangs would only delay the restart.
_FLUSH_SECONDS = 0.5  # For a helper such as `tee` to pass on a finished rank's last output.
_DYING_SECONDS = 30.0  # A killed process may take this long to give its GPU back.


class Phase(enum.Enum):
    RUNNING = "The children work, or have ended by themselves while the job goes on"
    FROZEN = "The children have got SIGSTOP, because the tracker is out of reach and may form a group without them"
    FINISHING = "The ranks have finished, and what they have left running has a moment before it is let go"
    ASKING = "The launcher has asked the tracker whether the children may still save"
    SAVING = "The children have got their signal, and have the grace to end"
    KILLING = "The children have got SIGKILL, and are not gone yet"
    WAITING = "No child is left to end, and the launcher waits for the generation's outcome"
    OVER = "The launcher joins the next generation, or exits"


TRANSITIONS = {
    Phase.RUNNING: (Phase.FROZEN, Phase.FINISHING, Phase.ASKING, Phase.SAVING, Phase.KILLING),
    Phase.FROZEN: (Phase.RUNNING, Phase.ASKING, Phase.KILLING),
    Phase.FINISHING: (Phase.WAITING,),
    Phase.ASKING: (Phase.SAVING, Phase.KILLING),
    Phase.SAVING: (Phase.KILLING, Phase.WAITING),
    Phase.KILLING: (Phase.WAITING,),
    Phase.WAITING: (Phase.OVER,),
    Phase.OVER: (),
}


class Ending:
    def __init__(self, terms: events.Terms) -> None:
        self.phase = Phase.RUNNING
        self._terms = terms
        self._seats = range(len(terms.ranks))
        self._tracker = events.Heard()
        self._children = events.Counted(set(self._seats), set(self._seats))
        self._signals: list[int] = []
        self._statuses: dict[int, int] = {}  # By seat, in order of exit, for those that have ended by themselves.
        self._now = 0.0
        self._entered_at = self._deadline = math.inf  # Both are of the present phase.
        self._idle_since = math.inf
        self._may_have_missed_news = self._next_generation_waits = self._scheduler_kills = False
        self._suspended_while_asking = 0.0
        self._untold: set[int] = set()  # The seats of a planned end that the tracker has yet to hear of.
        self._in_time: list[int] = []
        self._late: list[int] = []
        self._lifeless: set[int] = set()
        self._cut_short_by = 0
        self._said: set[str] = set()
        self._has_told_outcome = False
        self._actions: list[events.Action] = []

    @property
    def rejoins(self) -> bool:
        outcome = self._tracker.outcome
        return outcome is not None and outcome.failure.restarting and not self._signals

    @property
    def exit_status(self) -> int:
        """For a launcher that does not rejoin."""
        outcome, ranks = self._tracker.outcome, self._terms.ranks
        if outcome is None:  # Only the children can tell, and only those that were left to end by themselves.
            status = next(filter(None, self._statuses.values()), 0 if self._have_all_exited else 1)
        elif outcome.HasField("failure") and not outcome.failure.no_culprit and outcome.failure.rank in ranks:
            status = self._statuses.get(outcome.failure.rank - ranks.start) or outcome.failure.status or 1
        else:
            status = 0 if outcome.HasField("finished") else 1
        return 128 - status if status < 0 else status

    def handle(self, event: events.Event, now: float) -> list[events.Action]:
        """Time passes only with events, so a `Heard` must come a few times a second, even with no news."""
        self._now = now
        match event:
            case events.Heard():
                self._tracker = event
            case events.Counted():
                self._children = event
            case events.GotSignal(number):
                self._hear_signal(signal.Signals(number))
            # In any other phase, an exit is our own doing.
            case events.Exited(seat, report, age) if self.phase in (Phase.RUNNING, Phase.FROZEN):
                self._statuses[seat] = report.status
                self._actions.append(events.Report(seat, report, age))
            case events.SchedulerKills() if self.phase is Phase.SAVING:
                self._scheduler_kills = True
                self._said.add("grace")
                self._say_once("Slurm is ending the job, so the ranks have all the time that it grants")
            case events.Suspended(seconds):
                self._hear_suspension(seconds)
                return []  # What was heard before it is too old to act on.
        before = None
        while self.phase is not before:
            before = self.phase
            _STEPS[before](self)
        actions, self._actions = self._actions, []
        return actions

    def _hear_signal(self, number: signal.Signals) -> None:
        self._signals.append(number)
        # After a failure, Ctrl-C means "hurry". In a planned end, it may be the same one that began it elsewhere.
        is_impatient = number in (signal.SIGINT, signal.SIGQUIT) and self.phase is Phase.SAVING and not self._is_planned
        if len(self._signals) > 1 or is_impatient:
            self._cut_short_by = number
        if len(self._signals) > 1:
            return
        if self._terms.owns_tracker:
            self._actions.append(events.StopTracker(f"by {number.name}"))
            return
        cause = f"its launcher got {number.name}"
        self._actions.append(events.Depart(pb.Exit(cause=cause, status=-number, kind=pb.KIND_PREEMPTED)))

    def _hear_suspension(self, seconds: float) -> None:
        """A tracker elsewhere has gone on meanwhile, and the time for which it holds the next group back has run."""
        if self._tracker.is_hosted and self._terms.owns_tracker:
            return
        self._may_have_missed_news = True
        if self.phase is Phase.ASKING:
            self._suspended_while_asking += seconds
        elif self.phase is Phase.SAVING and self._next_generation_waits:
            self._deadline -= seconds

    # ---- One step for each phase ----

    def _run(self) -> None:
        tracker = self._tracker
        if self._signals:
            self._untold = set(self._unfinished)
            self._save(self._signals[0])
        elif outcome := tracker.outcome:
            self._tell_outcome()
            if outcome.failure.restarting or outcome.failure.generation > self._terms.generation:
                self._ask()
            elif outcome.HasField("finished") and self._terms.is_sidecar and not self._have_all_exited:
                self._say_once("ending this launcher's sidecars, because the ranks that they serve have finished")
                self._save()
            elif outcome.HasField("finished"):
                self._become(Phase.FINISHING, _FLUSH_SECONDS)
            elif self._must_not_save:
                self._kill()
            else:
                self._save()
        elif tracker.wind_down:
            self._actions.append(events.Tell(WindingDown(tracker.wind_down)))
            self._untold = set(self._unfinished)
            self._ask()
        elif self._must_keep_promise:
            self._give_up("the tracker is lost, and because of --on-lost-tracker kill")
        elif self._must_freeze:
            self._freeze()
        elif tracker.lost:
            self._run_without_tracker()
        elif self._have_all_exited:
            self._idle_since = min(self._idle_since, self._now)
            if self._now - self._idle_since >= _QUIET_SECONDS:
                self._say_once("this machine's processes have ended; waiting for the rest of the job")

    def _run_without_tracker(self) -> None:
        if self._have_all_exited and not (self._has_failed or self._may_go_on_without_us):
            self._become(Phase.FINISHING, _FLUSH_SECONDS)
        elif self._have_all_exited:
            self._save()  # They may have left helpers behind.
        elif not self._has_failed:
            self._say_once(f"{self._tracker.lost}. This machine's processes go on.")
        elif self._may_go_on_without_us:
            self._kill_at_once("the tracker is lost, and one of them has failed")
        else:
            self._say_once("ending this machine's processes, because the tracker is lost and one of them has failed")
            self._save()

    def _await_tracker(self) -> None:
        """A port that is closed by now proves nothing: the job may have gone on to its end meanwhile."""
        tracker = self._tracker
        if tracker.is_confirmed and not tracker.may_be_given_up:
            self._actions += [events.Thaw(), events.Say("the tracker is back, and this machine's processes go on")]
            self._may_have_missed_news = False
            self._become(Phase.RUNNING)
        elif tracker.outcome:
            self._tell_outcome()
            self._ask()
        elif self._signals or tracker.is_closed or self._now >= self._deadline or (tracker.lost and self._has_failed):
            self._give_up("the tracker has not come back")

    def _await_helpers(self) -> None:
        if not self._children.families or self._now >= self._deadline:
            self._actions.append(events.LetGo())
            self._become(Phase.WAITING)

    def _await_answer(self) -> None:
        tracker = self._tracker
        if tracker.grace and self._suspended_while_asking <= self._terms.grace:
            self._save(next_generation_waits=True)
        elif tracker.grace is not None or self._cut_short_by:
            self._kill_at_once("their generation is over")
        elif tracker.is_down and not self._may_have_missed_news:
            # It has died just after it spoke, so what it said is fresh, and no later generation exists.
            self._save(next_generation_waits=True)
        elif tracker.is_down and not (tracker.lost or tracker.is_closed):
            self._deadline = self._now + _ANSWER_SECONDS  # It has a journal, and will answer when it is back.
        elif tracker.is_closed or self._must_keep_promise or self._now >= self._deadline:
            self._kill_at_once("the tracker does not say whether they may")

    def _await_saves(self) -> None:
        self._tell_ends(self._untold - self._children.families)
        if not self._children.families:
            self._become(Phase.WAITING)
        elif self._next_generation_waits and self._tracker.grace is False:
            self._kill_at_once("their generation is over")
        elif (
            self._cut_short_by or self._must_not_save or (self._now >= self._deadline and not self._has_schedulers_time)
        ):
            self._kill()
        elif lifeless := self._newly_lifeless():
            self._lifeless |= lifeless
            ranks = name_ranks(self._terms.ranks[seat] for seat in lifeless)
            words = f"killed {ranks}, after {_LIFELESS_SECONDS:g} s of the grace with no sign of life"
            self._actions += [events.KillSeats(lifeless), events.Say(words)]
        elif self._children.ranks and self._now - self._entered_at >= _PROMPT_SECONDS and "grace" not in self._said:
            self._said.add("grace")
            keys = "Ctrl-C twice" if self._is_planned and not self._signals else "Ctrl-C"
            workers = count(len(self._children.ranks), "worker")
            self._actions.append(events.Say(f"giving {workers} {self._terms.grace:g} s to end; {keys} kills at once"))

    def _await_deaths(self) -> None:
        waited, left = self._now - self._entered_at, self._children.families
        if not left or (self._signals and waited >= _PROMPT_SECONDS):
            self._become(Phase.WAITING)
        elif waited >= _DYING_SECONDS:
            ranks = name_ranks(self._terms.ranks[seat] for seat in left)
            self._say_once(f"warning: a process of {ranks} outlives SIGKILL; it may be stuck in a driver or on a disk")
            self._become(Phase.WAITING)

    def _await_outcome(self) -> None:
        tracker, timeout = self._tracker, self._terms.reconnect_timeout
        # A launcher that has got a signal stays only to host the tracker, which other ranks need while they save.
        is_told_to_go = len(self._signals) > (1 if tracker.is_hosted else 0)
        if not (tracker.outcome or tracker.is_closed or is_told_to_go):
            if not tracker.lost:
                return
            if self._may_go_on_without_us:
                self._say_once(f"waiting up to {timeout:g} s for the tracker, to join its next generation")
                self._deadline = min(self._deadline, self._now + timeout)
                if self._now < self._deadline:
                    return
        self._become(Phase.OVER)
        self._tell_outcome()
        if tracker.lost and not self._signals:
            self._actions.append(events.Say(f"leaving without the job's outcome. {tracker.lost}"))
        if self._in_time or self._late:
            notice = WoundDown(self._in_time, self._late, self._terms.grace, self._cut_short_by)
            self._actions.append(events.Tell(notice))

    # ---- Transitions ----

    def _ask(self) -> None:
        self._actions.append(events.AskGrace())
        self._become(Phase.ASKING, _ANSWER_SECONDS)

    def _freeze(self) -> None:
        self._may_have_missed_news = True
        why = "the tracker is out of reach, and may form the group again without them"
        self._actions += [events.Freeze(), events.Say(f"froze this machine's processes, because {why}")]
        self._become(Phase.FROZEN, self._terms.frozen_timeout)

    def _give_up(self, why: str) -> None:
        if not self._has_failed:
            for seat in self._unfinished:
                report = pb.Exit(cause="its launcher lost the tracker, and killed it", status=1, kind=pb.KIND_SILENCE)
                self._actions.append(events.Report(seat, report))
        self._kill_at_once(why)

    def _save(self, number: int = signal.SIGTERM, *, next_generation_waits: bool = False) -> None:
        self._next_generation_waits = next_generation_waits
        self._actions.append(events.Terminate(number))
        if self._signals[:1] == [signal.SIGTERM] or self._tracker.wind_down_ends_job:
            self._actions.append(events.AskScheduler())
        self._become(Phase.SAVING, self._terms.grace - self._suspended_while_asking)

    def _kill_at_once(self, why: str) -> None:
        if self._children.ranks:
            harm = "so that they save nothing over a later generation"
            self._actions.append(events.Say(f"killed this machine's processes at once, {harm}: {why}"))
        self._kill()
        self._in_time, self._late = [], []  # They have had no grace to speak of.

    def _kill(self) -> None:
        self._actions.append(events.Kill())
        self._tell_ends(set(self._untold))
        self._become(Phase.KILLING)

    def _become(self, phase: Phase, seconds: float = math.inf) -> None:
        assert phase in TRANSITIONS[self.phase], f"a launcher went from {self.phase.name} to {phase.name}"
        self.phase, self._entered_at, self._deadline = phase, self._now, self._now + seconds

    # ---- What it tells ----

    def _tell_ends(self, seats: AbstractSet[int]) -> None:
        self._untold -= seats
        for seat in sorted(seats):
            is_late = seat in self._children.ranks
            (self._late if is_late else self._in_time).append(self._terms.ranks[seat])
            report = pb.Exit(cause="it had to be killed", cut_short_by=self._cut_short_by) if is_late else pb.Exit()
            report.was_asked = True
            self._actions.append(events.Report(seat, report))

    def _tell_outcome(self) -> None:
        if self._tracker.outcome and not self._has_told_outcome:
            self._has_told_outcome = True
            self._actions.append(events.TellOutcome(self._tracker.outcome))

    def _say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._actions.append(events.Say(text))

    # ---- What follows from the facts ----

    def _newly_lifeless(self) -> set[int]:
        outcome = self._tracker.outcome
        has_failed = outcome.HasField("failure") and not outcome.failure.is_planned if outcome else self._has_failed
        if not has_failed or self._is_planned or self._now - self._entered_at < _LIFELESS_SECONDS:
            return set()
        lifeless = self._children.lifeless
        return {seat for seat in lifeless if lifeless[seat] >= _LIFELESS_SECONDS} - self._lifeless

    @property
    def _must_not_save(self) -> bool:
        """After --stop-on, a save would put bad weights over good ones."""
        return self._tracker.outcome is not None and self._tracker.outcome.failure.kind == pb.KIND_WARNING

    @property
    def _has_schedulers_time(self) -> bool:
        """A later generation waits only for our own grace."""
        outcome = self._tracker.outcome
        return self._scheduler_kills and not (outcome and outcome.failure.restarting)

    @property
    def _has_failed(self) -> bool:
        return any(self._statuses.values())

    @property
    def _unfinished(self) -> list[int]:
        return [seat for seat in self._seats if seat not in self._statuses]

    @property
    def _have_all_exited(self) -> bool:
        return len(self._statuses) == len(self._seats)

    @property
    def _is_planned(self) -> bool:
        return bool(self._untold or self._in_time or self._late)

    @property
    def _must_keep_promise(self) -> bool:
        """The tracker counts on the children being unable to write when it gives this launcher up."""
        return self._terms.on_lost_tracker == "kill" and self._tracker.may_be_given_up and not self._have_all_exited

    @property
    def _must_freeze(self) -> bool:
        """A tracker without a journal, whose port was closed as soon as it had gone, can form no group ever again."""
        terms, tracker = self._terms, self._tracker
        if terms.on_lost_tracker != "auto" or not terms.may_form_again or self._have_all_exited:
            return False
        is_dead = tracker.is_down and not (terms.is_durable or self._may_have_missed_news)
        return tracker.may_be_given_up and not is_dead

    @property
    def _may_go_on_without_us(self) -> bool:
        """For a tracker that is lost: it may be only cut off, and be forming the next generation."""
        return not self._tracker.is_down and (self._terms.may_form_again or bool(self._tracker.wind_down))


_STEPS: dict[Phase, Callable[[Ending], None]] = {
    Phase.RUNNING: Ending._run,
    Phase.FROZEN: Ending._await_tracker,
    Phase.FINISHING: Ending._await_helpers,
    Phase.ASKING: Ending._await_answer,
    Phase.SAVING: Ending._await_saves,
    Phase.KILLING: Ending._await_deaths,
    Phase.WAITING: Ending._await_outcome,
    Phase.OVER: lambda ending: None,
}
