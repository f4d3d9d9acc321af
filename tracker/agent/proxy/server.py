"""The socket at which this launcher's children join the group. worker/_client/local.py is the other end."""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from google.protobuf.message import DecodeError

from tracker.agent.proxy.connection import ChildConnection, Handlers
from tracker.agent.proxy.session import ProxySession
from tracker.agent.system.listener import UnixListener
from tracker.agent.system.loop import Loop
from tracker.tasks import Tasks, in_thread
from tracker_proto import channel as wire
from tracker_proto import limits, reasons
from tracker_proto.errors import TrackerError
from tracker_proto.installs import Install, mismatch
from tracker_proto.v1 import tracker_pb2 as pb
from worker._client import exits
from worker._client.actions import Tell
from worker._client.link import Link
from worker._client.local import PAGE, SHORTCUT, STATUS, frame
from worker._common import install, procfs
from worker._common.timeouts import limit

_LONGEST_PING_GAP = 1.0
_ANSWER_SECONDS = 0.5
_EMPTY = frame(b"")
_SILENCE = "silence: its connection was lost and did not return in {:g} s (killed, frozen or cut off)"


class ProxyServer(UnixListener):
    """Lasts as long as the launcher. Each generation has its own proxy."""

    def __init__(self, loop: Loop, path: str, seats: int) -> None:
        """Raises OSError."""
        super().__init__(loop, path, seats, partial(ChildConnection, self, self._greet))
        self.proxy: Proxy | None = None

    def _greet(self, connection: ChildConnection, hello: bytes) -> Handlers:
        method, ticket, theirs = (*hello.decode(errors="replace").split(" ", 2), "", "")[:3]
        seat = self.proxy.session.seat_of(ticket) if self.proxy else None
        # A child that has been let in cannot do without its two connections for lines and the roster.
        is_full = method in ("Session", SHORTCUT) and len(self.connections) > self.most / 3
        if self.proxy is None or seat is None or is_full:
            raise ValueError("not let in")  # It will dial the tracker, which says what is wrong.
        if (child := Install.decode(theirs.encode())).protocol != wire.PROTOCOL:
            return _refuse(connection, child)
        connection.send(_EMPTY)
        return self.proxy.admit(connection, seat, method)


def _frames(*messages: pb.Down) -> bytes:
    return b"".join(frame(message.SerializeToString()) for message in messages)


def _refuse(connection: ChildConnection, child: Install) -> Handlers:
    """A child that names its install words this itself. Any other takes the greeting for a yes, and sends its Join."""
    import psutil

    own = install.with_origin()
    with contextlib.suppress(psutil.Error, IndexError):
        python = child.python or psutil.Process(connection.pid).cmdline()[0]
        child = child._replace(python=python, path=child.path or f"the packages of {python}")
    refusal = pb.Refusal(reason=reasons.VERSION, detail=mismatch("this process", child, "its launcher", own))
    answers = _frames(pb.Down(welcome=pb.Welcome(instance="refused")), pb.Down(refusal=refusal))
    connection.send(frame(own.encode()))
    return Handlers(lambda join: connection.send(answers))


@dataclass
class Recipients:
    """By seat, the connections on which one generation's children get their news. The link writes to them."""

    streams: dict[int, ChildConnection] = field(default_factory=dict)
    waiting: dict[int, ChildConnection] = field(default_factory=dict)
    """The shortcuts that are owed a result."""

    def tell(self, tell: Tell) -> None:
        """From any thread."""
        data = frame(tell.data)
        for seat in tell.seats:
            if (tell.is_result or tell.is_alarm) and (shortcut := self.waiting.pop(seat, None)):
                shortcut.send(data if tell.is_result else _EMPTY)
                if tell.is_result:
                    continue
            if stream := self.streams.get(seat):
                stream.send(data)


