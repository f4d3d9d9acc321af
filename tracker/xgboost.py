"""A stand-in for `xgboost.tracker.RabitTracker`. It needs no XGBoost itself."""

import concurrent.futures
import weakref

from tracker.embedded import Tracker
from tracker_proto.errors import TrackerError
from worker._common.timeouts import finite, limit

__all__ = ["RabitError", "RabitTracker"]


class RabitError(TrackerError, ValueError):
    """A ValueError, as XGBoost's own errors are. `__cause__` holds the PeerFailed or JoinTimeout, if there is one."""


class RabitTracker:
    """Binds at once. Like the original it is unauthenticated: anyone who can reach the port can take a seat.

    `timeout` bounds each wait for the next worker, and 0 means no limit.
    """

    def __init__(
        self, n_workers: int, host_ip: str | None, port: int = 0, *, sortby: str = "host", timeout: int = 0
    ) -> None:
        if sortby not in ("host", "task"):
            raise RabitError(f"sortby must be 'host' or 'task', not {sortby!r}")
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
        self._started = False
        weakref.finalize(self, self._tracker.stop)

    def start(self) -> None:
        if self._started:
            raise RabitError("The tracker has already been started")
        self._started = True

    def worker_args(self) -> dict[str, str | int]:
        """Keywords for `xgboost.collective.CommunicatorContext`."""
        return {"dmlc_tracker_uri": self._tracker.host, "dmlc_tracker_port": self._tracker._wait().xgboost_port}

    def wait_for(self, timeout: int | None = None) -> None:
        """Blocks until the job ends. Raises RabitError if it failed, or after `timeout` seconds."""
        try:
            self._done.result(finite(limit(timeout)))
        except TrackerError as error:
            raise RabitError(str(error)) from error
        except concurrent.futures.TimeoutError:
            raise RabitError(f"Timeout: the job did not end within {timeout} s") from None

    def free(self) -> None:
        self._tracker.stop()
