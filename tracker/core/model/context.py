"""What every part of the core shares: the time, timers, and the effects that are being put together."""

import heapq
import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from tracker.core.model.events import Effects, Send
from tracker.core.model.member import Member
from tracker.core.model.notices import Notice
from tracker_proto.v1 import tracker_pb2 as pb

_CATCHING_UP_SECONDS = 1.0


@dataclass(slots=True)
class Timer:
    action: Callable[[], None] | None

    def cancel(self) -> None:
        self.action = None


NEVER = Timer(None)


@dataclass(frozen=True)
class Pause:
    start: float
    end: float


class Context:
    def __init__(self, now: float, journalled: bool) -> None:
        self.now = now
        self._journalled = journalled
        self._effects = Effects([], [], {})
        self._timers: list[tuple[float, int, Timer]] = []
        self._timer_order = itertools.count()
        self._sweep_at = 1024
        self._paused_seconds = 0.0  # Timers leave these out: nobody is late for a tracker that was not listening.
        self._pause = Pause(-math.inf, -math.inf)

    @property
    def awake(self) -> float:
        """The time on a clock that stands still while the tracker is paused."""
        return self.now - self._paused_seconds

    def send(self, members: Iterable[Member], message: pb.Down) -> None:
        self.send_to([member.id for member in members], message)

    def send_to(self, member_ids: list[str], message: pb.Down) -> None:
        if member_ids:
            self._effects.sends.append(Send(member_ids, message))

    def emit(self, notice: Notice) -> None:
        self._effects.notices.append(notice)

    def save(self, key: str, encode: Callable[[], bytes]) -> None:
        if self._journalled:
            self._effects.changes[key] = encode

    def erase(self, key: str) -> None:
        if self._journalled:
            self._effects.changes[key] = None

    def take_effects(self) -> Effects:
        effects, self._effects = self._effects, Effects([], [], {})
        return effects

    def after(self, seconds: float, action: Callable[[], None]) -> Timer:
        if not math.isfinite(seconds):
            return NEVER
        if len(self._timers) >= self._sweep_at:
            # Most timeouts are cancelled long before they are due, and would pile up.
            self._timers = sorted(entry for entry in self._timers if entry[2].action)
            self._sweep_at = 2 * len(self._timers) + 1024
        timer = Timer(action)
        heapq.heappush(self._timers, (self.awake + seconds, next(self._timer_order), timer))
        return timer

    def timeout(self, seconds: float, action: Callable[[], None]) -> Timer:
        """For a timeout as callers send it, where 0 means none."""
        return self.after(seconds, action) if seconds > 0 else NEVER

    def run_next_timer(self, now: float) -> bool:
        """Moves the time on to the next timer and runs it, or else on to `now`. True if one ran."""
        while self._timers and self._timers[0][0] + self._paused_seconds <= now:
            due, _, timer = heapq.heappop(self._timers)
            if timer.action:
                self.now = max(self.now, due + self._paused_seconds)
                timer.action()
                return True
        self.now = max(self.now, now)
        return False

    def pause(self, seconds: float) -> None:
        earlier, start = self.recent_pause, self.now
        self._paused_seconds += seconds
        self.now += seconds
        self._pause = Pause(earlier.start if earlier else start, self.now)

    @property
    def recent_pause(self) -> Pause | None:
        """Just after a pause, what the tracker reads may have happened at any time during it."""
        return self._pause if self.now - self._pause.end < _CATCHING_UP_SECONDS else None


class Alarm:
    """A timer that can be set again, which cancels what it was set for."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._timer = NEVER

    def set(self, seconds: float, action: Callable[[], None]) -> None:
        self._timer.cancel()
        self._timer = self._context.after(seconds, action)

    def cancel(self) -> None:
        self._timer.cancel()
