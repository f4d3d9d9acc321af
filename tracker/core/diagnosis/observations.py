"""What is known of each rank: what its watcher has said, and what the tracker sees in its own barriers and store."""

import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence

from tracker.core.diagnosis.scene import UNSEEN, Scene
from tracker.core.group.collectives import Rounds
from tracker.core.group.seats import UNDECIDED, Seats
from tracker.core.group.store import Store
from tracker.core.model.context import NEVER, Context, Timer
from tracker.core.model.member import Member, Seat
from tracker.core.progress.steps import JobSteps
from tracker_proto.errors import ProtocolError
from tracker_proto.v1 import tracker_pb2 as pb
from worker._probe.waits import FIRST_OPS, SETUP_OPS, STORE_OP
from worker._watch.state import NOT_KNOWN, RankState, RunState, Sign, Wait

OUR_GROUP = "the tracker's"
_MEMBERS_LOOKED_AT = 256
_ANSWER_SECONDS = 2.0
_ANSWERS_PER_SECOND = 2000
_SET_UP_COLLECTIVES = 8  # DDP's constructor and a few barriers take as many, before the first step.
_WRITES = (pb.StoreCall.SET, pb.StoreCall.ADD, pb.StoreCall.APPEND, pb.StoreCall.PUSH, pb.StoreCall.DELETE)
_OnOver = Callable[["Look"], None]


