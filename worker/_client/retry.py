"""A member's policy for trying again: which failures are worth it, for how long, and after what pause."""

import enum
import math
import random
from collections.abc import Callable

from tracker_proto.addresses import Address
from tracker_proto.errors import TrackerError, TrackerUnreachable

CALL_PAUSE = 0.02
"""Before a call beside the stream is repeated. Whether to go on is the session's to say."""
PAUSE_AFTER_LOSS = 1.0
_FIRST_PAUSE, _USUAL_PAUSE, _LONGEST_PAUSE = 0.01, 0.1, 5.0
_SHARE_OF_WAIT, _DIALS_PER_SECOND = 40, 2500
_REREAD_SECONDS = 3.0  # For a new tracker to replace an address file, or to finish writing one.
_TLS_SECONDS = 0.5  # A tracker that is just starting or closing can look like a mismatch.
_CLOSED_PORT_SECONDS = 1.0
_DRAW = random.SystemRandom().random  # The user's seed neither steers it nor is disturbed, and forks differ.


class Stage(enum.IntEnum):
    """How far an attempt got."""

    FILE = enum.auto()
    ENDED_FILE = enum.auto()
    NAME = enum.auto()
    CONNECTION = enum.auto()
    TLS = enum.auto()
    STALE = enum.auto()
    STANDBY = enum.auto()
    TOKEN = enum.auto()
    JOB = enum.auto()
    VERSION = enum.auto()


class DialError(Exception):
    """An attempt to reach the tracker failed. It holds only facts, and `Retry` says what follows from them."""

    def __init__(self, stage: Stage, error: TrackerError, silent: bool = False) -> None:
        self.stage = stage
        self.error = error
        """What the user gets, if this attempt is the last."""
        self.silent = silent
        """Nothing answered, so the tracker may be only paused or cut off."""
        self.unfinished_file = False
        """The address came from a file that lacks its last line."""

    @property
    def was_turned_away(self) -> bool:
        """A name that does not resolve may only show that the name server is cut off too."""
        return not self.silent and self.stage is not Stage.NAME

    @classmethod
    def at(cls, stage: Stage, address: Address, why: str, silent: bool = False) -> "DialError":
        return cls(stage, TrackerUnreachable(f"Failed to connect to {address}: {why}"), silent)


class Retry:
    """One series of attempts. It has no clock of its own."""

    def __init__(
        self,
        *,
        was_listening: bool = False,
        chose_timeout: bool = False,
        draw: Callable[[], float] = _DRAW,
    ) -> None:
        """`was_listening`: a running tracker gave out the address. `chose_timeout`: the user set how long to wait."""
        self.last: DialError | None = None
        self._was_listening = was_listening
        self._chose_timeout = chose_timeout
        self._draw = draw
        self._ceiling = _FIRST_PAUSE
        self._since = 0.0

    def failed(self, failure: DialError, now: float) -> bool:
        """Whether to try again, as far as this kind of failure goes. The caller has a deadline for the whole."""
        if not self.last or (self.last.stage, self.worth(self.last)) != (failure.stage, self.worth(failure)):
            self._since = now
        self.last = failure
        return now - self._since < self.worth(failure)

    def succeeded(self) -> None:
        self.last, self._ceiling = None, _FIRST_PAUSE

    def pause(self, waited: float = 0, crowd: int = 0) -> float:
        """Random, so that a whole cluster does not dial in step. It adds a small share to the time already waited."""
        longest = min(max(_USUAL_PAUSE, waited / _SHARE_OF_WAIT, crowd / _DIALS_PER_SECOND), _LONGEST_PAUSE)
        ceiling, self._ceiling = self._ceiling, min(2 * self._ceiling, longest)
        return ceiling * self._draw()

    def worth(self, failure: DialError) -> float:
        """For how many seconds it may be retried."""
        match failure.stage:
            case Stage.ENDED_FILE:
                return math.inf if self._chose_timeout else _REREAD_SECONDS
            case Stage.TOKEN if failure.unfinished_file:
                return _REREAD_SECONDS
            case Stage.TOKEN | Stage.JOB | Stage.VERSION:
                return 0
            case Stage.TLS:
                return _TLS_SECONDS
            case Stage.STALE if self._was_listening:
                return 0
            case Stage.NAME | Stage.CONNECTION if self._was_listening and not failure.silent:
                return _CLOSED_PORT_SECONDS
        return math.inf
