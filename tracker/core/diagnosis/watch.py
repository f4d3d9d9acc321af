"""Looks for a stall several times a second, and does what the policy says: a note, an alarm or a failure."""

import enum
import math
from dataclasses import replace
from typing import NamedTuple

from tracker.core.diagnosis import graph, policy, words
from tracker.core.diagnosis.observations import Look, Observations, unheard
from tracker.core.diagnosis.scene import Scene, Stall, StallKind
from tracker.core.group.seats import Seats
from tracker.core.model.context import NEVER, Context
from tracker.core.model.notices import Moving, Stalled, Waiting
from tracker.core.model.rules import Rules
from tracker_proto.v1 import tracker_pb2 as pb
from worker._watch.state import NOT_KNOWN, RunState, Sign

_CHECK_SECONDS = 0.25
_RANKS_PER_SECOND = 10_000  # A check takes time in step with the job's size, so large jobs are checked less often.
_LOOK_POLL_SECONDS, _LOOK_GAP = 0.05, 1.0
_MOST_LOOKS = 4
_EXCUSE_LAG = 2.0  # That a rank moves again is heard of this late.
_TIMED_OUT_SECONDS = 3.0


class Severity(enum.IntEnum):
    NOTHING = enum.auto()
    NOTE = enum.auto()
    ALARM = enum.auto()
    FAILURE = enum.auto()


class _Told(NamedTuple):
    stall: Stall
    severity: Severity
    described: pb.Stall
    at: float


class Watch:
    def __init__(self, context: Context, rules: Rules, seats: Seats, seen: Observations) -> None:
        self._context = context
        self._rules = rules
        self._seats = seats
        self._seen = seen
        self.hung: tuple[pb.Stall, Look] | None = None
        """A stall that has outlasted --hang-timeout."""
        self._told: _Told | None = None
        self._noted: set[str] = set()
        self._killed_at = math.inf
        self._doubted_at = self._debugged_at = self._excused_at = self._looked_at = -math.inf
        self._timer = NEVER
        self._arm()

    @property
    def stall(self) -> pb.Stall | None:
        return self._current(Severity.ALARM)

    @property
    def note(self) -> pb.Stall | None:
        return self._current(Severity.NOTE)

    def excuse(self) -> None:
        """We are making a rank wait ourselves, so the time until now is no part of any stall."""
        self._excused_at = self._context.awake

    def stand(self) -> None:
        """For a debugger. No alarm is raised meanwhile. One that was told still holds, but its kill is put off."""
        self._debugged_at = self._context.awake
        if not self.stall:
            self.excuse()

    def stop(self) -> None:
        self._timer.cancel()
        self._told = None

    @property
    def _after(self) -> float:
        return min(self._rules.stall_after, _TIMED_OUT_SECONDS if self._seen.timed_out else math.inf)

    def _current(self, severity: Severity) -> pb.Stall | None:
        return self._up_to_date(self._told) if self._told and self._told.severity is severity else None

    def _up_to_date(self, told: _Told) -> pb.Stall:
        described = told.described
        described.seconds = self._context.awake - told.stall.since
        described.ClearField("killed_in")
        if self._killed_at < math.inf:
            described.killed_in = max(self._killed_at - self._context.awake, 0)
        return described

    def _arm(self) -> None:
        self._timer = self._context.after(max(_CHECK_SECONDS, len(self._seats) / _RANKS_PER_SECOND), self._check)

    def _check(self) -> None:
        now = self._context.awake
        if self._after == math.inf:
            self._arm()
            return
        stall, severity = self._judge(scene := self._seen.scene())
        is_news = stall is not None and self._is_news(stall, severity)
        # That a rank moves is only the last thing that its member said. One that is frozen says no more.
        if not stall and now - self._doubted_at >= self._after and (stall := self._diagnose(_doubted(scene))):
            self._doubted_at, is_news = now, True
        if stall and is_news and now - self._looked_at >= _LOOK_GAP:
            self._look(stall, tries=1)
        else:
            self._arm()

    def _look(self, stall: Stall, tries: int) -> None:
        """Nothing is said, and nobody is killed, on what members told us earlier: they are asked once more."""
        self._looked_at = self._context.awake
        self._await(self._seen.look([*stall.ranks, *range(len(self._seats))]), tries)

    def _await(self, look: Look, tries: int) -> None:
        if not look.is_over:
            self._timer = self._context.after(_LOOK_POLL_SECONDS, lambda: self._await(look, tries))
            return
        stall, severity = self._judge(scene := self._seen.scene())
        if stall and tries < _MOST_LOOKS and _lacks_entries(stall, look):
            self._look(stall, tries + 1)
            return
        if stall and self._is_news(stall, severity):
            described = words.describe(stall, scene, look, self._seats.host(stall.ranks[0]))
            described.role = self._seats.role(stall.ranks[0])
            if severity is Severity.FAILURE:
                self.hung = described, look
                return
            self._tell(stall, severity, described)
        self._arm()

    def _tell(self, stall: Stall, severity: Severity, described: pb.Stall) -> None:
        if severity is Severity.NOTE:
            self._end_stall()
        described.is_note = severity is Severity.NOTE
        self._told = _Told(stall, severity, described, self._context.awake)
        copy = pb.Stall()
        copy.CopyFrom(self._up_to_date(self._told))
        if severity is Severity.ALARM:
            self._context.emit(Stalled(copy))
        elif described.where not in self._noted:  # A checkpoint comes again and again.
            self._noted.add(described.where)
            self._context.emit(Waiting(copy))

    def _is_news(self, stall: Stall, severity: Severity) -> bool:
        if self._told and set(self._told.stall.culprits) == set(stall.culprits):
            return severity > self._told.severity
        return severity > Severity.NOTHING

    def _diagnose(self, scene: Scene) -> Stall | None:
        is_excused = scene.now - self._excused_at < self._after + _EXCUSE_LAG
        stall = None if is_excused else graph.diagnose(scene, self._after)
        return replace(stall, since=self._seen.began) if stall and stall.since == -math.inf else stall

    def _judge(self, scene: Scene) -> tuple[Stall | None, Severity]:
        if any(state.process is RunState.DEBUGGED for state in scene.states.values()):
            self._debugged_at = scene.now
        if not (stall := self._diagnose(scene)):
            if not (self._told and _still_holds(self._told, scene)):
                self._end_stall()
            return None, Severity.NOTHING
        warn, timeout, age = self._rules.hang_warn, self._rules.hang_timeout, scene.now - stall.since
        patience = policy.seconds_for(stall, scene, policy.rule_for(stall, scene, timeout).kill, timeout)
        killed_at = max(stall.since, self._debugged_at, self._excused_at, scene.stepped_at) + patience
        self._killed_at = math.inf if self._debugged_at == scene.now else killed_at
        if scene.now >= self._killed_at:
            return stall, Severity.FAILURE
        rule = policy.rule_for(stall, scene, warn)
        if age >= policy.seconds_for(stall, scene, rule.alarm, warn):
            return stall, Severity.ALARM
        if not rule.is_told:
            self._end_stall()
        # A rank that has only just ceased to work gets no note, since its alarm is near.
        is_lasting = policy.rule_for(stall, scene, warn / 2).alarm > policy.ON_TIME
        return stall, Severity.NOTE if rule.is_told and is_lasting and age >= warn else Severity.NOTHING

    def _end_stall(self) -> None:
        if self._told and self._told.severity is Severity.ALARM:
            self._context.emit(Moving(self._context.awake - self._told.stall.since))
        self._told = None


