"""What every part of the core shares: the time, timers, effects to perform, and records to journal."""

import heapq
import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from tracker.core.events import Effect, Send
from tracker.core.members import Member
from tracker_proto.v1 import tracker_pb2 as pb

Changes = dict[str, bytes | None]


@dataclass(slots=True)
class Timer:
    action: Callable[[], None] | None

    def cancel(self) -> None:
        self.action = None


NEVER = Timer(None)


class Context:
    def __init__(self, now: float, journalled: bool) -> None:
        self.now = now
        self._journalled = journalled
        self._effects: list[Effect] = []
        self._changes: dict[str, Callable[[], bytes] | None] = {}
        self._timers: list[tuple[float, int, Timer]] = []
        self._timer_order = itertools.count()
        self._sweep_at = 1024

    def send(self, members: Iterable[Member], message: pb.Down) -> None:
        if recipients := [member.id for member in members]:
            self._effects.append(Send(recipients, message))

    def emit(self, effect: Effect) -> None:
        self._effects.append(effect)

    def take_effects(self) -> list[Effect]:
        effects, self._effects = self._effects, []
        return effects

    def after(self, seconds: float, action: Callable[[], None]) -> Timer:
        if not math.isfinite(seconds):
            return NEVER
        if len(self._timers) >= self._sweep_at:
            # Most timeouts are cancelled long before they are due, and would pile up.
            self._timers = sorted(entry for entry in self._timers if entry[2].action)
            self._sweep_at = 2 * len(self._timers) + 1024
        timer = Timer(action)
        heapq.heappush(self._timers, (self.now + seconds, next(self._timer_order), timer))
        return timer

    def timeout(self, seconds: float, action: Callable[[], None]) -> Timer:
        """For a timeout as callers send it, where 0 means none."""
        return self.after(seconds, action) if seconds > 0 else NEVER

    def advance(self, now: float) -> None:
        while self._timers and self._timers[0][0] <= now:
            due, _, timer = heapq.heappop(self._timers)
            if timer.action:
                self.now = max(self.now, due)
                timer.action()
        self.now = max(self.now, now)

    def save(self, key: str, encode: Callable[[], bytes]) -> None:
        """Encoding waits for the commit, so a record that changes often is encoded once."""
        if self._journalled:
            self._changes[key] = encode

    def erase(self, key: str) -> None:
        if self._journalled:
            self._changes[key] = None

    @property
    def dirty(self) -> bool:
        return bool(self._changes)

    def take_changes(self) -> Changes:
        changes, self._changes = self._changes, {}
        return {key: encode() if encode else None for key, encode in changes.items()}
