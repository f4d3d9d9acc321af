"""A stand-in for `xgboost.tracker.RabitTracker`. It needs no XGBoost itself."""

import atexit
import concurrent.futures
import re
import socket
import threading
import weakref

from tracker.embedded import Tracker
from tracker.server.listen import CannotListen
from tracker_proto.errors import JoinTimeout, TrackerError
from worker._common.timeouts import finite, limit

try:  # Dask catches this one to try its next address.
    from xgboost.core import XGBoostError as _XGBoostError
except (ImportError, ValueError):
    _XGBoostError = ValueError

__all__ = ["RabitError", "RabitTracker"]

_LAST_SHUTDOWN_SECONDS = 0.5
_ADVICE_ON_FLAGS = re.compile(r"; [^;]*--[a-z].*|\. To wait longer.*|--host | \(-n\)")
_exiting = threading.Event()


class RabitError(TrackerError, _XGBoostError):
    """An XGBoostError, and so a ValueError. `__cause__` holds the PeerFailed or JoinTimeout, if there is one.

    Programs match the original's messages, so ours start with the same words.
    """


class _UnknownHost(RabitError, socket.gaierror):
    pass


class RabitTracker:
    """Binds at once. Like the original it is unauthenticated: anyone who can reach the port can take a seat.

    `timeout` bounds each wait for the next worker, from `start()` on, and 0 means no limit.
    """

    def __init__(
        self, n_workers: int, host_ip: str | None, port: int = 0, *, sortby: str = "host", timeout: int = 0
    ) -> None:
        if sortby not in ("host", "task"):
            raise RabitError(f"sortby must be 'host' or 'task', not {sortby!r}")
        try:
            self._tracker = Tracker(
                n_workers,
                host=host_ip,
                advertise="",
                sort_by=("host", "task") if sortby == "host" else ("task", "host"),
                timeout=timeout,
                xgboost_port=port,
                xgboost_allow=("0.0.0.0/0", "::/0"),
                _like_rabit=True,
            )
            self._done = self._tracker.run()
            self._tracker.wait_until_ready()
        except ValueError as error:
            kind = _UnknownHost if isinstance(error.__cause__, socket.gaierror | UnicodeError) else RabitError
            theirs = "Failed to bind socket. " if isinstance(error, CannotListen) else ""
            raise kind(theirs + _without_flags(error).replace("--xgboost-port", "port")) from None
        self._started = False
        weakref.finalize(self, self._tracker.stop)
        atexit.unregister(_exiting.set)
        atexit.register(_exiting.set)  # Last, and so before anything stops the tracker.

    def start(self) -> None:
        if self._started:
            raise RabitError("The tracker has already been started")
        self._started = True
        self._tracker._ask_service(self._tracker._service.begin)

    def worker_args(self) -> dict[str, str | int]:
        """Keywords for `xgboost.collective.CommunicatorContext`."""
        return {"dmlc_tracker_uri": self._tracker.host, "dmlc_tracker_port": self._tracker._wait().xgboost_port}

    def wait_for(self, timeout: int | None = None) -> None:
        """Blocks until the job ends. Raises RabitError if it failed, or after `timeout` seconds."""
        try:
            self._done.result(finite(limit(timeout)))
        except TrackerError as error:
            if not _exiting.is_set():  # A daemon thread that prints a traceback then can abort the interpreter.
                theirs = "Failed to accept connection. Poll timeout. " if isinstance(error, JoinTimeout) else ""
                raise RabitError(theirs + _without_flags(error)) from error
        except concurrent.futures.TimeoutError:
            raise RabitError(f"Timeout waiting for the tracker. The job did not end within {timeout} s") from None

    def free(self) -> None:
        """Stops it. Like the original, it raises if that cuts a job short."""
        is_early = self._started and not concurrent.futures.wait([self._done], _LAST_SHUTDOWN_SECONDS).done
        self._tracker.stop()
        if is_early and not _exiting.is_set():
            raise RabitError("Failed to accept connection. The tracker was freed before its workers had finished")


def _without_flags(error: Exception) -> str:
    return _ADVICE_ON_FLAGS.sub("", str(error))
