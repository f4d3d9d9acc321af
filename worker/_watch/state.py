"""The state of a rank, from its launcher to the verdict. Times are by the clock of whoever holds it."""

import enum
import math
import operator
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tracker_proto.v1 import tracker_pb2 as pb

NOT_KNOWN = math.inf
"""The time of a sign that has not been ruled out. For all we know, it goes on."""
_OLDEST = 1e9


class RunState(enum.Enum):
    """The values but the last are those of `Activity.Process`."""

    RUNNING = 0
    UNRESPONSIVE = 1
    """It is frozen or cut off, or native code holds its GIL."""
    STOPPED = 2
    DEBUGGED = 3
    ENDED = 4


class Sign(enum.IntEnum):
    ADVANCED = 0
    """A collective has begun or ended, or a counter has risen."""
    NEW_STACK = 1
    LOOP = 2
    """A `for` loop has taken a turn, with next to no CPU."""
    HELPER = 3
    """The threads or processes that it waits for have been busy."""
    DATA = 4
    """It has moved much, through files or sockets."""
    TRAFFIC = 5
    """It has moved a little, as in calls to a slow service."""
    OUTPUT = 6
    CPU = 7
    """Any of its threads or processes has used the CPU, or waited for a disk."""
    SPIN = 8
    """Its main thread has used the CPU."""
    RAN = 9
    """Its main thread has run at all."""


MOVES = (Sign.ADVANCED, Sign.NEW_STACK, Sign.DATA)
"""Without these a rank is in place, whether it sleeps, polls or spins."""
WORK = (Sign.NEW_STACK, Sign.LOOP, Sign.HELPER, Sign.DATA)


class RecordedCall(NamedTuple):
    op: str
    group: str = ""
    number: int = 0
    shape: str = ""


class Wait(NamedTuple):
    op: str
    since: float = NOT_KNOWN
    group: str = ""
    members: tuple[range, ...] = ()
    """Empty means every rank."""
    number: int = 0
    shape: str = ""
    sends_to: tuple[int, ...] = ()
    receives_from: tuple[int, ...] = ()
    is_on_gpu: bool = False
    has_started: bool | None = None
    """Whether the rank's GPU has reached the operation. Only start events tell."""

    @property
    def peers(self) -> tuple[int, ...]:
        return self.sends_to + self.receives_from


class Place(NamedTuple):
    where: str = ""
    """The user's own line that matters. It is only for showing, since `redact` may have changed it."""
    within: str = ""
    """The innermost line beneath it that tells something, where one call such as `trainer.fit()` does everything."""
    lock_file: str = ""
    is_on_socket: bool = False
    helpers_wait_in: str = ""
    """The collective in which its other processes wait for the one at `where`."""
    usual_seconds: float = 0
    """The longest that it has stood here before, and then gone on."""
    failed_in: str = ""
    """The call into a framework that it has raised or crashed in."""
    digest: str = ""
    """Of `where`. The tracker takes it before `redact` does its work."""

    @property
    def line(self) -> str:
        """Equal for ranks on the same line."""
        return self.digest or self.where


# The tracker decodes every rank's state, and plain tables are several times as quick as an enum's own look-up.
_SIGNS = {sign.value: sign for sign in Sign}
_RUN_STATES = {number: RunState[name] for name, number in pb.Activity.Process.items()}
_place_fields = operator.attrgetter(*Place._fields)


@dataclass(frozen=True, slots=True)
class RankState:
    process: RunState = RunState.RUNNING
    place: Place = Place()  # noqa: RUF009  It is immutable.
    wait: Wait | None = None
    last: Mapping[Sign, float] = field(default_factory=dict)
    counts: Mapping[str, int] = field(default_factory=dict)
    """Operations begun, by group."""
    counted_groups: tuple[str, ...] = ()
    """The groups in which every member must reach the same count."""
    counts_batches: bool = False
    """Its counts include batches of sends and receives, so those of a pipeline's stages differ."""
    calls: tuple[RecordedCall, ...] = ()
    """Its last few collectives."""
    recorder_variable: str = ""
    """The variable that would turn its flight recorder on, if that is off."""
    timed_out_since: float = NOT_KNOWN
    """The start of a wait that its watchdog has given up on."""
    is_readable: bool = False
    """Its stack can be read, so a wait would have been seen."""
    is_leaving: bool = False

    def last_of(self, *signs: Sign) -> float:
        latest = -math.inf
        for sign in signs:  # This is the diagnosis's innermost loop, and `max` would take thrice as long.
            if (at := self.last.get(sign, NOT_KNOWN)) > latest:
                latest = at
        return latest

    def settled(self, cutoff: float) -> "RankState":
        """Only what has held since `cutoff`, so that it stays the same for as long as the rank goes on as it does."""
        wait = self.wait if self.wait and self.wait.since <= cutoff else None
        last = {sign: at for sign, at in self.last.items() if at <= cutoff}
        if self.process is RunState.RUNNING and not (wait or last.keys() & {Sign.ADVANCED, Sign.RAN}):
            last = {}
        return replace(self, wait=wait, last=last)

    def encode(self, now: float) -> pb.Activity:
        activity = pb.Activity(
            process=pb.Activity.Process.Value(self.process.name),
            ages={sign: min(max(now - at, 0), _OLDEST) for sign, at in self.last.items() if at < NOT_KNOWN},
            counts=self.counts,
            counted_groups=self.counted_groups,
            counts_batches=self.counts_batches,
            calls=[pb.Activity.Call(**call._asdict()) for call in self.calls],
            recorder_variable=self.recorder_variable,
            timed_out_for=max(now - self.timed_out_since, 0),
            is_readable=self.is_readable,
            is_leaving=self.is_leaving,
            **self.place._asdict(),
        )
        if wait := self.wait:
            fields = wait._asdict()
            fields["members"] = [pb.Wait.Span(start=one.start, stop=one.stop, step=one.step) for one in wait.members]
            activity.wait.CopyFrom(pb.Wait(age=max(now - fields.pop("since"), 0), **fields))
        return activity

    @classmethod
    def decode(cls, activity: pb.Activity, now: float) -> "RankState":
        """Raises KeyError for a sign or a process that does not exist."""
        ages = activity.ages
        return cls(
            _RUN_STATES[activity.process],
            Place._make(_place_fields(activity)),
            _decode_wait(activity.wait, now) if activity.wait.op else None,
            {_SIGNS[sign]: _began(ages[sign], now) for sign in ages},
            dict(activity.counts),
            tuple(activity.counted_groups),
            activity.counts_batches,
            tuple(RecordedCall(call.op, call.group, call.number, call.shape) for call in activity.calls),
            activity.recorder_variable,
            _began(activity.timed_out_for, now) if activity.timed_out_for else NOT_KNOWN,
            activity.is_readable,
            activity.is_leaving,
        )


def _decode_wait(told: pb.Wait, now: float) -> Wait:
    return Wait(
        told.op,
        _began(told.age, now),
        told.group,
        tuple(range(span.start, span.stop, span.step or 1) for span in told.members),
        told.number,
        told.shape,
        tuple(told.sends_to),
        tuple(told.receives_from),
        told.is_on_gpu,
        told.has_started if told.HasField("has_started") else None,
    )


def _began(age: float, now: float) -> float:
    return now - age if 0 <= age <= _OLDEST else NOT_KNOWN
