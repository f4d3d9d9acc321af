"""What to do about a failure, a late joiner or an operator's wish. Every function only decides.

The hard question is whose fault a failure is. Leaving a host out is an experiment: if the failure comes back on the
host that took over, it was the program's all along. The first host is then let back in, and nobody else is left out
for as long as that failure recurs. So a bug costs one host at most, and cannot empty the cluster.

Some kinds of failure need no experiment. Faulty hardware is left out at once and for good, and a fault that any host
would have had counts against none. Neither touches the streak of an experiment that is under way.
"""

import copy
import dataclasses
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from tracker.core.blame.hosts import Suspicion
from tracker.core.model.decisions import Action, Decision, Reason
from tracker.core.model.rules import Rules
from tracker.core.progress.count import mark_of
from tracker_proto.addresses import short_name
from tracker_proto.v1 import journal_pb2 as journal
from tracker_proto.v1 import tracker_pb2 as pb
from worker._common.text import count, some

_Recurrence = journal.History.Recurrence
_Streak = journal.History.Streak
_SLACK_SECONDS, _SLACK_SHARE = 1.0, 0.25
_QUICK_SECONDS = 60.0
_LONGEST_PAUSE = 30.0
_MOST_FAMILIES = 32


@dataclass(frozen=True)
class Fault:
    """What the policy needs to know of a failure."""

    host: str
    """Empty if no host is at fault, as when a scheduler has taken one away."""
    rank: int
    symptom: str
    """It is the same whenever one fault strikes again."""
    is_shared: bool
    """A rank on another host has failed for the same cause."""
    lasted: float
    """How long the group had run."""
    steps: pb.Steps = dataclasses.field(default_factory=pb.Steps)
    was_starting: bool = False
    is_preemption: bool = False
    suspicion: Suspicion = Suspicion.OPEN
    is_own_error: bool = False
    """The program raised it, or chose its exit status."""

    @property
    def is_strike(self) -> bool:
        return bool(self.host) and self.suspicion in (Suspicion.OPEN, Suspicion.HOST)


@dataclass(frozen=True)
class Standing:
    seats: Mapping[str, int]
    """How many of the group's seats on each host can be expected back."""
    spares: Sequence[tuple[str, int]] = ()
    obstacle: Reason | None = None
    """What rules out a planned end just now."""


def after_failure(
    rules: Rules, history: journal.History, standing: Standing, fault: Fault
) -> tuple[Decision, journal.History]:
    history = copy.deepcopy(history)
    if not fault.is_preemption:  # It says nothing of the program, and so interrupts no loop.
        history.recurrence.CopyFrom(_extend_recurrence(history.recurrence, fault))
        if 0 < rules.max_repeats <= history.recurrence.count:
            return Decision(Action.GIVE_UP, Reason.TOO_MANY_REPEATS), history
    if history.restarts >= rules.max_restarts:
        return Decision(Action.GIVE_UP, Reason.NO_RESTARTS_LEFT), history
    streak = before = history.streak
    quick = history.quick_failures + 1 if fault.lasted < _QUICK_SECONDS else 0
    if fault.is_strike:  # Any other says nothing of any host, and so interrupts no streak.
        streak = _extend_streak(before, fault)
        streak.is_program_bug |= _is_program_bug(history, standing, fault)
    decision = _judge(rules, history, standing, streak, fault)
    if fault.is_strike:
        streak.has_excluded = decision.action is Action.EXCLUDE
    decision = _noting_repeats(decision, history, standing, fault)
    if decision.action is Action.EXCLUDE:  # The cause is gone, so there is nothing to wait for.
        quick = 0
    pardoned = before.host if streak.is_program_bug and before.has_excluded else None
    excluded = [one for one in history.excluded if one.host != pardoned or one.by_hand]
    after = journal.History(restarts=history.restarts + 1, quick_failures=quick, streak=streak, excluded=excluded)
    after.recurrence.CopyFrom(history.recurrence)
    return dataclasses.replace(decision, pause=_pause(quick, rules)), applied(decision, after)


