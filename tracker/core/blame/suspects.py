"""The seats that have failed, and the dropped members that may yet turn out to have."""

import math
from collections.abc import Sequence
from functools import partial

from tracker.core.blame import ordering
from tracker.core.group.collectives import Rounds
from tracker.core.group.seats import Seats
from tracker.core.model.context import NEVER, Context, Timer
from tracker.core.model.member import Member, Seat
from tracker.core.model.rules import Rules
from tracker_proto import kinds, limits
from tracker_proto.v1 import journal_pb2 as journal
from tracker_proto.v1 import tracker_pb2 as pb
from worker._common import consequences

PREFIX = "suspect/"


class LastLines:
    """Each rank's, from up to two senders that share a clock: its own process, and the launcher that reads it."""

    def __init__(self) -> None:
        self._relayed: dict[int, dict[str, list[tuple[float, str]]]] = {}
        self._reported: dict[int, dict[str, list[tuple[float, str]]]] = {}

    def add_relayed(self, rank: int, sender: str, lines: Sequence[pb.Line]) -> None:
        kept = self._relayed.setdefault(rank, {}).setdefault(sender, [])
        kept += [(line.time, line.text) for line in lines]
        del kept[: -limits.LAST_LINES]

    def add_reported(self, rank: int, sender: str, lines: Sequence[pb.Line]) -> None:
        """These came with the failure itself, ahead of any backlog, so they replace that sender's relayed ones."""
        if lines:
            self._reported.setdefault(rank, {})[sender] = [(line.time, line.text) for line in lines]

    def of(self, rank: int) -> list[str]:
        by_sender = self._relayed.get(rank, {}) | self._reported.get(rank, {})
        merged = sorted((line for lines in by_sender.values() for line in lines), key=lambda line: line[0])
        return [text for _, text in merged[-limits.LAST_LINES :]]


class Suspects:
    def __init__(self, context: Context, rules: Rules, seats: Seats, rounds: Rounds) -> None:
        self._context = context
        self._rules = rules
        self._seats = seats
        self._rounds = rounds
        self.by_rank: dict[int, journal.Suspect] = {}
        self.last_lines = LastLines()
        self.drops: dict[Member, Timer] = {}

    def add(self, rank: int, failure: pb.Failure, at: float, vanished: bool = False) -> journal.Suspect:
        """A seat's first report gives the cause. A later one can make it older, or explain a bare status."""
        if suspect := self.by_rank.get(rank):
            suspect.at = min(suspect.at, at)
            if suspect.failure.kind == failure.kind == pb.KIND_EXIT and consequences.is_one(failure.consequence):
                # A child cannot see its own output, but its launcher can.
                suspect.failure.consequence = failure.consequence
            elif failure.kind in kinds.OF_MACHINES and suspect.failure.kind in (pb.KIND_EXCEPTION, pb.KIND_EXIT):
                # A child that has its own connection cannot see its machine, but its launcher can.
                known = suspect.failure
                known.cause, known.kind, known.symptom = failure.cause, failure.kind, failure.symptom
                known.consequence = failure.consequence
                known.evidence.CopyFrom(failure.evidence)
        else:
            failure.rank, failure.host = rank, self._seats.host(rank)
            suspect = journal.Suspect(
                failure=failure, at=min(at, self._earlier_sign(rank, vanished)), vanished=vanished
            )
            self._seats.become(rank, Seat.FAILED)
            if child := self._seats.children.get(rank):  # Nothing more depends on its return.
                self.forget_drop(child)
        suspect.failure.last_lines[:] = self.last_lines.of(rank) or suspect.failure.last_lines[:]
        self.keep(suspect)
        return suspect

    def keep(self, suspect: journal.Suspect) -> None:
        self.by_rank[suspect.failure.rank] = suspect
        self._context.save(f"{PREFIX}{suspect.failure.rank}", suspect.SerializeToString)

    def expect_back(self, member: Member, after_our_absence: bool) -> None:
        # The members of a tracker that froze need a whole heartbeat timeout to notice.
        seconds = self._rules.resume_timeout + (self._rules.heartbeat_timeout if after_our_absence else 0)
        if self._seats.undecided(member):
            self.drops[member] = self._context.after(seconds, partial(self._vanish, member, seconds))

    def forget_drop(self, member: Member) -> None:
        self.drops.pop(member, NEVER).cancel()

    def earliest_doubt(self) -> float:
        """From when a failure could date that has not come to light. Each doubt has a timer, so it ends."""
        drops = (
            # Whoever could not reach us may hold a report of any age.
            -math.inf if member.is_unheard else member.dropped_at - ordering.DROP_HEAD_START
            for member in self.drops
            if member.dropped_at is not None
        )
        return min(min(drops, default=math.inf), self._recently_missed_at())

    def discard(self) -> None:
        for rank in self.by_rank:
            self._context.erase(f"{PREFIX}{rank}")

    def _vanish(self, member: Member, seconds: float) -> None:
        del self.drops[member]
        if member.is_unheard and member.is_child:
            return  # Dialling again takes the GIL, so it may be only busy. If it is dead, its launcher says so.
        who = "its launcher's" if member.is_launcher else "its"
        cause = f"silence: {who} connection was lost and did not return in {seconds:g} s (killed, frozen or cut off)"
        if member.is_unheard:
            cause = "not heard from since the tracker was away"
        for rank in self._seats.undecided(member):
            failure = pb.Failure(kind=pb.KIND_SILENCE, cause=cause, no_culprit=member.is_unheard)
            self.add(rank, failure, self._context.now, vanished=True)

    def _earlier_sign(self, rank: int, vanished: bool) -> float:
        """The drop that came before a failure, or the leaving that broke a collective: peers saw those at once."""
        speaker = self._seats.speaker(rank)
        # That a child has yet to return to a tracker that was away says nothing. Its launcher's report has the date.
        dropped = [speaker, self._seats.owner_of[rank]] if vanished else [] if speaker.is_unheard else [speaker]
        signs = [member.dropped_at - ordering.DROP_HEAD_START for member in dropped if member.dropped_at is not None]
        return min([*signs, self._recently_missed_at() if rank == self._rounds.missed else math.inf])

    def _recently_missed_at(self) -> float:
        rank = self._rounds.missed
        if rank is None or self._seats[rank] is not Seat.CLOSED:
            return math.inf
        at = self._seats.left_at.get(rank, -math.inf)
        return at if self._context.now - at < self._rules.resume_timeout else math.inf
