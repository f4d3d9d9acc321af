"""From a generation's first suspect to its verdict.

The earliest report is often a victim's. Its peer has closed its sockets on the way out and is still cleaning up, or has
left with status 0, or is stuck and has made it time out. So the living are looked at before anyone is ended, and a lost
peer or a timeout is the cause only if no other rank can explain it.
"""

import dataclasses
import math

from tracker.core.blame import causes, ordering
from tracker.core.blame.suspects import Suspects
from tracker.core.diagnosis import evidence, graph, words
from tracker.core.diagnosis.observations import Look, Observations
from tracker.core.diagnosis.scene import UNSEEN, StallKind
from tracker.core.group.seats import UNDECIDED, Seats
from tracker.core.model.context import NEVER, Context
from tracker.core.model.member import Member, Seat
from tracker.core.model.rules import Rules
from tracker_proto.addresses import is_loopback
from tracker_proto.v1 import journal_pb2 as journal
from tracker_proto.v1 import tracker_pb2 as pb
from worker._common import consequences
from worker._common.ranks import name_ranks
from worker._common.text import count
from worker._probe.waits import COMPUTING_OPS, SETUP_OPS, SOME_COLLECTIVE, STORE_OP
from worker._watch.state import RunState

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
        for rank, raised in self._raising().items():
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
        raised_at = (self.look.at - raised.age for raised in self._raising().values())
        may_be_earlier = not ordering.is_killed(first) and any(
            first.at - _HOLD_SECONDS < at < first.at for at in raised_at
        )
        if may_be_earlier and self._may_hold():
            return None
        if first.failure.kind == pb.KIND_EXCEPTION and self._failed_in(first):
            return (self._out_of_step(first) or first) if self.look.is_over else None
        return first

    def _explain(self, victim: journal.Suspect) -> journal.Suspect | None:
        suspects = list(self._suspects.by_rank.values())
        real = [suspect for suspect in suspects if not ordering.is_victim(suspect)]
        if prompt := [suspect for suspect in real if suspect.at <= victim.at + ordering.SETTLE_SECONDS]:
            return ordering.first_of(prompt)
        if not self._has_looked_at_all():
            return None
        if garbled := [one for one in suspects if one.failure.consequence == pb.CONSEQUENCE_MISMATCH]:
            return self._out_of_step(ordering.first_of(garbled)) or victim
        raising = self._raising()
        victims = {rank for rank, raised in raising.items() if consequences.is_one(raised.consequence)}
        leaving = self._leaving() - victims
        if failing := leaving & raising.keys():  # As in `finally: destroy_process_group()`.
            return ordering.first_of([self._add_raised(rank, raising[rank]) for rank in failing])
        if (leaving or raising.keys() - victims) and self._may_hold():
            return None
        has_left = any(self._seats[rank] is Seat.FINISHED for rank in self._seats.left_at)
        if has_left and self._failed_in(victim) in COMPUTING_OPS and (found := self._out_of_step(victim)):
            return found  # Such a library takes any data for any call, and so may run one rank to its end on garbage.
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
        too = f". So did {name_ranks(ranks[1:])}" if len(ranks) > 1 else ""
        cause = f"{how} while rank {victim.failure.rank} still waited for it{too}"
        return self._suspects.add(ranks[0], pb.Failure(cause=cause, kind=pb.KIND_EXIT), victim.at)

    def _stuck(self, victims: set[int], has_timed_out: bool) -> journal.Suspect | None:
        """Asks who held the victims up in the waits that they have just come out of."""
        scene = self._seen.scene({*victims, *self._suspects.by_rank})
        stall = graph.diagnose(scene, _STUCK_SECONDS)
        if not stall or not (has_timed_out or stall.kind is StallKind.STOPPED):
            return None
        stall = dataclasses.replace(stall, since=max(stall.since, self._seen.began))
        is_vague = any(wait.op == SOME_COLLECTIVE and not wait.group for wait in stall.waits.values())
        if is_vague and stall.kind is StallKind.CYCLE:  # That may be only what we do not know of some rank's wait.
            stall = dataclasses.replace(
                stall, kind=StallKind.NOBODY, culprits=[], others=sorted(stall.ranks), is_tie=False
            )
        if len(stall.ranks) == 1 and stall.kind is StallKind.NOBODY:
            return None  # It has waited for something else than a peer.
        culprit = scene.of(stall.ranks[0])
        if stall.kind is StallKind.ABSENT and (culprit.process is RunState.ENDED or not culprit.is_readable):
            return None  # It has left; or we cannot see into it, and it may be about to time out itself.
        return self._hung(words.describe(stall, scene, self.look, self._seats.host(stall.ranks[0])))

    def _failed_in(self, suspect: journal.Suspect) -> str:
        return self._seen.told.get(suspect.failure.rank, UNSEEN).place.failed_in

    def _out_of_step(self, first: journal.Suspect) -> journal.Suspect | None:
        """A rank that has failed in one collective call, while all its peers were in others, has got their data."""
        scene, failure = self._seen.scene(), first.failure
        states = {rank: state for rank, state in scene.states.items() if state.place.where}
        ops = {rank: state.place.failed_in or (state.wait.op if state.wait else "") for rank, state in states.items()}
        ops |= {rank: words.FINISHED for rank, state in scene.states.items() if state.process is RunState.ENDED}
        sides = set(ops.values())
        are_apart = len(sides) > 1 and sides.isdisjoint(("", STORE_OP, *SETUP_OPS))
        if len(ops) < 2 or not (are_apart or failure.consequence == pb.CONSEQUENCE_MISMATCH):
            return None
        fault = causes.GroupFault(words.out_of_step(scene, ops), f"rank {failure.rank}")
        causes.Cause(failure.kind, failure.cause, fault).write_to(failure)
        failure.no_culprit = True
        return first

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
        return self._nobody(first.failure.rank, pb.Failure(kind=pb.KIND_SILENCE, cause=cause))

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

    def _raising(self) -> dict[int, pb.Raised]:
        raising = {rank: answer.raised for rank, answer in self.look.answers.items() if answer.raised.cause}
        return {rank: raised for rank, raised in raising.items() if self._seats[rank] in UNDECIDED}

    def _leaving(self) -> set[int]:
        seats = self._seats
        exiting = {rank for rank, state in self._seen.told.items() if state.is_leaving and seats[rank] in UNDECIDED}
        return exiting | {rank for rank in seats.left_at if seats[rank] is Seat.CLOSED}

    def _may_hold(self) -> bool:
        self._held_since = min(self._held_since, self._context.awake)
        return self._context.awake - self._held_since < _HOLD_SECONDS

    def _add_raised(self, rank: int, raised: pb.Raised) -> journal.Suspect:
        failure = pb.Failure(cause=raised.cause, traceback=raised.traceback, evidence=raised.evidence)
        failure.kind = raised.kind or pb.KIND_EXCEPTION
        failure.consequence, failure.symptom, failure.clues = raised.consequence, raised.symptom, raised.clues
        return self._suspects.add(rank, failure, self.look.at - raised.age)

    def _hung(self, stall: pb.Stall) -> journal.Suspect:
        cause = f"hung for {stall.seconds:.0f} s{f' at {stall.where}' if stall.where else ''}: {stall.why}"
        since = self._context.now - stall.seconds
        hang = pb.Failure(kind=pb.KIND_HANG, cause=cause, traceback=stall.stack, since=since)
        if stall.is_tie or not stall.ranks:
            return self._nobody(min(stall.ranks, default=0), hang)
        suspect = self._suspects.add(stall.ranks[0], pb.Failure(), self._context.now)
        failure, place = suspect.failure, self._seen.told.get(stall.ranks[0], UNSEEN).place
        failure.MergeFrom(hang)  # The rank may have reported a timeout of its own.
        failure.consequence, failure.symptom = pb.CONSEQUENCE_NONE, causes.as_symptom(place.line)
        failure.waits_on_socket = place.is_on_socket
        return suspect

    def _nobody(self, rank: int, failure: pb.Failure) -> journal.Suspect:
        failure.rank, failure.host, failure.no_culprit = rank, self._seats.host(rank), True
        return journal.Suspect(failure=failure)

    def _conclude(self, first: journal.Suspect) -> None:
        self.verdict = failure = ordering.verdict(first, self._suspects.by_rank.values())
        failure.since = failure.since or first.at
        lines = self._suspects.last_lines.of(failure.rank) or failure.last_lines[:]
        failure.last_lines[:] = (
            [] if failure.no_culprit else [one for one in lines if not consequences.is_about_a_peer(one)]
        )
        scene = self._seen.scene()
        edges = evidence.gather(scene, -math.inf)
        alive = [rank for rank in self.look.answers if rank in scene.states and self._seats[rank] in UNDECIDED]
        ops = {rank: edges[rank].wait.op if rank in edges else "" for rank in alive}
        failure.others.extend(words.positions(scene, ops))
