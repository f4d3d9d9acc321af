"""A tracker inside a Python program."""

import asyncio
import atexit
import concurrent.futures
import contextlib
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from tracker.config import Config
from tracker.logs import Pipeline, Record
from tracker.options import Options, Path
from tracker.server.service import ConnectionInfo, Service
from tracker_proto.errors import TrackerLost
from tracker_proto.v1 import tracker_pb2 as pb
from worker._common import console
from worker._common.reports import error_of
from worker._common.threads import Background, Latch, current_background
from worker._common.timeouts import finite, limit

_UNSTARTED_SECONDS = 30.0
_STOP_SECONDS = 30.0
_loops: dict[int, asyncio.AbstractEventLoop] = {}
_loops_lock = threading.RLock()


class Tracker:
    """Serves one job from a background thread.

        with Tracker(n_workers=4) as tracker:
            done = tracker.run()
            ...  # each worker: bootstrap(**tracker.worker_args())
            done.result()

    The other flags of `tracker serve` are keywords too, as in `max_restarts=2`. Bad ones raise ValueError.
    """

    def __init__(
        self,
        n_workers: int,
        *,
        host: str | None = None,
        port: int | str | None = 0,
        advertise: str | None = None,
        timeout: float | None = None,
        sort_by: str | Sequence[str] = Options.sort_by,
        token: str | None = None,
        job: str | None = None,
        address_file: Path | None = None,
        linger: float | str = Options.linger,
        log_pipeline: str | Pipeline | None = None,
        on_log: Callable[[Record], object] | None = None,
        **flags: Any,
    ) -> None:
        options = Options(
            n_workers,
            host=host,
            port=port,
            advertise=advertise,
            timeout=timeout,
            sort_by=sort_by,
            token=token,
            job=job,
            address_file=address_file,
            linger=linger,
            log_pipeline=log_pipeline,
            on_log=on_log,
            **flags,
        )
        self._config = Config(options)
        self._service = Service(
            self._config,
            on_listening=lambda listening: _resolve(self._listening, listening),
            on_lingering=self._conclude,
        )
        self._listening: Future[ConnectionInfo] = Future()
        self._done: Future[None] = Future()
        self._done.set_running_or_notify_cancel()
        self._started = Latch()
        self._closed = Latch()
        self._lock = threading.RLock()  # A signal handler may call `stop`.
        self._pid = os.getpid()

    def __enter__(self) -> "Tracker":
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    @property
    def ready(self) -> bool:
        """Whether it is listening."""
        return self._listening.done() and not self._listening.exception() and not self._closed.is_set

    @property
    def host(self) -> str:
        """The advertised host. Waits until ready."""
        return self._wait().content.addresses[0].host

    @property
    def port(self) -> int:
        """The bound port. Waits until ready."""
        return self._wait().port

    @property
    def read_token(self) -> str:
        """It opens the page and the metrics, and nothing else. Waits until ready."""
        return self._wait().read_token

    def run(self) -> "Future[None]":
        """Starts serving. The future ends with the job. It raises PeerFailed, JoinTimeout or TrackerLost."""
        with self._lock:
            if not self._started.is_set:
                self._started.set()
                atexit.register(self.stop)
                self._serving = asyncio.run_coroutine_threadsafe(self._serve(), _shared_loop())
        return self._done

    def wait_until_ready(self, timeout: float | None = None) -> None:
        """Raises whatever kept the tracker from listening, or TimeoutError."""
        self._wait(timeout)

    def worker_args(self) -> dict[str, Any]:
        """Keywords for `bootstrap()`. They hold the token. Waits until ready."""
        content = self._wait().content
        return {
            "address": str(content.addresses[0]),
            "token": content.token,
            "job": content.job,
            "instance": content.instance,
            **({"plaintext": True} if self._config.plaintext else {}),
        }

    def stop(self) -> None:
        """Ends the job, if it has not ended, and returns once the port is closed. Safe to repeat."""
        self._stop("by the program that hosts the tracker")

    def _stop(self, how: str, hurry: bool = False) -> None:
        if os.getpid() != self._pid:
            return
        with self._lock:
            if not self._started.is_set:
                self._started.set()
                self._close(TrackerLost("The tracker was stopped before it started"))
        if not self._closed.is_set:
            self._ask_service(self._service.interrupt if hurry else self._service.stop, how)
            if not current_background():  # As in on_log, which we would wait for.
                self._closed.wait(_STOP_SECONDS)

    def _ask_service(self, action: Callable[..., None], *arguments: str) -> None:
        _shared_loop().call_soon_threadsafe(action, *arguments)

    def _wait(self, timeout: float | None = None) -> ConnectionInfo:
        if not self._started.wait(min(limit(timeout), _UNSTARTED_SECONDS)):
            raise TimeoutError("The tracker is not ready, because run() has not been called")
        try:
            return self._listening.result(finite(limit(timeout)))
        except concurrent.futures.TimeoutError:
            raise TimeoutError(f"The tracker was not ready within {timeout} s") from None

    async def _serve(self) -> None:
        try:
            ending = await self._service.run()
        except Exception as error:
            self._close(error)
        else:
            self._close(error_of(ending) if ending else TrackerLost("The tracker stopped before the job ended"))

    def _conclude(self, ending: pb.Down) -> None:
        _resolve(self._done, error_of(ending))

    def _close(self, error: Exception | None) -> None:
        atexit.unregister(self.stop)
        self._closed.set()
        _resolve(self._listening, error or TrackerLost("The tracker has stopped"))
        _resolve(self._done, error)


def _resolve(future: "Future[Any]", outcome: object) -> None:
    with contextlib.suppress(concurrent.futures.InvalidStateError, SystemExit):  # The user's callbacks run here.
        if isinstance(outcome, Exception):
            future.set_exception(outcome)
        else:
            future.set_result(outcome)


def _shared_loop() -> asyncio.AbstractEventLoop:
    """grpc.aio has one poller for the process, and it misbehaves when several loops share it."""
    with _loops_lock:
        if os.getpid() not in _loops:
            _loops[os.getpid()] = loop = asyncio.new_event_loop()
            _keep_running(loop)
        return _loops[os.getpid()]


def _keep_running(loop: asyncio.AbstractEventLoop) -> None:
    """A SystemExit from one user's callback stops a loop, and this one serves every tracker of the process."""

    def crashed(error: BaseException) -> None:
        console.report_crash(error)
        _keep_running(loop)

    Background("server", loop.run_forever, crashed).try_start()