def annotate(
    failure: pb.Failure, before: journal.History, after: journal.History, standing: Standing, fault: Fault
) -> None:
    """Adds what the history shows of a failure. It holds even where the job ends, and nobody is left out."""
    if fault.steps.source > pb.Steps.COLLECTIVES:
        failure.step = fault.steps.latest.step
    failure.was_starting = fault.was_starting
    failure.repeats = 0 if fault.is_preemption else after.recurrence.count
    failure.is_program_bug = _is_program_bug(after, standing, fault)
    if not fault.is_strike:
        failure.counts_against_host = bool(fault.host) and fault.suspicion is Suspicion.HARDWARE
        return
    failure.counts_against_host = not (_extend_streak(before.streak, fault).is_program_bug or failure.is_program_bug)
    if _extend_streak(before.streak, dataclasses.replace(fault, is_shared=False)).is_program_bug:
        failure.cleared_host = before.streak.host


def on_joiners(standing: Standing, seats: int) -> Decision:
    if standing.obstacle:
        return Decision(Action.KEEP, standing.obstacle)
    return Decision(Action.FORM_AGAIN, Reason.GROWTH, detail=count(seats, "more worker"))


def on_restart(standing: Standing, asker: str) -> Decision:
    if standing.obstacle:
        return Decision(Action.REFUSE, standing.obstacle)
    return Decision(Action.FORM_AGAIN, Reason.ASKED, detail=asker)


def on_exclude(rules: Rules, history: journal.History, standing: Standing, name: str, asker: str) -> Decision:
    known = [*standing.seats, *(host for host, _ in standing.spares), *(one.host for one in history.excluded)]
    if not (host := _named(name, known)):
        return Decision(
            Action.REFUSE, Reason.UNKNOWN_HOST, some(list(dict.fromkeys(known))) or "those that have joined"
        )
    if host in standing.seats and standing.obstacle is not Reason.NOT_RUNNING:
        if standing.obstacle:
            return Decision(Action.REFUSE, standing.obstacle)
        if not can_do_without({host}, rules, standing):
            return Decision(Action.REFUSE, Reason.TOO_FEW, host, count(rules.min_workers, "worker"))
    return Decision(Action.EXCLUDE, Reason.ASKED, host, asker)


def on_readmit(history: journal.History, name: str, asker: str) -> Decision:
    if host := _named(name, [one.host for one in history.excluded]):
        return Decision(Action.READMIT, Reason.ASKED, host, asker)
    return Decision(Action.REFUSE, Reason.NOT_EXCLUDED, name)


def applied(decision: Decision, history: journal.History) -> journal.History:
    """With the decision's exclusion, or without the one that it lifts."""
    if decision.action not in (Action.EXCLUDE, Action.READMIT):
        return history
    after = copy.deepcopy(history)
    del after.excluded[:]
    after.excluded.extend(one for one in history.excluded if one.host != decision.host)
    if decision.action is Action.EXCLUDE:
        by_hand = decision.reason is Reason.ASKED
        after.excluded.add(
            host=decision.host, why=f"it was excluded {decision.why}" if by_hand else decision.why, by_hand=by_hand
        )
    return after


def _extend_recurrence(before: _Recurrence, fault: Fault) -> _Recurrence:
    """Recognises a crash loop: the same failure again and again, with no step gained."""
    mark, furthest = mark_of(fault.steps), mark_of(before.furthest)
    if mark is None:
        gained_nothing = fault.was_starting or fault.lasted < _QUICK_SECONDS
    else:
        gained_nothing = furthest is not None and fault.steps.series == before.furthest.series and mark <= furthest
    if fault.symptom == before.symptom and gained_nothing:
        return _Recurrence(symptom=fault.symptom, count=before.count + 1, furthest=before.furthest)
    return _Recurrence(symptom=fault.symptom, count=1, furthest=fault.steps)


def _is_program_bug(history: journal.History, standing: Standing, fault: Fault) -> bool:
    """Whether the latest failure recurs in a way that no host explains. One that cannot start may be a host's."""
    if fault.is_preemption or history.recurrence.count < 2:
        return False
    if fault.suspicion not in (Suspicion.OPEN, Suspicion.PROGRAM):  # A full disk fails at the same step each time.
        return False
    if fault.was_starting:
        return fault.is_shared or len(standing.seats) == 1
    return _is_at_same_step(fault.steps, history.recurrence.furthest)


def _is_at_same_step(steps: pb.Steps, earlier: pb.Steps) -> bool:
    """A script may show only every thousandth step, so the time since the last one must be much the same too."""
    ages = steps.latest.age, earlier.latest.age
    is_as_late = steps.stride == 1 or max(ages) - min(ages) <= max(_SLACK_SECONDS, _SLACK_SHARE * max(ages))
    mark = mark_of(steps)
    return mark is not None and mark == mark_of(earlier) and is_as_late


