"""torchrun's rendezvous. Each agent is one worker, so the tracker's ranks and sizes count nodes."""

import inspect
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

from torch.distributed.elastic import rendezvous
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from tracker_proto import reasons
from tracker_proto.errors import JoinTimeout, Rejected, TrackerError
from tracker_proto.v1 import tracker_pb2 as pb
from worker import Group, settings
from worker._client import discovery, exits
from worker._client.connection import Connection
from worker._client.dial import Dialer, dial_within
from worker._client.joining import introduce, open_session
from worker._client.session import Session
from worker._client.target import Target
from worker._client.transport import CallError
from worker._common.console import say
from worker._common.reports import describe_status, headline
from worker._common.settings import is_set
from worker.torch import Store

_CALL_SECONDS = 15.0


class Handler(rendezvous.RendezvousHandler):
    def __init__(self, parameters: Any) -> None:
        self._parameters = parameters
        self._max_restarts = _torchruns_max_restarts()
        launched = discovery.identity()
        self._task_id = settings.task_id or (launched.task_id if launched else f"{socket.gethostname()}-{os.getpid()}")
        self._group: Group | None = None
        self._session: Session | None = None
        self._closed = False
        job = None if parameters.run_id == "none" else parameters.run_id
        self._target = Target(parameters.endpoint or None, job=job, source="--rdzv-endpoint")

    def get_backend(self) -> str:
        return "tracker"

    def get_run_id(self) -> str:
        return str(self._parameters.run_id)

    def is_closed(self) -> bool:
        if not self._closed:
            with self._connection() as connection:
                self._closed = any(
                    page.is_closed
                    for page in connection.pages("Status", pb.StatusRequest(), pb.JobStatus, _CALL_SECONDS)
                )
        return self._closed

    def set_closed(self) -> None:
        """For every node, as with c10d."""
        with self._connection() as connection:
            connection.call("Intervene", pb.Intervention(close=pb.Empty()), pb.Decided, _CALL_SECONDS)
        self._closed = True

    def next_rendezvous(self) -> Any:
        if self._group:
            self._end_generation(self._group)
        try:
            self._group = group = self._join()
        except TrackerError as error:
            if self._session and self._session.outcome and self._session.outcome.refusal.unneeded:
                say("the job did not need this spare")
                raise SystemExit(0) from None  # torch 2.13 crashes on its own RendezvousGracefulExitError.
            raise _as_torchs(error) from None
        allowed = group._link.seat().max_restarts
        if group.generation == 0 and self._max_restarts not in (None, allowed):
            say(f"warning: torchrun has --max-restarts={self._max_restarts}, the tracker {allowed}; make them equal")
        leader = rendezvous.RendezvousStoreInfo(*group.leader)
        return rendezvous.RendezvousInfo(Store(group), group.rank, group.world_size, leader)

    def num_nodes_waiting(self) -> int:
        """Any number above 0 makes the agent restart its workers. A lost tracker leaves them running."""
        link = self._group._link if self._group else None
        if not (link and link.session.outcome and link.session.error):
            return 0
        if link.is_restarting:
            return link.session.outcome.failure.joiners or 1
        raise rendezvous.RendezvousClosedError(str(link.session.error))

    def shutdown(self) -> bool:
        """torchrun calls this from a `finally`, and tells it nothing of the outcome."""
        self._closed, error = True, sys.exc_info()[1]
        if self._group and isinstance(error, ChildFailedError):
            self._group._link.report(_report_of(error))
            self._group.close()
        elif self._group:
            self._group._leave(error)
        return True

    def _join(self) -> Group:
        asked = self._parameters
        join = pb.Join(seats=1, task_id=self._task_id, min_workers=asked.min_nodes, world_size=asked.max_nodes)
        join.size_source, join.last_call = "--nnodes", asked.get_as_int("last_call_timeout", -1)
        timeout = asked.get_as_int("join_timeout")
        introduce(join, advertise=asked.local_addr)
        self._session = open_session(join, self._target, timeout=timeout)
        try:
            return Group(self._session, Dialer(self._target), "raise")
        except Rejected as error:
            # A tracker that was given no --job goes by the name of its Slurm job, and torchrun cannot know that.
            if error.reason != reasons.WRONG_JOB or self._target.job is None or is_set("job") or not settings.job:
                raise
        self._target.job = None
        return self._join()

    @contextmanager
    def _connection(self) -> Iterator[Connection]:
        """A tracker that goes in mid-call has ended the job, so nothing is left to ask of it."""
        try:
            with closing(dial_within(_CALL_SECONDS, self._target)) as connection, suppress(CallError):
                yield connection
        except TrackerError as error:
            raise _as_torchs(error) from None

    def _end_generation(self, group: Group) -> None:
        """The agent restarts because of another node's failure, or because a worker of its own has failed."""
        link, session = group._link, group._link.session
        link.report(exits.failure("a process under torchrun failed; its agent's output says which", kind=pb.KIND_EXIT))
        while not (session.error or link.closed.wait(0.02)):
            pass
        group.close()
        if session.outcome and session.outcome.HasField("failure") and not session.outcome.failure.restarting:
            raise rendezvous.RendezvousClosedError(
                f"{headline(session.outcome.failure)}. The tracker has no restarts left; raise its --max-restarts."
            )


def _torchruns_max_restarts() -> int | None:
    """torchrun does not pass this to its rendezvous, but the caller holds it."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != "launch_agent":
        frame = frame.f_back
    return getattr(frame.f_locals.get("config"), "max_restarts", None) if frame else None


def _report_of(error: Any) -> pb.Exit:
    rank, failure = error.get_first_failure()
    cause = f"torchrun's rank {rank} (pid {failure.pid}): {describe_status(failure.exitcode)}"
    # The message is a dictionary where `@record` has caught an exception.
    kind = pb.KIND_EXCEPTION if isinstance(failure.message, dict) else pb.KIND_EXIT
    return exits.failure(cause, str(error).strip(), failure.exitcode, pb.KIND_SIGNAL if failure.exitcode < 0 else kind)


def _as_torchs(error: TrackerError) -> Any:
    if isinstance(error, JoinTimeout):
        return rendezvous.RendezvousTimeoutError(str(error))
    if isinstance(error, Rejected):
        hint = (
            " (torchrun's world is --nnodes: the tracker counts agents)"
            if error.reason == reasons.SIZE_MISMATCH
            else ""
        )
        return rendezvous.RendezvousClosedError(f"{error}{hint}")
    return rendezvous.RendezvousConnectionError(str(error))
