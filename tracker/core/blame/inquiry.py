"""From a generation's first suspect to its verdict.

The earliest report is often a victim's. Its peer has closed its sockets on the way out and is still cleaning up, or has
left with status 0, or is stuck and has made it time out. So the living are looked at before anyone is ended, and a lost
peer or a timeout is the cause only if no other rank can explain it.
"""

import dataclasses
import math
from collections.abc import Iterator, Mapping

from tracker.core.blame import causes, ordering
from tracker.core.blame.suspects import Suspects
from tracker.core.group.seats import UNDECIDED, Seats
from tracker.core.model.context import NEVER, Context
from tracker.core.model.member import Member, Seat
from tracker.core.model.rules import Rules
from tracker.core.stalls import diagnosis, watch, wording
from tracker.core.stalls.facts import UNKNOWN, Diagnosis, Doing, Kind, Observation, Wait
from tracker.core.stalls.observations import Look, Observations
from tracker_proto.addresses import is_loopback
from tracker_proto.v1 import journal_pb2 as journal
from tracker_proto.v1 import tracker_pb2 as pb
from worker._common import consequences
from worker._common.ranks import name_ranks
from worker._common.text import count
from worker._probe.waits import SOME_COLLECTIVE

_RECHECK_SECONDS = 0.05
_HOLD_SECONDS = 5.0
"""How long a rank that may be on its way out gets, to show how it ends."""
_LEAVING_LAG = 1.5  # That a rank has begun to leave is seen this late at most.
_STUCK_SECONDS = 1.0


