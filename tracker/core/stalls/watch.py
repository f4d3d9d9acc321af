"""When to speak of a stall, and when a stall becomes a failure.

A healthy wait, such as for a checkpoint, cannot be told from a hang. So a stall is only told, unless the operator has
set a timeout, and then whatever could explain it earns ten times as long.
"""

import math
import textwrap
from collections import defaultdict

from tracker.core.group.collectives import Rounds
from tracker.core.group.seats import Seats
from tracker.core.model.context import NEVER, Context
from tracker.core.model.notices import Moving, Stalled
from tracker.core.model.rules import Rules
from tracker.core.stalls import diagnosis, facts, wording
from tracker.core.stalls.facts import LENIENCY, UNKNOWN, Diagnosis, Doing, Kind, Observation
from tracker.core.stalls.observations import OUR_GROUP, Look, Observations, unheard
from tracker_proto import limits
from tracker_proto.v1 import tracker_pb2 as pb
from worker._common.ranks import name_ranks
from worker._common.text import cut
from worker._probe.waits import SETUP_OPS, STORE_OP

_CHECK_SECONDS = 0.25
_RANKS_PER_SECOND = 10_000  # A check takes time in step with the job's size, so large jobs are checked less often.
_LOOK_POLL_SECONDS = 0.05
_SIDES_SHOWN = 4
_MOST_LOOKS = 4
_BEYOND_EXCUSE = (Doing.ENDED, Doing.WAITING)
_QUIET_LAG = 2.0  # A rank's use of the machine is read only once it has been still for a while.


class Watch:
    def __init__(self, context: Context, rules: Rules, seats: Seats, rounds: Rounds, seen: Observations) -> None:
        self._context = context
        self._rules = rules
        self._seats = seats
        self._rounds = rounds
        self._seen = seen
        self.hung: tuple[pb.Stall, Look] | None = None
        """A stall that has outlasted --hang-timeout."""
        self._stall: pb.Stall | None = None
        self._found: Diagnosis | None = None
        self._is_told = False
        self._doubted_at = self._debugged_at = self._excused_at = -math.inf
        self._timer = NEVER
        if rules.stall_after < math.inf:
            self._arm()

    @property
    def stall(self) -> pb.Stall | None:
        if self._stall and self._found:
            self._stall.seconds = self._context.awake - self._found.since
        return self._stall

    def excuse(self) -> None:
        """We are making a rank wait ourselves, so the time until now is no part of any stall."""
        self._excused_at = self._context.awake

    def stop(self) -> None:
        self._timer.cancel()
        self._stall = self._found = None

    def _arm(self) -> None:
        self._timer = self._context.after(max(_CHECK_SECONDS, len(self._seats) / _RANKS_PER_SECOND), self._check)

    def _check(self) -> None:
        now, seen = self._context.awake, self._seen.all()
        if any(one.doing is Doing.DEBUGGED for one in seen.values()):
            self._debugged_at = now
        found = self._diagnose(seen)
        if found is None:
            self._end_stall()
            # "Moving" is only the last thing that a member said. One that is frozen, or holds the GIL, says no more.
            if now - self._doubted_at >= self._rules.stall_after and (found := self._diagnose(_doubted(seen))):
                self._doubted_at = now
        elif _is_same(found, self._found) and not self._is_hung(found, seen) and not self._is_to_tell(found):
            self._found, found = found, None
        if found:
            self._await(self._seen.look([*found.ranks, *found.others]))
        else:
            self._arm()

    def _await(self, look: Look, tries: int = 1) -> None:
        """Nothing is said, and nobody is killed, on what members told us earlier: they are asked once more."""
        if not look.is_over:
            self._timer = self._context.after(_LOOK_POLL_SECONDS, lambda: self._await(look, tries))
            return
        seen = self._seen.all()
        if found := self._diagnose(seen):
            if tries < _MOST_LOOKS and _lacks_entries(found, seen, look):
                self._await(self._seen.look([*found.ranks, *found.others]), tries + 1)
                return
            self._is_told &= _is_same(found, self._found)
            self._found, self._stall = found, describe(found, seen, look, self._seats, self._context.awake)
            if self._is_hung(found, seen):
                self.hung = self._stall, look
                return
            if self._is_to_tell(found):
                self._is_told = True
                self._context.emit(Stalled(pb.Stall.FromString(self._stall.SerializeToString())))
        self._arm()

    def _diagnose(self, seen: facts.Observations) -> Diagnosis | None:
        if self._context.awake - self._excused_at < self._rules.stall_after + _QUIET_LAG:
            return None
        return diagnosis.diagnose(seen, len(self._seats), self._context.awake, self._rules.stall_after)

    def _end_stall(self) -> None:
        if self._found and self._is_told:
            self._context.emit(Moving(self._context.awake - self._found.since))
        self._stall, self._found, self._is_told = None, None, False

    def _is_to_tell(self, found: Diagnosis) -> bool:
        return not self._is_told and self._context.awake - found.since >= found.patience * self._rules.hang_warn

    def _is_hung(self, found: Diagnosis, seen: facts.Observations) -> bool:
        since = max(found.since, self._debugged_at, self._excused_at, self._seen.steps.stepped_at)
        since = max(since, found.trickled_at(seen))
        elapsed, timeout = self._context.awake - since, self._rules.hang_timeout
        return elapsed >= timeout and elapsed >= timeout * self._leniency(found, seen)

    def _leniency(self, found: Diagnosis, seen: facts.Observations) -> float:
        """How many times --hang-timeout the stall gets."""
        if found.kind in (Kind.ALL_PRINT, Kind.ALL_SPIN):
            return math.inf
        if found.kind is Kind.ODD_AMONG_BUSY:
            return LENIENCY if self._seen.has_surely_advanced else math.inf
        if found.kind is Kind.LATE_GPU or not (self._rounds.last or any(map(_has_communicated, seen.values()))):
            return LENIENCY
        # Those that wait may spin, so only a suspect that does not wait can be excused by its signs of life.
        suspects = (seen.get(rank, UNKNOWN) for rank in found.ranks if found.kind in (Kind.ABSENT, Kind.ODD_STACK))
        alive_at = (max(one.quiet_since, one.silent_since) for one in suspects if one.doing not in _BEYOND_EXCUSE)
        lately = self._context.awake - max(self._rules.hang_timeout - _QUIET_LAG, 0)
        return LENIENCY if any(at > lately for at in alive_at) else 1


