"""Turns one seat's samples, use of the machine and output into the Activity that the tracker is told, with no I/O."""

import collections
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from tracker_proto import limits
from tracker_proto.v1 import tracker_pb2 as pb
from worker._common import stacks
from worker._common.procfs import Usage
from worker._common.ranks import as_spans
from worker._common.text import cut, cut_middle, encodable
from worker._probe.waits import COMPUTING_OPS, Frame

SILENT_SECONDS = 2.5
_BUSY_CPU_SHARE = 0.04  # An idle rank still uses up to a hundredth of a core, which /proc counts in steps of that size.
_BUSY_BYTES_PER_SECOND = 32 * limits.KIB
_PACE_SAMPLES = 60
_PACE_STEP = 0.15
_State = pb.Activity
_T = TypeVar("_T")
WRONG_DATA = (LookupError, TypeError, ValueError, AttributeError, OverflowError, RecursionError)


@dataclass
class Sample:
    """What `Sampler.sample` gives, checked."""

    stack: list[Frame] = field(default_factory=list)
    threads: list[list[Frame]] = field(default_factory=list)
    wait: pb.Wait | None = None
    waited: float = 0
    still: float = 0
    standing: float = 0
    counts: dict[str, int] = field(default_factory=dict)
    waiting_share: float = 0
    has_framework: bool = False
    is_leaving: bool = False
    raised: pb.Raised | None = None
    shows_waits: bool = True
    """False if a reader that finds waits has stopped. That the sample has no wait then proves nothing."""

    @classmethod
    def read(cls, message: Mapping[str, Any], earlier_stack: list[Frame]) -> "Sample":
        """A value that is missing or wrong counts as not known, and the rest of the sample is kept."""

        def take(key: str, read: Callable[[Any], _T], unknown: _T) -> _T:
            try:
                return read(message[key])
            except WRONG_DATA:
                return unknown

        return cls(
            stack=take("stack", _stack, []) if "stack" in message else earlier_stack,
            threads=take("threads", lambda threads: [_stack(stack) for stack in threads], []),
            wait=take("wait", _wait, None),
            waited=take("wait", lambda wait: _seconds(wait["age"]), 0.0),
            still=take("still", _seconds, 0.0),
            standing=take("standing", _seconds, 0.0),
            counts=take("counts", _counts, {}),
            waiting_share=min(take("waiting_share", _seconds, 0.0), 1),
            has_framework=take("has_framework", bool, False),
            is_leaving=take("is_leaving", bool, False),
            raised=take("raised", read_raised, None),
            shows_waits="standing" in message and "still" in message,
        )


def describe_stopped(subject: str, error: str) -> str:
    """Words the notice that one of the probe's readers has stopped."""
    return f"the probe has stopped reading {_name(subject)}, after {_name(error)}. The job goes on"


def read_raised(raised: Mapping[str, Any] | None) -> pb.Raised | None:
    if not raised:
        return None
    return pb.Raised(
        cause=encodable(cut(raised["cause"], limits.CAUSE_CHARS)),
        traceback=encodable(cut_middle(raised.get("traceback", ""), limits.TRACEBACK_CHARS)),
        age=_seconds(raised["age"]),
        is_uncaught=bool(raised["is_uncaught"]),
    )