class Inquiry:
    def __init__(self, context: Context, rules: Rules, seats: Seats, suspects: Suspects, seen: Observations) -> None:
        self._context = context
        self._rules = rules
        self._seats = seats
        self._suspects = suspects
        self._seen = seen
        self.verdict: pb.Failure | None = None
        self.look = Look({}, context.now)
        self.is_open = self._may_hurry = False
        self._held_since = math.inf
        self._timer = NEVER

    def open(self, is_urgent: bool) -> None:
        """Where a restart waits for the verdict, that matters more than a full list of the consequences."""
        self.is_open, self._may_hurry = True, is_urgent
        self.look = self._seen.look(range(len(self._seats)), for_blame=True)
        self._timer = self._context.after(ordering.SETTLE_SECONDS, self._settle)

    def hurry(self) -> None:
        """Once every member has answered the look, no earlier report can be on its way to overtake a kill."""
        look = self.look
        if not (self._may_hurry and look.is_over):
            return
        self._may_hurry = False
        is_complete = look.answers and not (look.is_partial or look.unanswered)
        if is_complete and ordering.is_killed(ordering.first_of(self._suspects.by_rank.values())):
            self._timer.cancel()
            self._settle()

    def close(self) -> None:
        self._timer.cancel()

    def conclude_hang(self, stall: pb.Stall, look: Look) -> None:
        self.is_open, self.look = True, look
        self._conclude(self._hung(stall))

    def _settle(self) -> None:
        self._may_hurry = False
        for rank, raised in self._raising():
            if raised.is_uncaught:  # It has failed, and only has not exited yet.
                self._add_raised(rank, raised)
        first = ordering.first_of(self._suspects.by_rank.values())
        if self._suspects.earliest_doubt() > first.at and (cause := self._cause(first)):
            self._conclude(cause)
        else:
            self._timer = self._context.after(_RECHECK_SECONDS, self._settle)

    def _cause(self, first: journal.Suspect) -> journal.Suspect | None:
        """None while there is more to learn."""
        if first.vanished:
            return first if first.failure.no_culprit else self._unless_our_link(first)
        if ordering.is_victim(first):
            return self._explain(first)
        # An exception in flight may be one that the script handles, so it is never the cause by itself. But if it is
        # about to escape, it is the earlier failure.
        raised_at = (self.look.at - raised.age for _, raised in self._raising())
        may_be_earlier = not ordering.is_killed(first) and any(
            first.at - _HOLD_SECONDS < at < first.at for at in raised_at
        )
        return None if may_be_earlier and self._may_hold() else first

    def _explain(self, victim: journal.Suspect) -> journal.Suspect | None:
        suspects = list(self._suspects.by_rank.values())
        real = [suspect for suspect in suspects if not ordering.is_victim(suspect)]
        if prompt := [suspect for suspect in real if suspect.at <= victim.at + ordering.SETTLE_SECONDS]:
            return ordering.first_of(prompt)
        if not self._has_looked_at_all():
            return None
        raising = dict(self._raising())
        victims = {rank for rank, raised in raising.items() if consequences.is_one(raised.consequence)}
        leaving = {rank for rank in self._leaving() if rank not in victims}
        if failing := leaving & raising.keys():  # As in `finally: destroy_process_group()`.
            return ordering.first_of([self._add_raised(rank, raising[rank]) for rank in failing])
        if (leaving or raising.keys() - victims) and self._may_hold():
            return None
        has_timed_out = any(one.failure.consequence == pb.CONSEQUENCE_TIMEOUT for one in suspects)
        if has_timed_out:  # A rank that has finished may have had no part in that collective.
            explanation = self._stuck(victims, has_timed_out) or self._left_early(victim, leaving)
        else:
            explanation = self._left_early(victim, leaving) or self._stuck(victims, has_timed_out)
        return explanation or (ordering.first_of(real) if real else victim)

    def _left_early(self, victim: journal.Suspect, leaving: set[int]) -> journal.Suspect | None:
        seats = self._seats
        gone = {
            rank: at
            for rank, at in seats.left_at.items()
            if seats[rank] is Seat.FINISHED and at <= victim.at + _LEAVING_LAG
        }
        if not (ranks := sorted(gone, key=gone.__getitem__) or sorted(leaving)):
            return None
        how = "left early, with status 0," if gone else "left its group"
        too = f" So did {name_ranks(ranks[1:])}" if ranks[1:] else ""
        cause = f"{how} while {name_ranks([victim.failure.rank])} still waited for it{'.' * bool(too)}{too}"
        return self._suspects.add(ranks[0], pb.Failure(cause=cause, kind=pb.KIND_EXIT), victim.at)

    def _stuck(self, victims: set[int], has_timed_out: bool) -> journal.Suspect | None:
        """Puts the victims back into the waits that they have just come out of, and asks who held them up."""
        victims, now = {*victims, *self._suspects.by_rank}, self._context.awake
        seen = _back_in_their_waits(self._seen.all(), victims, self._seen.last_waits)
        found = diagnosis.diagnose(seen, len(self._seats), now, _STUCK_SECONDS)
        if not found or not (has_timed_out or found.kind is Kind.STOPPED):
            return None
        found = dataclasses.replace(found, since=max(found.since, self._seen.began))
        if found.kind not in (Kind.STOPPED, Kind.ABSENT) and any(map(_is_vague, seen.values())):
            # Nobody is absent. What looks like a disagreement may be only what we do not know of some rank's wait.
            found = Diagnosis(Kind.ALL_WAIT, [], sorted([*found.ranks, *found.others]), found.since)
        if not found.ranks or found.is_tie:
            is_alone = len([*found.ranks, *found.others]) == 1  # Then it has waited for something else than a peer.
            return None if is_alone else self._hung(watch.describe(found, seen, self.look, self._seats, now))
        culprit = seen.get(found.ranks[0], UNKNOWN)
        if culprit.doing is Doing.ENDED or not (culprit.is_sampled or culprit.doing is Doing.STOPPED):
            return None  # It has left; or we cannot see into it, and it may be about to time out itself.
        return self._hung(watch.describe(found, seen, self.look, self._seats, now))

    def _unless_our_link(self, first: journal.Suspect) -> journal.Suspect | None:
        """If one machine is silent, it is at fault. If all are, the one that they have in common is likelier."""
        remote = {owner.join.machine for owner in self._seats.owners if self._is_remote(owner) and not owner.left}
        if len(remote) < 2 or first.failure.host not in remote or self._has_heard_from_afar(first):
            return first
        if not self.look.is_over:
            return None
        absent = [*self.look.unanswered, *(owner for owner in self._seats.owners if owner.dropped_at is not None)]
        if not (self.look.is_partial or remote <= {member.join.machine for member in absent}):
            return first  # Some machine could not be asked, and is still connected.
        cause = (
            f"the {count(len(remote), 'other machine')} fell silent at once, so the fault is probably in the tracker's "
            f"own machine, {self._rules.own_machine}, or in its link"
        )
        return self._nobody(first.failure.rank, pb.KIND_SILENCE, cause, "")

    def _has_heard_from_afar(self, first: journal.Suspect) -> bool:
        reported = (rank for rank, one in self._suspects.by_rank.items() if not one.vanished and one.at >= first.at)
        return any(map(self._is_remote, [*self.look.answered, *(self._seats.owner_of[rank] for rank in reported)]))

    def _is_remote(self, member: Member) -> bool:
        return member.has_stream and member.join.machine != self._rules.own_machine and not is_loopback(member.origin)

    def _has_looked_at_all(self) -> bool:
        """The first look is at a sample only, which is enough unless somebody among the rest must be found."""
        if self.look.is_partial and self.look.is_over:
            self.look = self._seen.look(range(len(self._seats)), for_blame=True, at_all=True)
        return self.look.is_over

    def _raising(self) -> Iterator[tuple[int, pb.Raised]]:
        for rank, answer in self.look.answers.items():
            if answer.raised.cause and self._seats[rank] in UNDECIDED:
                yield rank, answer.raised

    def _leaving(self) -> Iterator[int]:
        for rank in {*self._seen.leaving, *self._seats.left_at}:
            if self._seats[rank] is Seat.CLOSED or (self._seats[rank] is Seat.OPEN and rank in self._seen.leaving):
                yield rank

    def _may_hold(self) -> bool:
        self._held_since = min(self._held_since, self._context.awake)
        return self._context.awake - self._held_since < _HOLD_SECONDS

    def _add_raised(self, rank: int, raised: pb.Raised) -> journal.Suspect:
        failure = pb.Failure(cause=raised.cause, traceback=raised.traceback, evidence=raised.evidence)
        failure.kind = raised.kind or pb.KIND_EXCEPTION
        failure.consequence, failure.symptom = raised.consequence, raised.symptom
        return self._suspects.add(rank, failure, self.look.at - raised.age)

    def _hung(self, stall: pb.Stall) -> journal.Suspect:
        if stall.is_tie or not stall.ranks:
            nobody = self._nobody(min(stall.ranks, default=0), pb.KIND_HANG, _hung_for(stall), stall.stack)
            nobody.failure.since = self._context.now - stall.seconds
            return nobody
        suspect = self._suspects.add(stall.ranks[0], pb.Failure(), self._context.now)
        suspect.failure.cause, suspect.failure.traceback = _hung_for(stall), stall.stack or suspect.failure.traceback
        suspect.failure.since = self._context.now - stall.seconds
        suspect.failure.kind, suspect.failure.consequence = pb.KIND_HANG, pb.CONSEQUENCE_NONE
        suspect.failure.symptom = causes.as_symptom(self._seen.told.get(stall.ranks[0], UNKNOWN).line)
        return suspect

    def _nobody(self, rank: int, kind: "pb.FailureKind.ValueType", cause: str, stack: str) -> journal.Suspect:
        failure = pb.Failure(rank=rank, host=self._seats.host(rank), kind=kind, cause=cause, traceback=stack)
        failure.no_culprit = True
        return journal.Suspect(failure=failure)

    def _conclude(self, first: journal.Suspect) -> None:
        self.verdict = failure = ordering.verdict(first, self._suspects.by_rank.values())
        failure.since = failure.since or first.at
        lines = self._suspects.last_lines.of(failure.rank) or failure.last_lines[:]
        failure.last_lines[:] = [] if failure.no_culprit else lines
        seen = self._seen.all()
        alive = {rank: seen[rank] for rank in self.look.answers if rank in seen and self._seats[rank] in UNDECIDED}
        failure.others.extend(wording.positions(alive))