def _extend_streak(before: _Streak, fault: Fault) -> _Streak:
    streak = _Streak(host=fault.host, rank=fault.rank, symptom=fault.symptom, strikes=1)
    streak.is_own_error = fault.is_own_error
    is_alike = streak.symptom == before.symptom
    if fault.host == before.host:
        strikes = {**before.unrelated, _family(streak if is_alike else before): before.strikes}
        streak.strikes, streak.is_program_bug = strikes.pop(_family(streak), 0) + 1, before.is_program_bug and is_alike
        streak.unrelated.update(dict(sorted(strikes.items())[:_MOST_FAMILIES]))
    elif before.host:
        # Ranks shift when a group shrinks, and a bug may show in several ways. So any two of these signs will do.
        signs = (fault.rank == before.rank, is_alike, before.has_excluded or before.is_program_bug)
        streak.is_program_bug = sum(signs) >= 2
    streak.is_program_bug |= fault.is_shared
    return streak


def _family(streak: _Streak) -> str:
    """Only failures of one family add up. A bad host hangs, crashes and falls silent by turns, so those are one.

    An error of the program's own says what went wrong, and has to do with no failure that says something else.
    """
    return streak.symptom if streak.is_own_error else ""


def _judge(rules: Rules, history: journal.History, standing: Standing, streak: _Streak, fault: Fault) -> Decision:
    host = fault.host
    others = {*standing.seats, *(spare for spare, _ in standing.spares)} - {host}
    if not (host and others and rules.exclude_after):
        return Decision(Action.FORM_AGAIN, Reason.FAILED)
    if fault.suspicion is Suspicion.HARDWARE:
        charge = "has a faulty GPU"
    elif not fault.is_strike:
        return Decision(Action.FORM_AGAIN, Reason.NOT_HOSTS, host)
    elif streak.is_program_bug:
        return Decision(Action.FORM_AGAIN, Reason.SHARED if fault.is_shared else Reason.FOLLOWS, host)
    elif streak.strikes < rules.exclude_after:
        return Decision(Action.FORM_AGAIN, Reason.FAILED)
    else:
        charge = f"was blamed for {count(streak.strikes, 'failure')} in a row"
    if not can_do_without({host}, rules, standing):
        return Decision(Action.FORM_AGAIN, Reason.IRREPLACEABLE, host, charge)
    if sum(not one.by_hand for one in history.excluded) >= len(others):
        return Decision(Action.FORM_AGAIN, Reason.TOO_MANY_OUT, host, charge)
    return Decision(Action.EXCLUDE, Reason.BAD_HOST, host, charge)


def _noting_repeats(decision: Decision, history: journal.History, standing: Standing, fault: Fault) -> Decision:
    """Says that the job is in a loop, unless there is more to say."""
    times = count(history.recurrence.count, "time")
    if _is_program_bug(history, standing, fault):
        when = "in the ranks' set-up" if fault.was_starting else f"at step {fault.steps.latest.step:,}"
        return Decision(Action.FORM_AGAIN, Reason.SAME_STEP, detail=f"{times} {when}")
    is_known = fault.was_starting or fault.steps.source > pb.Steps.COLLECTIVES
    says_little = decision.reason in (Reason.FAILED, Reason.NOT_HOSTS)
    if is_known and history.recurrence.count > 1 and says_little and not fault.is_preemption:
        return Decision(Action.FORM_AGAIN, Reason.REPEATS, detail=times)
    return decision


def can_do_without(hosts: Collection[str], rules: Rules, standing: Standing) -> bool:
    seats = sum(number for host, number in standing.seats.items() if host not in hosts)
    spares = (number for host, number in standing.spares if host not in hosts)
    return rules.filled_up(seats, spares) >= rules.min_workers


def _pause(quick_failures: int, rules: Rules) -> float:
    """None for the first, and then 1, 2, 4… seconds."""
    return min(2.0 ** min(quick_failures - 2, 10), _LONGEST_PAUSE, rules.timeout / 4) if quick_failures > 1 else 0


def _named(name: str, hosts: Sequence[str]) -> str | None:
    """In any letter case, and without its domain if that leaves no doubt."""
    alike = {host for host in hosts if short_name(host) == short_name(name.strip())}
    exact = {host for host in alike if host.lower() == name.strip().lower()}
    return next(iter(exact or alike)) if len(exact or alike) == 1 else None
