"""When a group forms: once it is full, or at the last call if it has its minimum; and then only if nothing holds it."""

import enum
from typing import Protocol

from tracker.core.model.context import Alarm, Context
from tracker.core.model.rules import Rules


class QuorumState(enum.Enum):
    CLOSED = enum.auto()
    """No group is forming."""
    GATHERING = enum.auto()
    """Too few have joined, or the last call is not over."""
    HELD = enum.auto()
    """The group would form now, but for a `Blocker`."""


class Blocker(enum.Enum):
    FENCE = enum.auto()
    """Processes of the last generation may still save."""
    BACK_OFF = enum.auto()
    """Failures have come in quick succession."""
    CHECKS = enum.auto()
    """A launcher that there is room for is running its checks."""
    PREFLIGHT = enum.auto()
    """The launchers are checking each other."""


class Room(Protocol):
    """What the quorum needs of the lobby."""

    @property
    def seated(self) -> int: ...

    def awaits_checks(self) -> bool: ...

    def form(self) -> None:
        """Gives ranks to those who are seated, and closes the quorum if that succeeds."""


class Quorum:
    def __init__(self, context: Context, rules: Rules, room: Room) -> None:
        self._context = context
        self._rules = rules
        self._room = room
        self.stage = QuorumState.CLOSED
        self.last_call = rules.last_call
        self._blockers: set[Blocker] = set()
        self._enough = rules.world_size
        self._survivors_seats, self._survivors_due = 0, 0.0
        self._last_call, self._back_off = Alarm(context), Alarm(context)

    def is_held_by(self, blocker: Blocker) -> bool:
        return self.stage is QuorumState.HELD and blocker in self._blockers

    def open(self, survivors_seats: int, grace: float, pause: float) -> None:
        """The last call is put off by `grace` while the survivors of the last generation are not back."""
        self.stage = QuorumState.GATHERING
        self._enough = self._rules.world_size
        self._survivors_seats, self._survivors_due = survivors_seats, self._context.now + grace
        self.hold(Blocker.BACK_OFF, pause > 0)
        self._back_off.set(pause, self.stop_backing_off)

    def close(self) -> None:
        self.stage = QuorumState.CLOSED
        self._last_call.cancel()
        self._back_off.cancel()

    def hold(self, blocker: Blocker, applies: bool) -> None:
        self._note(blocker, applies)
        if self.stage is QuorumState.HELD:
            self.form_unless_held()

    def stop_backing_off(self) -> None:
        self.hold(Blocker.BACK_OFF, False)

    def skip_last_call(self) -> None:
        """The group forms as soon as the survivors have joined those who are seated now."""
        self._expect(min(self._survivors_seats + self._room.seated, self._enough))

    def do_without(self, seats: int, refilled: int) -> None:
        """A survivor with this many seats will not be back, and spares have taken `refilled` of them."""
        self._survivors_seats -= seats
        if self.stage is not QuorumState.CLOSED and self._enough < self._rules.world_size:
            self._expect(self._enough - seats + refilled)

    def seats_taken(self) -> None:
        if self._room.seated >= self._enough:
            self.form_unless_held()
        elif self._rules.min_workers < self._rules.world_size:
            grace = max(self._survivors_due - self._context.now, 0) if self._room.seated < self._survivors_seats else 0
            self._last_call.set(grace + self.last_call, self.form_unless_held)

    def seats_freed(self) -> None:
        if self.stage is QuorumState.HELD:  # The group was ready with them, and may not be without.
            self.stage = QuorumState.GATHERING
            self._last_call.set(self.last_call, self.form_unless_held)

    def form_unless_held(self) -> None:
        """Nobody else is waited for. It still takes `min_workers` to form."""
        if self.stage is QuorumState.CLOSED:
            return
        self._note(Blocker.CHECKS, self._room.awaits_checks())
        has_enough = self._room.seated >= self._rules.min_workers
        self.stage = QuorumState.HELD if has_enough and self._blockers else QuorumState.GATHERING
        if has_enough and not self._blockers:
            self._room.form()

    def _note(self, blocker: Blocker, applies: bool) -> None:
        if applies:
            self._blockers.add(blocker)
        else:
            self._blockers.discard(blocker)

    def _expect(self, seats: int) -> None:
        self._enough = max(seats, self._rules.min_workers)
        self.seats_taken()