def _back_in_their_waits(
    seen: dict[int, Observation], victims: set[int], last_waits: Mapping[int, Observation]
) -> dict[int, Observation]:
    for rank in victims:
        latest, last_wait = seen.get(rank, UNKNOWN), last_waits.get(rank)
        if latest.doing is not Doing.WAITING:
            is_current = last_wait is not None and last_wait.counts == latest.counts
            seen[rank] = last_wait if last_wait and is_current else _waiting_somewhere(latest, -math.inf)
    # On a GPU, a rank that spins, and has begun all that a victim has, is only the next to time out.
    if vague := next((seen[rank] for rank in victims if _is_vague(seen[rank]) and seen[rank].counted_groups), None):
        for rank, one in seen.items():
            shared = set(one.counted_groups) & set(vague.counted_groups)
            is_level = all(one.counts.get(group, 0) >= vague.counts.get(group, 0) for group in shared)
            if one.doing is Doing.OUTSIDE and one.spins and is_level:
                seen[rank] = _waiting_somewhere(one, one.in_place_since)
    return seen


def _waiting_somewhere(one: Observation, since: float) -> Observation:
    wait = Wait(SOME_COLLECTIVE, is_on_gpu=bool(one.counted_groups))
    return dataclasses.replace(one, doing=Doing.WAITING, since=since, wait=wait)


def _is_vague(one: Observation) -> bool:
    return one.doing is Doing.WAITING and one.wait.op == SOME_COLLECTIVE and not one.wait.group


def _hung_for(stall: pb.Stall) -> str:
    return f"hung for {stall.seconds:.0f} s{f' at {stall.where}' if stall.where else ''}: {stall.why}"
