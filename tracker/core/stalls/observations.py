"""What is known of each rank: what its watcher has said, and what the tracker sees in its own barriers and store."""

import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from tracker.core.group.collectives import Rounds
from tracker.core.group.seats import UNDECIDED, Seats
from tracker.core.group.store import Store
from tracker.core.model.context import NEVER, Context, Timer
from tracker.core.model.member import Member, Seat
from tracker.core.progress.steps import JobSteps
from tracker.core.stalls import waits
from tracker.core.stalls.facts import UNKNOWN, Doing, Observation, Wait
from tracker_proto.errors import ProtocolError
from tracker_proto.v1 import tracker_pb2 as pb
from worker._probe.waits import FIRST_OPS, STORE_OP

OUR_GROUP = "the tracker's"
MEMBERS_LOOKED_AT = 256
_ANSWER_SECONDS = 2.0
_ANSWERS_PER_SECOND = 2000
_OLDEST = 1e9
_SET_UP_ROUNDS = 2
_WRITES = (pb.StoreCall.SET, pb.StoreCall.ADD, pb.StoreCall.APPEND, pb.StoreCall.PUSH, pb.StoreCall.DELETE)
_CAN_WAIT = (Doing.MOVING, Doing.OUTSIDE, Doing.WAITING, Doing.UNKNOWN)


@dataclasses.dataclass(eq=False)
class Look:
    """One round of asking for stacks, for the tracker itself or for an operator."""

    unanswered: dict[Member, list[int]]
    at: float
    is_partial: bool = False
    on_over: Callable[["Look"], None] | None = None
    """It takes the answers to an operator."""
    request: pb.Look = dataclasses.field(default_factory=pb.Look)
    asked: list[int] = dataclasses.field(default_factory=list)
    answers: dict[int, pb.Activity] = dataclasses.field(default_factory=dict)
    answered: list[Member] = dataclasses.field(default_factory=list)
    is_over: bool = False
    was_cut_short: bool = False
    """Its generation was replaced before all had answered."""
    timer: Timer = dataclasses.field(default_factory=lambda: NEVER)

    def stack(self, rank: int) -> str:
        answer = self.answers.get(rank, pb.Activity())
        return "\n".join(filter(None, (answer.stack, answer.more_stacks)))


