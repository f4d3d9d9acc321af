"""A worker's place in a formed group."""

import os
import sys
import threading
from collections.abc import Callable, Iterable
from functools import partial
from types import TracebackType
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from tracker_proto import limits
from tracker_proto.errors import PeerFailed, TrackerError
from tracker_proto.seats import seat_task_id
from tracker_proto.v1 import tracker_pb2 as pb
from worker import _process
from worker._client import exits
from worker._client.joining import joining
from worker._client.link import Link
from worker._client.outbox import as_last_lines
from worker._client.session import Session
from worker._client.transport import Route
from worker._collectives import Collectives
from worker._common import console
from worker._common.threads import Background
from worker._looks import answer_look
from worker._store import Store

if TYPE_CHECKING:
    from worker._watcher import SelfWatcher

OnFailure = Literal["raise", "exit"] | Callable[[PeerFailed], object]
_FORKED = "A forked child cannot use its parent's group"


class Peer(NamedTuple):
    rank: int
    host: str
    port: int | None
    task_id: str | None
    labels: dict[str, str]


class Group:
    """Made by `bootstrap()`. Safe to use from several threads."""

    def __init__(self, session: Session, route: Route, on_failure: OnFailure) -> None:
        self._unusable = ""
        self._on_failure = on_failure
        self._announced: Exception | None = None
        self._failure: pb.Exit | None = None
        self._thread = threading.current_thread()
        self._watcher: SelfWatcher | None = None
        self._link = Link(session, route, on_change=self._announce_error, on_look=self._look)
        with joining(self._link):
            self._link.settled.wait()
            console.drain()
            seat = self._link.seat()
            # Only a main thread is sampled. torch's counts are the whole process's, and threads can be hundreds.
            if session.join.role == pb.Join.WORKER and self._thread is threading.main_thread():
                from worker import _watcher  # A child that speaks for its seat has the probe instead.

                self._watcher = _watcher.SelfWatcher(self._link)
        self.rank = seat.rank
        self.world_size = seat.world_size
        self.local_rank = seat.local_rank
        self.local_world_size = seat.local_world_size
        self.node_rank = seat.node_rank
        self.generation = seat.generation
        self.job = session.welcome.job or None
        self.leader = (seat.leader_host, seat.leader_port)
        self.store = Store(self._link, self.check)
        self._collectives = Collectives(self._link, seat.round)
        self._roster = seat.roster
        self._peers: list[Peer] | None = None
        self._blocks: list[None] = []  # One for each open `with`. Unlike a counter, a list needs no lock.
        _process.adopt(self)

    def __repr__(self) -> str:
        return f"<Group rank {self.rank} of {self.world_size}, generation {self.generation}>"

    def __enter__(self) -> "Group":
        self._blocks.append(None)
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        self._blocks.pop()
        if not self._blocks:  # A helper's own `with bootstrap():` must not end its caller's.
            self._leave(error)

    @property
    def peers(self) -> list[Peer]:
        """In rank order. A large roster is fetched when first read, which must then be before `close()`."""
        if self._peers is None:
            pages = [pb.RosterPage.FromString(self._roster)] if self._roster else self._fetch_roster()
            self._peers = _peers_of(block for page in pages for block in page.blocks)
        return self._peers

    def check(self) -> None:
        """Raises if the job has failed or the tracker is lost. Cheap enough for every training step."""
        self._link.check()
        if self._unusable:
            raise TrackerError(self._unusable)

    def barrier(self, name: str | None = None, timeout: float | None = None) -> None:
        """Waits for every rank. A WaitTimeout names the absent, and leaves the barrier open to another try."""
        message = pb.Up()
        if name is not None:
            limits.check_name("barrier name", str(name))
            message.enter.name = str(name)
        self._open_collectives().enter(message, timeout)

    def allgather(self, value: Any, timeout: float | None = None) -> list[Any]:
        """Every rank's value, in rank order. Values are bytes or JSON types."""
        message = pb.Up(enter=pb.Enter(kind=pb.Enter.ALLGATHER, value=self._collectives.pack(value)))
        return self._open_collectives().enter(message, timeout)

    def broadcast(self, value: Any = None, root: int = 0, timeout: float | None = None) -> Any:
        """The root's value. The other ranks' values are ignored."""
        if not 0 <= root < self.world_size:
            raise ValueError(f"root must be a rank from 0 to {self.world_size - 1}, not {root}")
        data = self._collectives.pack(value) if root == self.rank else b""
        message = pb.Up(enter=pb.Enter(kind=pb.Enter.BROADCAST, root=root, value=data))
        return self._open_collectives().enter(message, timeout)[0]

    def close(self) -> None:
        """Flushes logs and leaves cleanly."""
        self._leave(None)

    def _open_collectives(self) -> Collectives:
        if self._unusable:  # The link's own errors are left to the session, which must see every collective.
            self.check()
        return self._collectives

    def _fetch_roster(self) -> list[pb.RosterPage]:
        self.check()
        return self._link.call(lambda connection, caller: list(connection.pages("Roster", caller, pb.RosterPage)))

    def _report(self, error: BaseException | None) -> None:
        """Tells the tracker of this worker's failure, once."""
        if self._failure is None and not self._unusable and (failure := exits.failure_of(error)):
            if hold_crash := getattr(sys.breakpointhook, "hold_crash", None):  # Under --debug. The report ends the job.
                hold_crash(error)
            failure.last_lines.extend(as_last_lines(list(self._link.outbox.recent)))
            self._failure = failure
            self._link.report(failure)

    def _leave(self, error: BaseException | None, *, hurried: bool = False, wait_for_lines: bool = False) -> None:
        if self._unusable == _FORKED:
            return
        self._report(error)
        self._unusable = "This worker has left its group"
        if error is None and not (hurried or self._link.is_restarting):
            _process.finish_leaving(before=self)  # Once this worker has left, the tracker may exit.
        self._link.leave(hurried=hurried or isinstance(error, KeyboardInterrupt), wait_for_lines=wait_for_lines)
        console.drain()

    def _disown(self) -> None:
        self._unusable = _FORKED
        if self._link.connection and not self._link.closed.is_set:
            self._link.connection.disown()

    def _look(self, look: pb.Look) -> None:
        if self._watcher:
            self._watcher.looks.put(look)
        else:
            answer = partial(answer_look, self._link, self._thread, look, pb.Activity())
            Background("look", answer, console.report_crash).try_start()

    def _announce_error(self) -> None:
        session = self._link.session
        error = session.error
        if error is None or error is self._announced or self._unusable or not session.assignment:
            return
        self._announced = error
        console.say(f"rank {session.assignment.rank}: {str(error).splitlines()[0]}")
        if isinstance(error, PeerFailed) and self._on_failure != "raise":
            action = self._on_failure if callable(self._on_failure) else self._exit
            Background("on-failure", partial(action, error), _report_callback_error).try_start()

    def _exit(self, error: PeerFailed) -> None:
        try:
            self._leave(None, hurried=True)
        finally:
            os._exit(1)


def _report_callback_error(error: BaseException) -> None:
    if not isinstance(error, SystemExit):  # Which ends only its own thread, as it would any other.
        console.report_crash(error)


def _peers_of(blocks: Iterable[pb.RosterPage.Block]) -> list[Peer]:
    peers: list[Peer] = []
    for block in blocks:
        seats, labels = block.seats, block.labels
        for index in range(seats):
            task_id = seat_task_id(block.task_id, seats, index) or None
            peers.append(Peer(len(peers), block.host, block.port or None, task_id, dict(labels) if labels else {}))
    return peers