class Observer:
    def __init__(self, seat: int, pid: int, report_after: float, now: float) -> None:
        self.seat = seat
        self.pid = pid
        self.sample = Sample()
        self._report_after = report_after
        self._is_sampled = self._is_probed = False
        self._heard_at = self._printed_at = now
        self._usage: tuple[float, Mapping[int, Usage]] = now, {}
        self._quiet_since = self._stopped_at = math.inf
        self._is_traced = False
        self._pace: collections.deque[tuple[float, float]] = collections.deque(maxlen=_PACE_SAMPLES)
        self._told: object = None
        self._told_share: float | None = None

    def hear(self, sample: Sample, now: float, *, is_routine: bool, is_probed: bool = True) -> None:
        """A probe reports every second, so its silence means something. Samples from outside come when they come."""
        self.sample, self._heard_at, self._is_sampled, self._is_probed = sample, now, sample.shows_waits, is_probed
        if is_routine:
            self._pace.append((sample.waiting_share, sample.still))

    def lose_probe(self) -> None:
        self._is_sampled = self._is_probed = False
        self.sample = Sample()

    def printed(self, now: float) -> None:
        self._printed_at = now

    def needs_usage(self, now: float) -> bool:
        sample = self.sample
        return not self._is_probed or max(sample.still, sample.standing, sample.waited) + now - self._heard_at >= 1

    def use(self, family: Mapping[int, Usage], now: float) -> None:
        """Takes the usage of the seat's process and its descendants, by pid. It is empty if it was not read."""
        (read_at, earlier), self._usage = self._usage, (now, family)
        if (known := family.keys() & earlier.keys()) and (seconds := now - read_at) > 0:
            cpu = sum(family[pid].cpu_seconds - earlier[pid].cpu_seconds for pid in known)
            io = sum(family[pid].io_bytes - earlier[pid].io_bytes for pid in known)
            is_busy = cpu > _BUSY_CPU_SHARE * seconds or io > _BUSY_BYTES_PER_SECOND * seconds
            is_busy |= any(one.state == "D" for one in family.values())  # One long write counts only once it is over.
            self._quiet_since = math.inf if is_busy else min(self._quiet_since, read_at)
            if is_busy and self._is_sampled and not (self._is_probed or self.sample.is_leaving):
                self.lose_probe()  # A stack that was read from outside holds only while the process is at rest.
                self._heard_at = now
        else:
            self._quiet_since = math.inf
        states = {one.state for one in family.values()}
        self._is_traced = "t" in states
        is_stopped = "T" in states and (not self._is_probed or now - self._heard_at > 1.2)
        self._stopped_at = (
            min(self._stopped_at, self._heard_at + 1 if self._is_probed else now) if is_stopped else math.inf
        )

    def is_unresponsive(self, now: float) -> bool:
        return self._is_probed and now - self._heard_at > SILENT_SECONDS

    def quiet_for(self, now: float) -> float:
        return max(now - self._quiet_since, 0)

    def activity(self, now: float) -> pb.Activity:
        sample, lag, quiet = self.sample, now - self._heard_at, self.quiet_for(now)
        state, age = self._state(now)
        standing = quiet if state == _State.SILENT else sample.standing + lag if self._is_sampled else 0
        activity = pb.Activity(
            seat=self.seat,
            state=state,
            age=age,
            quiet=quiet,
            standing=min(standing, quiet, sample.still + lag, now - self._printed_at),
            wait=sample.wait if state == _State.WAITING else None,
            counts=sample.counts,
            is_sampled=self._is_sampled,
            waiting_share=self._told_share,
            pid=self.pid,
            where=stacks.where(sample.stack),
            is_leaving=sample.is_leaving,
            raised=sample.raised,
        )
        if sample.raised:
            activity.raised.age += lag
        return activity

    def change(self, now: float) -> pb.Activity | None:
        """Returns what the tracker does not know yet. A rank that keeps moving, or keeps still, has nothing to tell."""
        share, told = self._waiting_share(), self._told_share
        if share is None or told is None or abs(share - told) > _PACE_STEP:
            self._told_share = share
        (state, age), sample, after = self._state(now), self.sample, self._report_after
        is_quiet = self.quiet_for(now) >= after
        is_standing = is_quiet and min(sample.standing, sample.still, now - self._printed_at) >= after
        is_moving = age < after and state not in (_State.STOPPED, _State.DEBUGGED)
        counts = sample.still >= after and sample.counts
        details = () if is_moving else (state, sample.wait, counts, is_quiet, is_standing and sample.stack)
        summary = self.pid, self._is_sampled, self._told_share, sample.is_leaving, details
        if summary == self._told:
            return None
        self._told = summary
        activity = self.activity(now)
        activity.ClearField("raised")
        if is_moving:
            activity.state = _State.MOVING
        # An age is told only once it is long enough that its end will be told too.
        activity.quiet *= is_quiet
        activity.standing *= is_standing or (is_quiet and state == _State.SILENT)
        return activity

    def forget_told(self) -> None:
        self._told = None

    def _state(self, now: float) -> tuple["pb.Activity.State.ValueType", float]:
        sample, lag = self.sample, now - self._heard_at
        if self._is_traced or stacks.is_in_debugger(sample.stack):
            return _State.DEBUGGED, sample.still + lag
        if self._stopped_at < math.inf:
            return _State.STOPPED, max(now - self._stopped_at, 0)
        if self.is_unresponsive(now):
            return _State.SILENT, sample.still + lag
        if sample.wait and sample.wait.op not in COMPUTING_OPS:
            return _State.WAITING, sample.waited + lag
        if sample.wait and (quiet := self.quiet_for(now)):
            return _State.WAITING, min(sample.waited + lag, quiet + 1, now - self._printed_at)
        # A main thread that does not run is not moving, whatever collectives another thread completes.
        return _State.OUTSIDE, max(sample.still, sample.standing) + lag

    def _waiting_share(self) -> float | None:
        """It is known only after a minute of steps. One long wait is a stall or a checkpoint, and gives no share."""
        if len(self._pace) < _PACE_SAMPLES or max(still for _, still in self._pace) > _PACE_SAMPLES / 2:
            return None
        return sum(share for share, _ in self._pace) / _PACE_SAMPLES


def _wait(wait: Mapping[str, Any]) -> pb.Wait:
    spans = as_spans(sorted(map(_count, wait.get("members") or ())))
    return pb.Wait(
        op=_name(wait["op"]),
        group=_name(wait.get("group", "")),
        members=[pb.Wait.Span(start=span.start, stop=span.stop, step=span.step) for span in spans],
        number=wait.get("number", 0),
        shape=_name(wait.get("shape", "")),
        peer=wait.get("peer"),
    )


def _stack(frames: Sequence[Any]) -> list[Frame]:
    return [(_name(file, 4096), _count(line), _name(function)) for file, line, function in frames]


def _name(text: str, most: int = limits.NAME_BYTES) -> str:
    return encodable(text[:most]).replace("\0", "")


def _counts(counts: Mapping[str, int]) -> dict[str, int]:
    return {_name(name): _count(number) for name, number in list(counts.items())[: limits.SEEN_GROUPS]}


def _count(number: int) -> int:
    if not 0 <= number < 2**63:
        raise ValueError(number)
    return int(number)


def _seconds(number: float | None) -> float:
    """A time that cannot be true, such as infinity, counts as none. A long one could have the rank killed."""
    return float(number) if number is not None and 0 <= number < 1e9 else 0.0