@dataclasses.dataclass(eq=False)
class Look:
    """One round of asking for stacks, for the tracker itself or for an operator."""

    unanswered: dict[Member, list[int]]
    at: float
    is_partial: bool = False
    on_over: _OnOver | None = None
    """It takes the answers to an operator."""
    request: pb.Look = dataclasses.field(default_factory=pb.Look)
    asked: list[int] = dataclasses.field(default_factory=list)
    """The ranks of a profile's sample."""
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
        self._steps = steps
        self.began = context.awake
        self.told: dict[int, RankState] = {}
        self.timed_out: set[int] = set()
        self._last_waits: dict[int, RankState] = {}
        self.pids: dict[int, int] = {}
        self._wrote_at: dict[int, float] = {}
        self._looks: dict[int, Look] = {}
        self._numbers = itertools.count(1)

    @property
    def is_setting_up(self) -> bool:
        """Whether a rank was last seen waiting for its framework's group to form."""
        return any(one.wait and one.wait.op in FIRST_OPS for one in self.told.values())

    def hear(self, member: Member, seen: pb.Seen) -> None:
        if any(activity.seat >= member.join.seats for activity in seen.seats):
            raise ProtocolError("an activity names a seat that does not exist")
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
        look = self._plan_look(ranks, math.inf if at_all else _MEMBERS_LOOKED_AT, pb.Look(for_blame=for_blame))
        look.request.brief = len(look.unanswered) > _MEMBERS_LOOKED_AT
        self._begin_look(look, _ANSWER_SECONDS + len(look.unanswered) / _ANSWERS_PER_SECOND)
        return look

    def look_for_operator(self, ranks: Iterable[int], seconds: float, with_locals: bool, on_over: _OnOver) -> None:
        self._begin_look(self._plan_look(ranks, math.inf, pb.Look(with_locals=with_locals), on_over), seconds)

    def profile(self, ranks: Sequence[int], seconds: float, timeout: float, on_over: _OnOver) -> None:
        """Of a large job, it asks only as many members as make a fair sample."""
        look = self._plan_look(ranks, _MEMBERS_LOOKED_AT, pb.Look(profile_seconds=seconds), on_over)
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

    def _plan_look(
        self, ranks: Iterable[int], most_members: float, request: pb.Look, on_over: _OnOver | None = None
    ) -> Look:
        asked: defaultdict[Member, dict[int, None]] = defaultdict(dict)
        is_partial = False
        for rank in ranks:
            for member in self._sources(rank):
                if member in asked or len(asked) < most_members:
                    asked[member][rank] = None
                else:
                    is_partial = True
            if is_partial:
                break
        unanswered = {member: list(own) for member, own in asked.items()}
        return Look(unanswered, self._context.now, is_partial, on_over, request)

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
        if self._seats[rank] not in UNDECIDED:
            return []
        owner, speaker = self._seats.owner_of[rank], self._seats.speaker(rank)
        sources = [owner] if owner.is_launcher else []
        if not speaker.is_launcher and not (sources and self.told.get(rank, UNSEEN).is_readable):
            sources.append(speaker)
        return [one for one in sources if one.has_stream and one.dropped_at is None and not one.left]

    def scene(self, victims: Collection[int] = ()) -> Scene:
        """`victims` have failed for want of a peer."""
        context, rounds, seats, states = self._context, self._rounds, self._seats, dict(self.told)
        begun = max((sum(state.counts.values()) for state in states.values()), default=0)
        for rank, at in seats.left_at.items():
            if seats[rank] is Seat.FINISHED:
                last = dict.fromkeys(Sign, context.awake - (context.now - at))
                states[rank] = RankState(RunState.ENDED, last=last, is_readable=True, is_leaving=True)
        has_advanced = max(begun, rounds.next) > _SET_UP_COLLECTIVES or self._steps.stepped_at > -math.inf
        has_left = sum(state.is_leaving for state in states.values()) >= len(seats) / 2
        # Where nothing is counted, any wait after the set-up shows that the ranks have met.
        has_waited = any(
            one.wait and one.wait.op not in (*SETUP_OPS, STORE_OP) for one in states.values() if not one.counts
        )
        return Scene(
            states,
            len(seats),
            context.awake,
            is_training=has_advanced and not (has_left or _is_last(self._steps.now())),
            has_communicated=begun > 1 or bool(rounds.last) or has_waited,
            met_at=rounds.finished_at,
            stepped_at=self._steps.stepped_at,
            wrote_at=self._wrote_at,
            our_waits=self._our_waits(),
            victims={rank: self._last_wait(rank) for rank in victims},
            sidecars=seats.sidecars,
        )

    def _our_waits(self) -> dict[int, Wait]:
        store, rounds = self._store, self._rounds
        keys = {rank: since for member in store.waiters for rank, since in store.waiting_ranks(member).items()}
        # Where we can see the main thread, we go by that. Another thread may wait for a key all its life.
        waits = {rank: Wait(STORE_OP, at) for rank, at in keys.items() if not self.told.get(rank, UNSEEN).is_readable}
        return waits | dict.fromkeys(rounds.arrivals, Wait(rounds.what, rounds.opened_at, OUR_GROUP))

    def _last_wait(self, rank: int) -> Wait | None:
        earlier = self._last_waits.get(rank)
        return earlier.wait if earlier and earlier.counts == self.told[rank].counts else None

    def _note(self, rank: int, activity: pb.Activity) -> None:
        try:
            self.told[rank] = state = RankState.decode(activity, self._context.awake)
        except KeyError:
            raise ProtocolError("an activity names a state or a sign that does not exist") from None
        self.pids[rank] = activity.pid
        if state.wait:
            self._last_waits[rank] = state
        if state.timed_out_since < NOT_KNOWN:
            self.timed_out.add(rank)
        else:
            self.timed_out.discard(rank)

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
                    self.told[rank] = unheard(self.told[rank], RunState.UNRESPONSIVE)


def unheard(last: RankState, process: RunState) -> RankState:
    """For a rank whose last word may be out of date. Its counts are kept, since they are what the others wait on."""
    is_readable = process is RunState.UNRESPONSIVE
    return RankState(
        process, last=UNSEEN.last, counts=last.counts, counted_groups=last.counted_groups, is_readable=is_readable
    )


def _is_last(steps: pb.Steps) -> bool:
    """Whether no further step will be shown. A count from 0 never shows its total."""
    is_whole = steps.HasField("left") and steps.source > pb.Steps.COLLECTIVES
    return is_whole and steps.left < max(steps.stride, 1) + (1 if steps.first.step == 0 else 0)