def _still_holds(told: _Told, scene: Scene) -> bool:
    """Its ranks are in the very same waits. New evidence may date those later, as when a busy waiter comes to rest."""
    stall = told.stall
    # With no rank absent, a line may be all that shows a long computation's progress.
    signs = [Sign.ADVANCED] if stall.kind is StallKind.ABSENT else [Sign.ADVANCED, Sign.OUTPUT]

    def stays(rank: int) -> bool:
        wait = scene.of(rank).wait
        waits_as_before = wait.since <= told.at if wait else rank not in stall.waits
        return waits_as_before and scene.last(rank, *signs) <= told.at

    return stall.kind is not StallKind.STOPPED and all(map(stays, stall.ranks))


def _lacks_entries(stall: Stall, look: Look) -> bool:
    """On a busy machine, a probe may still be reading its recorder when its launcher answers."""
    unread = {graph.is_unread(wait) for rank, wait in stall.waits.items() if rank in look.answers}
    return (stall.kind is StallKind.NOBODY or not stall.is_certain) and len(unread) > 1


def _doubted(scene: Scene) -> Scene:
    """As if the ranks that were last said to move had frozen since. That matters only if some rank waits."""
    if not (scene.our_waits or any(state.wait for state in scene.states.values())):
        return replace(scene, states={})
    moving = [rank for rank, state in scene.states.items() if state.last_of(Sign.ADVANCED) == NOT_KNOWN]
    doubts = {rank: unheard(scene.of(rank), RunState.RUNNING) for rank in moving if not scene.of(rank).wait}
    return replace(scene, states={**scene.states, **doubts})
