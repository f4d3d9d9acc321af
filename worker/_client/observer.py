"""Turns one seat's samples, use of the machine and output into the Activity that the tracker is told, with no I/O.

A rank advances when its step or its count of collectives rises. It works when its stack keeps changing on a busy CPU,
or when it moves much data. Otherwise it is in place, whether it sleeps, polls or spins.
"""

import math
from collections.abc import Mapping

from tracker_proto import limits
from tracker_proto.v1 import tracker_pb2 as pb
from worker._client.exertion import Exertion
from worker._client.samples import Sample
from worker._common import stacks
from worker._common.procfs import Usage
from worker._common.text import cut, encodable
from worker._probe.waits import COMPUTING_OPS

SILENT_SECONDS = 2.5
_IDLE_SECONDS = 1.5
_SET_UP_COLLECTIVES = 2  # A job that has got no further than this has not begun to advance.
_State = pb.Activity


class Observer:
    def __init__(self, seat: int, pid: int, report_after: float, now: float) -> None:
        self.seat = seat
        self.pid = pid
        self.sample = Sample()
        self._report_after = report_after
        self._is_sampled = self._is_probed = False
        self._heard_at = self._printed_at = now
        self._last_line = ""
        self._stopped_at = math.inf
        self.exertion = Exertion(now)
        self._is_traced = False
        self._told: object = None

    def hear(self, sample: Sample, now: float, *, is_probed: bool = True) -> None:
        """A probe reports every second, so its silence means something. Samples from outside come when they come."""
        self.sample, self._heard_at, self._is_sampled, self._is_probed = sample, now, sample.shows_waits, is_probed
        self.exertion.woke(sample.wakes)

    def lose_probe(self) -> None:
        self._is_sampled = self._is_probed = False
        self.sample = Sample()

    def printed(self, size: int, last_line: str, now: float) -> None:
        self._printed_at, self._last_line = now, last_line or self._last_line
        self.exertion.printed(size)

    def needs_usage(self, now: float) -> bool:
        sample = self.sample
        return not self._is_probed or max(sample.still, sample.standing, sample.waited) + now - self._heard_at >= 1

    def use(self, family: Mapping[int, Usage], now: float) -> None:
        """Takes the usage of the seat's process and its descendants, by pid. It is empty if it was not read."""
        if self.exertion.use(family, now) and self._is_sampled and not (self._is_probed or self.sample.is_leaving):
            self.lose_probe()  # A stack that was read from outside holds only while the process is at rest.
            self._heard_at = now
        states = {one.state for one in family.values()}
        self._is_traced = "t" in states
        is_stopped = "T" in states and (not self._is_probed or now - self._heard_at > 1.2)
        self._stopped_at = (
            min(self._stopped_at, self._heard_at + 1 if self._is_probed else now) if is_stopped else math.inf
        )

    def is_unresponsive(self, now: float) -> bool:
        return self._is_probed and now - self._heard_at > SILENT_SECONDS

    def quiet_for(self, now: float) -> float:
        return max(now - self.exertion.quiet_since, 0)

    def lifeless_for(self, now: float) -> float:
        """How long it has shown nothing that a save would. A busy CPU is no such sign inside a collective."""
        seen = self.activity(now)
        is_seen_inside = seen.is_sampled and not seen.is_leaving
        still = seen.age if seen.state == _State.WAITING else seen.standing if is_seen_inside else seen.quiet
        return min(still, seen.silent, seen.untouched)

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
            pid=self.pid,
            where=stacks.where(sample.stack),
            is_leaving=sample.is_leaving,
            raised=sample.raised,
            in_place=self._in_place_for(now),
            is_idle=self._is_idle(now),
            silent=now - self._printed_at,
            untouched=now - self.exertion.touched_at,
            has_advanced=self._has_advanced,
            counted_groups=sample.counted_groups,
            counts_batches=sample.counts_batches,
            lock_file=sample.lock_file,
            recorder_variable=sample.recorder_variable,
            last_line=encodable(cut(self._last_line, 8 * limits.LAST_LINE_CHARS)),
        )
        if sample.raised:
            activity.raised.age += lag
        return activity

    def change(self, now: float) -> pb.Activity | None:
        """Returns what the tracker does not know yet. A rank that keeps moving, or keeps still, has nothing to tell."""
        (state, age), sample, after = self._state(now), self.sample, self._report_after
        is_quiet = self.quiet_for(now) >= after
        is_standing = is_quiet and min(sample.standing, sample.still, now - self._printed_at) >= after
        is_moving = age < after and state not in (_State.STOPPED, _State.DEBUGGED)
        counts = sample.still >= after and sample.counts
        is_in_place, is_silent = self._in_place_for(now) >= after, now - self._printed_at >= after
        place = is_in_place and (self._is_idle(now), sample.lock_file)
        details = (
            () if is_moving else (state, sample.wait, counts, is_quiet, is_standing and sample.stack, place, is_silent)
        )
        summary = self.pid, self._is_sampled, sample.is_leaving, sample.counted_groups, details
        if summary == self._told:
            return None
        self._told = summary
        activity = self.activity(now)
        activity.ClearField("raised")
        activity.ClearField("last_line")
        if is_moving:
            activity.state = _State.MOVING
        # An age is told only once it is long enough that its end will be told too.
        activity.quiet *= is_quiet
        activity.in_place *= is_in_place and not is_moving
        activity.silent *= is_silent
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

    @property
    def _has_advanced(self) -> bool:
        return sum(self.sample.counts.values()) > _SET_UP_COLLECTIVES

    def _in_place_for(self, now: float) -> float:
        if not self._is_sampled:
            return 0
        stayed = min(self.sample.in_place, self.sample.still) + now - self._heard_at
        return min(stayed, now - self.exertion.transferred_at)

    def _is_idle(self, now: float) -> bool:
        """A probe that is silent cannot say how busy the main thread is, and then the whole process must tell."""
        return self.quiet_for(now) > 0 if self.is_unresponsive(now) else self.sample.idle >= _IDLE_SECONDS
