"""How long a member waits for its tracker, and what it says meanwhile and when it gives up."""

import math
import threading
import time
from collections.abc import Callable

from tracker_proto.errors import TrackerError, TrackerUnreachable
from tracker_proto.v1 import tracker_pb2 as pb
from worker._connection import Setback
from worker._dial import Dialer
from worker._settings import limit, settings

_GRACE = 1.0
_FIRST_REPORT = 2.0


class Patience:
    def __init__(self, dialer: Dialer, form: float, connect: float) -> None:
        """In seconds, with `math.inf` for no limit."""
        self.started = time.monotonic()
        self.form_deadline = self.started + form
        self.away_since: float | None = self.started
        self._dialer = dialer
        self._connect = connect
        self._setting = "TRACKER_TIMEOUT" if form <= connect else "TRACKER_CONNECT_TIMEOUT"
        self._welcome: pb.Welcome | None = None
        self._setback: Setback | None = None
        self._setback_since = self.started

    def reached(self, welcome: pb.Welcome) -> None:
        self._welcome, self._setback, self.away_since = welcome, None, None

    def dropped(self) -> None:
        self.away_since = time.monotonic()

    def endure(self, setback: Setback) -> bool:
        """False once this same setback has lasted for as long as it is worth retrying."""
        if not self._setback or str(self._setback.error) != str(setback.error):
            self._setback_since = time.monotonic()
        self._setback = setback
        return time.monotonic() - self._setback_since < setback.patience

    def time_to_return(self) -> float:
        if self._welcome and self._welcome.durable:
            return limit(settings.reconnect_timeout)
        return limit(self._welcome.resume_timeout) if self._welcome else 0

    def wait(self, settled: threading.Event, say: Callable[[str], None]) -> None:
        """The caller's thread keeps the deadline, because an attempt can block in a resolver or a handshake."""
        next_report, nap = _FIRST_REPORT, min(_FIRST_REPORT, self._deadline(self.started) - time.monotonic())
        while not settled.wait(nap):
            nap = _GRACE
            if (since := self.away_since) is None:
                continue
            away, left = time.monotonic() - since, self._deadline(since) - time.monotonic()
            if left <= 0:
                raise self.unreachable(away)
            nap = min(nap, left)
            if away >= next_report:
                say(f"waiting for the tracker ({away:.0f} s): {self._setback.error if self._setback else '…'}")
                next_report = min(3 * next_report, next_report + 60)

    def unreachable(self, waited: float) -> TrackerError:
        found, setback = self._dialer.found, self._setback
        silence = TrackerUnreachable(f"Failed to connect to {', '.join(found.addresses) if found else '?'}: No answer")
        error = setback.error if setback else silence
        if not isinstance(error, TrackerUnreachable) or not found:
            return error
        advice = f"Gave up after {waited:.3g} s; to wait longer, raise {self._setting}."
        if setback and setback.patience < math.inf:
            advice = "Waiting longer would not help."
        return TrackerUnreachable(f"{error}. The address came from {found.source}. {advice}")

    def _deadline(self, since: float) -> float:
        connect = max(self._connect, self.time_to_return())
        if since > self.form_deadline + _GRACE:  # Only a spare is left waiting for so long.
            return since + connect
        return min(since + connect, max(self.form_deadline, since + _GRACE * bool(self._welcome)))
