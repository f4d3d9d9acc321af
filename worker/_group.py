"""A worker's place in a formed group."""

import os
import threading
import traceback
from collections.abc import Callable, Iterable, Sequence
from types import TracebackType
from typing import Any, Literal, NamedTuple, TypeVar

from tracker_proto import limits
from tracker_proto.channel import grpc
from tracker_proto.errors import PeerFailed, TrackerError, TrackerLost
from tracker_proto.reports import describe_status, error_of_problem
from tracker_proto.seats import seat_task_id
from tracker_proto.text import cut, cut_middle, encodable
from tracker_proto.v1 import tracker_pb2 as pb
from worker import _joining, _values
from worker._connection import Connection
from worker._link import Link
from worker._outbox import Outbox
from worker._report import say
from worker._settings import on_wire
from worker._store import Store

OnFailure = Literal["raise", "exit"] | Callable[[PeerFailed], object]
_T = TypeVar("_T")
_FORKED = "A forked child cannot use its parent's group"


class Peer(NamedTuple):
    rank: int
    host: str
    port: int | None
    task_id: str | None
    labels: dict[str, str]


class Group:
    """Made by `bootstrap()`. Safe to use from several threads."""

    def __init__(self, link: Link, seat: pb.Assignment, on_failure: OnFailure) -> None:
        self.rank = seat.rank
        self.world_size = seat.world_size
        self.local_rank = seat.local_rank
        self.local_world_size = seat.local_world_size
        self.node_rank = seat.node_rank
        self.generation = seat.generation
        self.job = (link.welcome and link.welcome.job) or None
        self.leader = (seat.leader_host, seat.leader_port)
        self.store = Store(link, self.check)
        self._link = link
        self._outbox = Outbox(link, seat.rank)
        self._roster = seat.roster
        self._peers: list[Peer] | None = None
        self._round = seat.round
        self._collective = threading.Lock()
        self._closing = threading.RLock()
        self._unusable = ""
        self._blocks: list[None] = []
        self._on_failure = on_failure
        self._confession: pb.Exit | None = None
        self._told: Exception | None = None
        link.on_news = self._react
        self._react()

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
        self._enter(message, timeout)

    def allgather(self, value: Any, timeout: float | None = None) -> list[Any]:
        """Every rank's value, in rank order. Values are bytes or JSON types."""
        values = self._enter(pb.Up(enter=pb.Enter(kind=pb.Enter.ALLGATHER, value=_values.pack(value))), timeout)
        return [_values.unpack(data) for data in values]

    def broadcast(self, value: Any = None, root: int = 0, timeout: float | None = None) -> Any:
        """The root's value. The other ranks' values are ignored."""
        if not 0 <= root < self.world_size:
            raise ValueError(f"root must be a rank from 0 to {self.world_size - 1}, not {root}")
        data = _values.pack(value) if root == self.rank else b""
        (data,) = self._enter(pb.Up(enter=pb.Enter(kind=pb.Enter.BROADCAST, root=root, value=data)), timeout)
        return _values.unpack(data)

    def close(self) -> None:
        """Flushes logs and leaves cleanly."""
        self._leave(None)

    def _enter(self, message: pb.Up, timeout: float | None) -> Sequence[bytes]:
        self.check()
        if timeout is not None:
            message.enter.timeout = on_wire(timeout)
        with self._collective:
            message.enter.round = self._round
            result = self._link.ask(("round", self._round), message).round
            self._round += result.over
        if result.HasField("problem"):
            raise error_of_problem(result.problem)
        return result.values

    def _fetch_roster(self) -> list[pb.RosterPage]:
        return self._call(lambda connection, caller: list(connection.pages("Roster", caller, pb.RosterPage)))

    def _call(self, call: Callable[[Connection, pb.Caller], _T]) -> _T:
        """For the calls that do not travel on the stream."""
        link = self._link
        while True:
            self.check()
            assert link.connection is not None
            try:
                return call(link.connection, pb.Caller(incarnation=link.join.incarnation))
            except grpc.RpcError as error:  # The link is reconnecting, or is about to learn why it cannot.
                if error.code() == grpc.StatusCode.INVALID_ARGUMENT:
                    raise TrackerError(error.details()) from None
            except ValueError:  # The link has just replaced this channel.
                pass
            if link.closed.wait(0.05):
                self.check()
                raise TrackerLost("The link to the tracker has ended")

    def _confess(self, fault: BaseException | pb.Exit | None) -> None:
        """Reports this worker's failure, once."""
        if self._confession is None and (report := fault if isinstance(fault, pb.Exit) else _exit_report(fault)):
            self._confession = report
            self._link.tell(pb.Up(exit=report))

    def _leave(self, error: BaseException | None, hurried: bool = False) -> None:
        if self._unusable == _FORKED:
            return
        with self._closing:
            if self._unusable:
                return
            self._unusable = "This worker has left its group"
            self._confess(error)  # First, since its time of arrival decides the blame.
            _joining.depart(self._link, self._outbox, hurried or isinstance(error, KeyboardInterrupt))

    def _disown(self) -> None:
        self._unusable = _FORKED
        if self._link.connection:
            self._link.connection.disown()

    def _react(self) -> None:
        error = self._link.error
        if error is None or error is self._told or self._unusable:
            return
        self._told = error
        say(f"rank {self.rank}: {str(error).splitlines()[0]}")
        if isinstance(error, PeerFailed) and self._on_failure != "raise":
            action = self._on_failure if callable(self._on_failure) else self._exit
            threading.Thread(target=action, args=(error,), name="tracker-on-failure", daemon=True).start()

    def _exit(self, error: PeerFailed) -> None:
        try:
            self._leave(None, hurried=True)
        finally:
            os._exit(1)


def _peers_of(blocks: Iterable[pb.RosterPage.Block]) -> list[Peer]:
    peers: list[Peer] = []
    for block in blocks:
        seats, labels = block.seats, block.labels
        for index in range(seats):
            task_id = seat_task_id(block.task_id, seats, index) or None
            peers.append(Peer(len(peers), block.host, block.port or None, task_id, dict(labels) if labels else {}))
    return peers


def _exit_report(error: BaseException | None) -> pb.Exit | None:
    if isinstance(error, SystemExit):
        if not error.code:
            return None
        status = error.code & 0xFF if isinstance(error.code, int) else 1
        said = "" if isinstance(error.code, int) else f": {_values.as_text(error.code)}"
        return pb.Exit(cause=encodable(cut(describe_status(status) + said, limits.CAUSE_CHARS)), status=status)
    if error is None or isinstance(error, GeneratorExit):
        return None
    first_line = _values.as_text(error).strip().partition("\n")[0]
    return pb.Exit(
        cause=encodable(cut(f"{type(error).__name__}: {first_line}".removesuffix(": "), limits.CAUSE_CHARS)),
        traceback=encodable(cut_middle("".join(traceback.format_exception(error)), limits.TRACEBACK_CHARS)),
    )