class Observations:
    def __init__(self, context: Context, seats: Seats, rounds: Rounds, store: Store, steps: JobSteps) -> None:
        self._context = context
        self._seats = seats
        self._rounds = rounds
        self._store = store
        self.steps = steps
        self.began = context.awake
        self.told: dict[int, Observation] = {}
        self.last_waits: dict[int, Observation] = {}
        self.leaving: set[int] = set()
        self.pids: dict[int, int] = {}
        self._wrote_at: dict[int, float] = {}
        self._looks: dict[int, Look] = {}
        self._numbers = itertools.count(1)

    @property
    def is_setting_up(self) -> bool:
        """Whether a rank was last seen waiting for its framework's group to form."""
        return any(one.doing is Doing.WAITING and one.wait.op in FIRST_OPS for one in self.told.values())

    @property
    def has_surely_advanced(self) -> bool:
        """A step that is only guessed does not count here, because it must never bring a kill on."""
        return self.steps.is_sure or any(one.has_advanced for one in self.told.values())

    def hear(self, member: Member, seen: pb.Seen) -> None:
        if any(activity.seat >= member.join.seats or activity.state > Doing.DEBUGGED.value for activity in seen.seats):
            raise ProtocolError("an activity names a seat or a state that does not exist")
        look = self._looks.get(seen.request)
        for activity in seen.seats:
            rank = member.rank + activity.seat
            if activity.pid and not member.is_child:  # Otherwise it brings only a stack.
                self._note(rank, activity)
            if look and not ((earlier := look.answers.get(rank)) and (earlier.stack or earlier.profile)):
                look.answers[rank] = activity
        if look and not seen.more and look.unanswered.pop(member, None):
            look.answered.append(member)
            if not look.unanswered:
                self._end_look(seen.request)

    def hear_call(self, rank: int, call: pb.StoreCall) -> None:
        """A rank that writes to the store shows life, as one that prints does. One that only reads may be polling."""
        if rank in self.told and call.op in _WRITES:
            self._wrote_at[rank] = self._context.awake

    def look(self, ranks: Iterable[int], *, for_blame: bool = False, at_all: bool = False) -> Look:
        """Asks about these ranks, in their order. Unless `at_all`, only as many members as make a fair sample."""
        look = self._plan_look(ranks, math.inf if at_all else MEMBERS_LOOKED_AT)
        look.request.for_blame, look.request.brief = for_blame, len(look.unanswered) > MEMBERS_LOOKED_AT
        self._begin_look(look, _ANSWER_SECONDS + len(look.unanswered) / _ANSWERS_PER_SECOND)
        return look

    def look_for_operator(self, ranks: Iterable[int], seconds: float, on_over: Callable[[Look], None]) -> None:
        look = self._plan_look(ranks, math.inf)
        look.on_over = on_over
        self._begin_look(look, seconds)

    def profile(self, ranks: Sequence[int], seconds: float, timeout: float, on_over: Callable[[Look], None]) -> None:
        """Of a large job, it asks only as many members as make a fair sample."""
        look = self._plan_look(ranks, MEMBERS_LOOKED_AT)
        look.on_over, look.request.profile_seconds = on_over, seconds
        look.asked = sorted({rank for own in look.unanswered.values() for rank in own})
        self._begin_look(look, seconds + timeout)

    def ask_again(self, member: Member) -> None:
        """A question may have been lost with its earlier stream, and then it would seem silent."""
        for look in self._looks.values():
            if member in look.unanswered:
                self._ask([member], look)

    def discard(self) -> None:
        for number, look in list(self._looks.items()):
            look.was_cut_short = True
            self._end_look(number)

    def _plan_look(self, ranks: Iterable[int], most_members: float) -> Look:
        asked: defaultdict[Member, list[int]] = defaultdict(list)
        is_partial = False
        for rank in ranks:
            for member in self._sources(rank):
                if member in asked or len(asked) < most_members:
                    asked[member].append(rank)
                else:
                    is_partial = True
            if is_partial:
                break
        return Look(dict(asked), self._context.now, is_partial)

    def _begin_look(self, look: Look, seconds: float) -> None:
        look.request.request = number = next(self._numbers)
        self._looks[number] = look
        if look.unanswered:
            self._ask(list(look.unanswered), look)
            look.timer = self._context.after(seconds, lambda: self._end_look(number))
        else:
            self._end_look(number)

    def _ask(self, members: list[Member], look: Look) -> None:
        """Only an operator's look names seats. A stall's wants to know of the culprit's neighbours too."""
        whole = []
        for member in members:
            if look.on_over and len(ranks := look.unanswered[member]) < member.join.seats:
                narrow = pb.Down(look=look.request)
                narrow.look.seats.extend(rank - member.rank for rank in ranks)
                self._context.send([member], narrow)
            else:
                whole.append(member)
        self._context.send(whole, pb.Down(look=look.request))

    def _sources(self, rank: int) -> list[Member]:
        """Who can give a rank's stack: its launcher, and its own library unless a probe does it better."""
        owner, speaker = self._seats.owner_of[rank], self._seats.speaker(rank)
        sources = [owner] if owner.is_launcher else []
        if not speaker.is_launcher and not (sources and self.told.get(rank, UNKNOWN).is_sampled):
            sources.append(speaker)
        is_there = self._seats[rank] in UNDECIDED
        return [one for one in sources if is_there and one.has_stream and one.dropped_at is None and not one.left]

    def all(self) -> dict[int, Observation]:
        seen, rounds, seats = dict(self.told), self._rounds, self._seats
        moved_at, has_stepped = max(rounds.finished_at, self.steps.stepped_at), self.steps.stepped_at > -math.inf
        for rank, one in self.told.items():
            # Samples may all fall on one line between steps or our collectives, yet the ranks have moved to make one.
            if (since := min(one.standing_since, one.in_place_since)) < moved_at or (has_stepped and since < math.inf):
                seen[rank] = dataclasses.replace(
                    one,
                    standing_since=max(one.standing_since, moved_at),
                    in_place_since=max(one.in_place_since, moved_at),
                    has_advanced=one.has_advanced or has_stepped,
                )
        for rank, at in self._wrote_at.items():
            if (known := seen.get(rank)) and known.silent_since < at:
                seen[rank] = dataclasses.replace(known, silent_since=at)
        seen |= waits.proven_by_counts(seen)
        for rank, since in (
            wait for member in self._store.waiters for wait in self._store.waiting_ranks(member).items()
        ):
            # Where we can see the main thread, we go by that. Another thread may wait for a key all its life.
            if (one := seen.get(rank, UNKNOWN)).doing in _CAN_WAIT and not one.is_sampled:
                seen[rank] = _waiting(one, Wait(STORE_OP), since)
        ours = Wait(rounds.what, OUR_GROUP, number=rounds.next + 1)
        unseen = _waiting(UNKNOWN, ours, rounds.opened_at)
        for rank in rounds.arrivals:
            if (one := seen.get(rank, UNKNOWN)).doing in _CAN_WAIT:
                seen[rank] = unseen if one is UNKNOWN else _waiting(one, ours, rounds.opened_at)
        for rank, at in seats.left_at.items():
            if seats[rank] is Seat.FINISHED:
                seen[rank] = Observation(Doing.ENDED, self._context.awake - (self._context.now - at), is_sampled=True)
        return seen

    def _note(self, rank: int, activity: pb.Activity) -> None:
        now = self._context.awake

        def began(seconds: float) -> float:
            return now - seconds if 0 < seconds < _OLDEST else math.inf

        self.told[rank] = one = Observation(
            Doing(activity.state),
            min(began(activity.age), now),
            _read_wait(activity.wait),
            dict(activity.counts),
            activity.where,
            began(activity.quiet),
            began(activity.standing),
            activity.is_sampled,
            activity.where_digest,
            in_place_since=began(activity.in_place),
            is_idle=activity.is_idle,
            silent_since=began(activity.silent) if activity.HasField("silent") else -math.inf,
            untouched_since=min(began(activity.untouched), now) if activity.HasField("untouched") else -math.inf,
            has_advanced=activity.has_advanced or self._rounds.next > _SET_UP_ROUNDS,
            counted_groups=tuple(activity.counted_groups),
            counts_batches=activity.counts_batches,
            lock_file=activity.lock_file,
            recorder_variable=activity.recorder_variable,
        )
        self.pids[rank] = activity.pid
        if one.doing is Doing.WAITING:
            self.last_waits[rank] = one
        (self.leaving.add if activity.is_leaving else self.leaving.discard)(rank)

    def _end_look(self, number: int) -> None:
        look = self._looks.pop(number)
        look.is_over = True
        look.timer.cancel()
        if look.on_over:  # An operator's timeout may be very short, so a missing answer says nothing of the rank.
            look.on_over(look)
            return
        for member, ranks in look.unanswered.items():
            for rank in ranks:
                # What it last said may be long out of date. It is put right by whatever it says next.
                if rank in self.told and not member.is_child and rank not in look.answers:
                    self.told[rank] = unheard(self.told[rank], Doing.SILENT)


def unheard(last: Observation, doing: Doing) -> Observation:
    """For a rank whose last word may be out of date. Its counts are kept, since they are what the others wait on."""
    return Observation(
        doing, -math.inf, counts=last.counts, counted_groups=last.counted_groups, is_sampled=doing is Doing.SILENT
    )


def _read_wait(wait: pb.Wait) -> Wait:
    members = tuple(range(span.start, span.stop, span.step or 1) for span in wait.members)
    sends_to, receives_from = tuple(wait.sends_to), tuple(wait.receives_from)
    if wait.HasField("peer"):
        sends_to, receives_from = ((wait.peer,), ()) if wait.op.startswith("send") else ((), (wait.peer,))
    has_started = wait.has_started if wait.HasField("has_started") else None
    return Wait(
        wait.op, wait.group, members, wait.number, wait.shape, sends_to, receives_from, wait.is_on_gpu, has_started
    )


def _waiting(one: Observation, wait: Wait, since: float) -> Observation:
    return dataclasses.replace(one, doing=Doing.WAITING, wait=wait, since=since)