def describe(found: Diagnosis, seen: facts.Observations, look: Look, seats: Seats, now: float) -> pb.Stall:
    shown = (found.ranks or found.others)[0]
    answer, why = look.answers.get(shown, pb.Activity()), wording.why(found, seen)
    if found.ranks and answer.raised.cause:
        why += f". It is {'ending with' if answer.raised.is_uncaught else 'handling'} {answer.raised.cause}"
    if found.kind is Kind.ALL_PRINT and look.answers:
        latest = min(look.answers.values(), key=lambda one: (not one.last_line, one.silent))
        why += f": {cut(latest.last_line, limits.LAST_LINE_CHARS)}" if latest.last_line else ""
    return pb.Stall(
        ranks=found.ranks[: limits.LISTED_ABSENT],
        host=seats.host(shown),
        seconds=now - found.since,
        where=answer.where or seen.get(shown, UNKNOWN).where,
        why=why,
        stack=_sides(found, look) if found.is_tie or found.kind is Kind.MISMATCH else look.stack(shown),
        is_tie=found.is_tie,
    )


def _lacks_entries(found: Diagnosis, seen: facts.Observations, look: Look) -> bool:
    """On a busy machine, a probe may still be reading its recorder when its launcher answers."""
    waits = [seen[rank].wait for rank in found.others if rank in look.answers]
    return found.kind is Kind.ALL_WAIT and 0 < sum(wait.is_unread for wait in waits) < len(waits)


def _sides(found: Diagnosis, look: Look) -> str:
    """Where ranks disagree, the fault is as likely to show in the one's stack as in the other's."""
    alike: defaultdict[str, list[int]] = defaultdict(list)
    for rank in found.ranks if found.is_tie else [*found.ranks, *found.others]:
        if stack := look.stack(rank):
            alike[stack].append(rank)
    sides = [f"{name_ranks(ranks).capitalize()}:\n{textwrap.indent(stack, '  ')}" for stack, ranks in alike.items()]
    return "\n".join(sides[:_SIDES_SHOWN]) if len(sides) > 1 else next(iter(alike), "")


def _is_same(found: Diagnosis, earlier: Diagnosis | None) -> bool:
    return earlier is not None and (set(found.ranks), found.patience) == (set(earlier.ranks), earlier.patience)


def _doubted(seen: facts.Observations) -> facts.Observations:
    if not any(one.doing is Doing.WAITING for one in seen.values()):
        return {}
    return {rank: unheard(one, Doing.UNKNOWN) if one.doing is Doing.MOVING else one for rank, one in seen.items()}


def _has_communicated(one: Observation) -> bool:
    """Whether it has got past a collective. Where nothing is counted, any wait after the set-up is taken as proof."""
    if one.counts:
        return sum(one.counts.values()) > 1
    return one.doing is Doing.WAITING and one.wait.op not in (*SETUP_OPS, STORE_OP) and one.wait.group != OUR_GROUP
