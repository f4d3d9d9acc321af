"""A worker's collectives, one at a time. A value travels as a byte for its type, then bytes or JSON, never pickle."""

import json
import math
import threading
import time
from typing import Any

from tracker_proto import limits
from tracker_proto.errors import TrackerError, WaitTimeout
from tracker_proto.v1 import tracker_pb2 as pb
from worker._client.link import Link
from worker._client.local import SHORTCUT_SECONDS, LauncherRoute
from worker._common.fields import scalar
from worker._common.reports import error_of_problem
from worker._common.timeouts import limit

_BYTES, _JSON = b"b", b"j"
_BARRIER = pb.Enter.BARRIER
_RECHECK_SECONDS = 0.1
_SHORT_BYTES = 32 * limits.KIB  # A socket takes so much in one write.


class Collectives:
    def __init__(self, link: Link, first_round: int) -> None:
        self._link = link
        self._round = first_round
        """Moves on only once a caller has a round's result. Until then, the session takes a call for a retry."""
        self._lock = threading.RLock()  # It knows its owner, so it can be released without knowing that it was taken.
        self._caller = 0
        self._shortcut = link.route.shortcut if isinstance(link.route, LauncherRoute) else None
        self._tried_round = -1

    def pack(self, value: Any) -> bytes:
        if isinstance(value, bytes | bytearray | memoryview):
            data = _BYTES + bytes(value)
        else:
            try:
                data = _JSON + json.dumps(value, separators=(",", ":"), default=scalar).encode()
            except (TypeError, ValueError) as error:
                raise TypeError(f"A collective takes bytes or JSON types: {error}") from None
        limits.check_value(len(data) - 1)  # The first byte only gives its type.
        return data

    def enter(self, message: pb.Up, timeout: float | None) -> list[Any]:
        """An exception from a signal handler may come at any line. Wherever it does, the call can be repeated."""
        thread, has_moved_on, took_shortcut = threading.get_ident(), False, False
        if self._caller == thread:
            raise TrackerError(
                "This thread is in a collective already, so its signal handler cannot start another. "
                "Set a flag in the handler, and act on it after the call."
            )
        try:
            try:
                seconds = math.inf if timeout is None else limit(timeout)
                if not self._lock.acquire(False):
                    seconds = self._wait_for_turn(seconds)
                self._caller = thread
                enter = message.enter
                enter.round, has_values = self._round, enter.kind != _BARRIER
                took_shortcut = self._may_take_shortcut(len(enter.value) if has_values else 0, seconds)
                self._tried_round = self._round
                result = (self._ask_directly if took_shortcut else self._link.ask)(message, seconds).round
                values = list(map(_unpack, result.values)) if has_values else []
                error = error_of_problem(result.problem) if result.HasField("problem") else None
                if has_moved_on := result.over:
                    self._round += 1
            finally:
                if self._caller == thread:
                    self._caller = 0
                try:  # noqa: SIM105  A handler could run inside contextlib's own code.
                    self._lock.release()
                except RuntimeError:
                    pass
        except BaseException:
            if has_moved_on:
                self._round -= 1
            if took_shortcut:
                self._link.ask_and_abandon(message, seconds)
            raise
        if error:
            raise error
        return values

    def _may_take_shortcut(self, size: int, timeout: float) -> bool:
        """Only a first try may, since the session must judge whether a second one matches."""
        return (
            self._shortcut is not None
            and self._tried_round < self._round
            and self._link.session.error is None
            and timeout > 2 * SHORTCUT_SECONDS
            and size <= _SHORT_BYTES
        )

    def _ask_directly(self, message: pb.Up, timeout: float) -> pb.Down:
        assert self._shortcut is not None
        started = time.monotonic()
        if timeout < math.inf:
            message.enter.timeout = timeout
        answer = self._shortcut(message)
        return self._link.ask(message, max(timeout - (time.monotonic() - started), 0.01)) if answer is None else answer

    def _wait_for_turn(self, timeout: float) -> float:
        """Returns what is left of the timeout."""
        started = time.monotonic()
        # Only the main thread has signal handlers to run. Thousands of others that woke as often would starve it.
        pause = _RECHECK_SECONDS if threading.current_thread() is threading.main_thread() else threading.TIMEOUT_MAX
        while not self._lock.acquire(timeout=min(timeout, pause)):
            if time.monotonic() - started >= timeout:
                raise WaitTimeout(f"Timed out after {timeout:.3g} s behind another thread's collective")
        return max(timeout - (time.monotonic() - started), 0.01)


def _unpack(data: bytes) -> Any:
    return data[1:] if data.startswith(_BYTES) else json.loads(data[1:])