class Proxy:
    """Connects one generation's children to its `ProxySession`."""

    def __init__(
        self, loop: Loop, tasks: Tasks, link: Link, recipients: Recipients, explain: Callable[[int, pb.Exit], None]
    ) -> None:
        """`explain` adds what the machine shows to the exception that a child reports."""
        assert isinstance(link.session, ProxySession)
        self.session = link.session
        self._loop = loop
        self._link = link
        self._explain = explain
        self._world_size = link.seat().world_size
        self._streams, self._waiting = recipients.streams, recipients.waiting
        self._shortcuts: dict[int, ChildConnection] = {}
        self._latest_data, self._latest_enter = b"", pb.Enter()
        self._answers: dict[int, asyncio.Future[pb.Activity]] = {}
        self._silent_since: dict[int, float] = {}
        self._dropped_at: dict[int, float] = {}
        self._roster: asyncio.Future[list[bytes]] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._tasks = tasks

    def admit(self, connection: ChildConnection, seat: int, method: str) -> Handlers:
        if method == "Session":
            return Handlers(partial(self._hear, connection, seat), partial(self._dropped, connection, seat))
        if method == SHORTCUT:
            self._close_shortcut(seat)
            self._shortcuts[seat] = connection
            return Handlers(partial(self._hear_shortcut, connection, seat))
        return Handlers(lambda data: self._tasks.spawn(self._answer_call(connection, seat, method, data)))

    async def keep_watch(self, is_running: Callable[[int], bool]) -> None:
        """A child that has joined and then is frozen or gone fails, as it would if it had its own connection."""
        timeouts, resume = self.session.timeouts, limit(self.session.welcome.resume_timeout)
        while True:
            await asyncio.sleep(min(timeouts.heartbeat / 4, _LONGEST_PING_GAP))
            now, pids = self._loop.clock.now(), {seat: stream.pid for seat, stream in self._streams.items()}
            for stream in self._streams.values():
                stream.send(_EMPTY)
            # Without a tracker, it is the launcher itself that may have frozen them.
            stopped = [seat for seat, pid in pids.items() if self.session.is_confirmed and procfs.is_stopped(pid)]
            self._silent_since = {seat: self._silent_since.get(seat, now) for seat in stopped}
            silent = {seat: since + timeouts.heartbeat for seat, since in self._silent_since.items()} | self._dropped_at
            for seat, since in silent.items():
                if now - since > resume and is_running(seat):
                    self._dropped_at.pop(seat, None)
                    self._silent_since[seat] = math.inf
                    report = exits.failure(_SILENCE.format(resume), kind=pb.KIND_SILENCE)
                    report.seat, report.reported_by_child = seat, True
                    self._link.report(report, time.monotonic() - (now - since))

    def catch_up(self, seat: int) -> None:
        """Takes in what a child said before it exited."""
        if stream := self._streams.get(seat):
            stream.read_all()
        self._dropped_at.pop(seat, None)

    async def stack_of(self, seat: int) -> pb.Activity | None:
        """From the library itself, for a child that has no probe."""
        if not (stream := self._streams.get(seat)):
            return None
        self._answers[seat] = answer = self._loop.events.create_future()
        stream.send(_frames(pb.Down(look=pb.Look(request=1))))
        await asyncio.wait([answer], timeout=_ANSWER_SECONDS)
        return answer.result() if answer.done() else None

    def _hear_join(self, connection: ChildConnection, seat: int, join: pb.Join) -> None:
        if earlier := self._streams.get(seat):
            earlier.read_all()  # Its process may have just gone.
        if refusal := self.session.refusal_of(join):
            connection.send(_frames(pb.Down(welcome=self.session.welcome), pb.Down(refusal=refusal)))
            return
        self._streams[seat] = connection
        self._close_shortcut(seat)
        self._dropped_at.pop(seat, None)
        self._link.apply(self.session.child_joined, seat, join)

    async def _answer_call(self, connection: ChildConnection, seat: int, method: str, data: bytes) -> None:
        try:
            pages, status = await self._pages(seat, method, data), ""
        except (TrackerError, DecodeError) as error:
            pages, status = [], f"INVALID_ARGUMENT {error}"
        connection.send(b"".join([*(frame(PAGE + page) for page in pages), frame(STATUS + status.encode())]))

    def _hear(self, connection: ChildConnection, seat: int, data: bytes) -> None:
        message = pb.Up.FromString(data)
        if self._streams.get(seat) is not connection:
            if message.HasField("join"):  # Anything else is late, from a stream that has been replaced.
                self._hear_join(connection, seat, message.join)
            return
        if message.HasField("seen"):
            if (answer := self._answers.pop(seat, None)) and message.seen.seats:
                answer.set_result(message.seen.seats[0])
            return
        if message.HasField("exit"):
            self._explain(seat, message.exit)
            self._link.privacy.hide_report(message.exit)  # The child may not know all of this seat's secrets.
        if shortcut := self._shortcuts.get(seat):
            shortcut.read_all()  # What the child said there, it said earlier.
        # Its session takes over an arrival that we have already, and will get the result.
        if not message.HasField("enter") or self._waiting.pop(seat, None) is None:
            self._check(message)
            self._link.apply(self.session.child_said, seat, message)
            self._schedule()

    def _hear_shortcut(self, connection: ChildConnection, seat: int, data: bytes) -> None:
        if data != self._latest_data:  # At a barrier, siblings all say the same.
            self._check(message := pb.Up.FromString(data))
            self._latest_data, self._latest_enter = data, message.enter
        self._waiting[seat] = connection
        self._link.apply(self.session.child_entered, seat, self._latest_enter)
        self._schedule()

    def _close_shortcut(self, seat: int) -> None:
        self._waiting.pop(seat, None)
        if shortcut := self._shortcuts.pop(seat, None):
            shortcut.close()

    def _schedule(self) -> None:
        """A timer that is too early is left to run. Most arrivals are sent long before theirs."""
        due = self.session.flush_at
        if due < (self._timer.when() if self._timer else math.inf):
            if self._timer:
                self._timer.cancel()
            self._timer = self._loop.events.call_at(due, self._flush)

    def _flush(self) -> None:
        self._timer = None
        self._link.apply(self.session.flush)
        self._schedule()

    def _dropped(self, connection: ChildConnection, seat: int) -> None:
        if self._streams.get(seat) is connection:
            del self._streams[seat]
            self._close_shortcut(seat)
            if seat in self.session.children:
                self._dropped_at[seat] = self._loop.clock.now()
            self._link.apply(self.session.child_dropped, seat)

    async def _pages(self, seat: int, method: str, data: bytes) -> list[bytes]:
        """Raises TrackerError."""
        if method == "Log":
            batch = pb.LogBatch.FromString(data)
            batch.child, batch.child_seat = batch.incarnation, seat
            if (receipt := await in_thread(self._link.send_lines, batch, math.inf)) is None:
                raise TrackerError("the tracker has not taken these lines")
            return [receipt.SerializeToString()]
        if method == "Roster":
            if self._roster is None or (self._roster.done() and self._roster.exception()):
                self._roster = in_thread(self._fetch_roster)
            return await asyncio.shield(self._roster)
        if method == "OpenXgboost":
            return [(await in_thread(self._open_xgboost, seat)).SerializeToString()]
        raise TrackerError(f"a launcher does not pass on {method[:40]!r}")

    def _fetch_roster(self) -> list[bytes]:
        return self._link.call(
            lambda to, caller: [page.SerializeToString() for page in to.pages("Roster", caller, pb.RosterPage)]
        )

    def _open_xgboost(self, seat: int) -> pb.XgboostPass:
        caller = pb.Caller(incarnation=self.session.join.incarnation, seat=seat)
        granted = self._link.call(lambda to, _: to.call("OpenXgboost", caller, pb.XgboostPass))
        assert self._link.connection is not None
        granted.host = granted.host or self._link.connection.endpoint.host
        return granted

    def _check(self, message: pb.Up) -> None:
        """The tracker would end the whole launcher's stream for it."""
        if message.HasField("enter"):
            limits.check_enter(message.enter)
            if message.enter.root >= self._world_size:
                raise ValueError("the root is not a rank")
        elif message.HasField("call"):
            limits.check_store_call(message.call)
