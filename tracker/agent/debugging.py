"""A launcher's part in `tracker debug`, for one generation. Only a launcher with --debug loads this.

It holds the threads that wait for a session, and passes sessions on between them and the tracker. It lets a thread go
by hanging up on it.
"""

import asyncio
import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from tracker.agent.system.loop import Loop
from tracker.agent.watch.probe_socket import ProbeConnection, ProbeSocket
from tracker.agent.watch.seat import WatchedSeat
from tracker.agent.watch.watcher import SeatWatcher
from tracker_proto import limits
from tracker_proto.addresses import as_ip, is_loopback
from tracker_proto.seats import seat_ticket
from tracker_proto.v1 import debug_pb2 as pb
from tracker_proto.v1.tracker_pb2 import CONSEQUENCE_LOST_PEER
from worker._client.connection import Connection, Encryption
from worker._client.dial import Dialer
from worker._client.link import Link
from worker._client.session import Session
from worker._client.transport import CallError, Stream
from worker._common import consequences, console, stacks, tcp
from worker._common.text import cut, encodable
from worker._common.threads import Background
from worker._common.tokens import NO_AUTH
from worker._probe.channel import ATTACH
from worker._probe.debugger import line as wire

_TICK_SECONDS = 0.1
_ATTACH_SECONDS = 10.0
_REOPEN_SECONDS = 1.0
_WORDLESS = {"interrupt": wire.INTERRUPT, "cancel": wire.CANCEL, "end_of_input": wire.END_OF_INPUT}
_NO_PROBE = "it has ended, or runs no Python with a probe"
_NO_ANSWER = "it is stopped, or in native code that holds the GIL. `tracker stacks` may show where"


class DebuggersDialer(Dialer):
    """Whether a launcher with --debug may take commands from the tracker that it has reached.

    Whoever can pose as that tracker, or read a token off the wire, could run code in the ranks. So each connection is
    judged, before the launcher joins on it.
    """

    trusted: Connection | None = None
    """The latest connection that may carry commands."""

    def reach(self, session: Session) -> Connection:
        """Also raises ValueError. A launcher that has its seat keeps it, and only takes no more commands."""
        connection = super().reach(session)
        if not (why := self._why_not(connection) or self._probe(connection).bars_debugging):
            self.trusted = connection
        elif not session.assignment:
            connection.close()
            raise ValueError(f"--debug lets callers run code in the ranks, so it is refused here: {why}")
        return connection

    def _why_not(self, connection: Connection) -> str:
        """What the launcher knows by itself. A false tracker would answer the rest as it pleased."""
        host, port = connection.endpoint
        if self.target.guest_token:
            return "this launcher is admitted by the job's name alone. Set the same TRACKER_TOKEN for all launchers"
        if not is_loopback(host):
            if connection.encryption is Encryption.CLEAR:
                return "the connection crosses a network in clear. Leave out --plaintext and TRACKER_PLAINTEXT"
            if connection.token in ("", NO_AUTH):
                return "the connection crosses a network with no token. Leave out --no-auth"
        elif connection.encryption is Encryption.CLEAR or connection.token in ("", NO_AUTH):
            owner = tcp.owner_of_port(ip.packed, port) if (ip := as_ip(host)) else None
            if owner not in (None, 0, os.geteuid()):
                return f"the tracker's port belongs to another user ({owner}), and nothing proves who answers there"
        return ""


@dataclass(eq=False)
class _HeldThread:
    """A thread of a rank's that has called in. It waits, or has the session."""

    connection: ProbeConnection
    hold: pb.Hold
    hide: Callable[[str, bool], str]
    show: Callable[["_HeldThread", pb.Shown], None]
    on_hang_up: Callable[["_HeldThread"], None]
    seconds_left: float = math.inf
    _unfinished: str = ""

    def hear(self, message: dict[str, Any]) -> None:
        """Lines leave whole, so that no secret is split."""
        if "output" in message:
            whole, end, self._unfinished = (self._unfinished + message["output"]).rpartition("\n")
            if end:
                self.show(self, pb.Shown(output=self.hide(whole + end, False)))
        elif "is_cut" in message:
            note = f"\n… [the rest is left out, after {wire.OUTPUT_CHARS:,} characters]\n"
            self.show(self, pb.Shown(output=self.hide(self._unfinished, True) + note))
            self._unfinished = ""
        elif "asks" in message:
            self.show(self, pb.Shown(prompt=self.hide(self._unfinished, False)))
            self._unfinished = ""
        else:
            self.show(self, pb.Shown(completions=self.hide("\n".join(message["completions"]), False)))

    def hear_text(self, line: str) -> None:
        """Nothing but the debugger writes here."""

    def hung_up(self) -> None:
        self.on_hang_up(self)


@dataclass
class _DebugSession:
    number: int
    deadline: float
    """For the rank to call in."""
    thread: _HeldThread | None = None


class DebugRelay:
    def __init__(
        self, loop: Loop, socket: ProbeSocket, link: Link, dialer: DebuggersDialer, watcher: SeatWatcher, wait: float
    ) -> None:
        """`wait` is --debug-wait."""
        self._loop = loop
        self._socket = socket
        self._link = link
        self._dialer = dialer
        self._watcher = watcher
        self._wait = wait
        self._waiting: list[_HeldThread] = []
        self._sessions: dict[int, _DebugSession] = {}  # By seat.
        self._stream: Stream | None = None
        self._told: list[_HeldThread] = []
        self._is_anyone_debugging = False
        self._stream_number, self._opened_at = 0, -math.inf
        join, first = link.session.join, link.seat().rank
        socket.greeters = {
            seat_ticket(join.incarnation, first + seat): partial(self._greet, seat) for seat in range(join.seats)
        }

    async def serve(self, is_running: Callable[[], bool]) -> None:
        """Once the generation ends, every rank is let go, so that it can act on its signal."""
        try:
            now = self._loop.clock.now()
            while is_running():
                earlier, now = now, self._loop.clock.now()
                self._follow_link(now)
                self._keep_deadlines(now, now - earlier)
                if self._stream and self._told != self._waiting:
                    self._told = list(self._waiting)
                    self._send(pb.Offered(holds=pb.Offered.Holds(holds=[one.hold for one in self._told])))
                await asyncio.sleep(_TICK_SECONDS)
        finally:
            self._socket.greeters = {}
            self._close_stream()
            self._let_go(lambda thread: True)

    def _keep_deadlines(self, now: float, passed: float) -> None:
        if not self._is_anyone_debugging:
            for thread in self._waiting:
                thread.seconds_left -= passed
        link = self._link
        is_out_of_reach = link.is_lost or (link.stream_number > 0 and link.connection is not self._dialer.trusted)
        self._let_go(lambda thread: is_out_of_reach or thread.seconds_left <= 0)
        for seat, session in list(self._sessions.items()):
            if not session.thread and now >= session.deadline:
                self._end(seat, pb.Shown(refusal=_NO_ANSWER))

    def _let_go(self, is_meant: Callable[[_HeldThread], bool]) -> None:
        for thread in list(filter(is_meant, self._waiting)):
            thread.connection.close()

    # ---- The tracker's side ----

    def _follow_link(self, now: float) -> None:
        number, connection = self._link.stream_number, self._link.connection
        if self._stream and number != self._stream_number:
            self._close_stream()
        is_due = number and not self._stream and now - self._opened_at >= _REOPEN_SECONDS
        if is_due and isinstance(connection, Connection) and self._dialer.trusted is connection:
            first = pb.Offered(incarnation=self._link.session.join.incarnation)
            self._stream_number, self._opened_at, self._told = number, now, []
            try:
                self._stream = stream = connection.stream("OfferDebugging", first)
            except CallError:
                return
            Background("debug", partial(self._read, stream), console.report_crash).start()

    def _read(self, stream: Stream) -> None:
        """On a thread of its own."""
        post = self._loop.events.call_soon_threadsafe
        try:
            for data in stream.replies:
                post(self._obey, stream, pb.Ordered.FromString(data))
        except CallError:
            pass
        finally:
            post(self._obey, stream, None)

    def _close_stream(self) -> None:
        stream, self._stream, self._is_anyone_debugging = self._stream, None, False
        for seat in list(self._sessions):
            self._end(seat, pb.Shown(ended=""))
        if stream:
            stream.close()

    def _send(self, offered: pb.Offered) -> None:
        if self._stream:
            self._stream.send(offered.SerializeToString())

    def _obey(self, stream: Stream, order: pb.Ordered | None) -> None:
        if stream is not self._stream:
            return
        if order is None:
            self._close_stream()
            return
        seat = next((seat for seat, one in self._sessions.items() if one.number == order.session), None)
        match order.WhichOneof("kind"):
            case "open":
                self._open(order.open, order.session)
            case "typed" if seat is not None and (thread := self._sessions[seat].thread):
                thread.connection.send(_for_rank(order.typed))
            case "close" if seat is not None:
                self._end(seat, pb.Shown(ended=""))
            case "release":
                seats = set(order.release.seats)
                self._let_go(lambda thread: thread.hold.seat in seats)
            case "is_anyone_debugging":
                self._is_anyone_debugging = order.is_anyone_debugging

    def _open(self, seat: int, number: int) -> None:
        if seat in self._sessions:
            self._send(pb.Offered(session=number, shown=pb.Shown(refusal="it has a session already")))
            return
        self._sessions[seat] = _DebugSession(number, self._loop.clock.now() + _ATTACH_SECONDS)
        if thread := next((one for one in self._waiting if one.hold.seat == seat), None):
            self._waiting.remove(thread)
            self._begin(thread)
        elif (view := self._watcher.view_of(seat)) and view.script:
            view.script.connection.send(ATTACH)
        else:
            self._end(seat, pb.Shown(refusal=_NO_PROBE))

    def _begin(self, thread: _HeldThread) -> None:
        session = self._sessions[thread.hold.seat]
        session.thread = thread
        self._send(pb.Offered(session=session.number, torch_timeout=thread.hold.torch_timeout))
        thread.connection.send(wire.OPEN + b"\n")

    def _end(self, seat: int, last: pb.Shown) -> None:
        session = self._sessions.pop(seat)
        if session.thread:
            session.thread.connection.close()
        self._send(pb.Offered(session=session.number, shown=last))

    # ---- The ranks' side ----

    def _greet(self, seat: int, connection: ProbeConnection, hello: dict[str, Any]) -> _HeldThread | None:
        """With None, the connection is closed, and the thread goes on."""
        view, why = self._watcher.view_of(seat), hello["why"]
        if not view or (why == "crash" and not _is_worth_holding(view, connection.pid or hello["pid"], hello["cause"])):
            return None
        hide = partial(self._hide, seat)
        hold = pb.Hold(seat=seat, seconds=self._wait, torch_timeout=hello["torch_timeout"])
        hold.where = stacks.where([tuple(frame) for frame in hello.get("stack", ())])
        hold.cause = cut(hide(hello.get("cause", ""), False), limits.CAUSE_CHARS)
        thread = _HeldThread(
            connection, hold, hide, self._show, self._hear_hang_up, seconds_left=self._wait or math.inf
        )
        if (session := self._sessions.get(seat)) and not session.thread:
            self._begin(thread)
        elif why == "asked" or sum(one.hold.seat == seat for one in self._waiting) >= limits.HELD_THREADS:
            return None
        else:
            self._waiting.append(thread)
        return thread

    def _show(self, thread: _HeldThread, shown: pb.Shown) -> None:
        if (session := self._sessions.get(thread.hold.seat)) and session.thread is thread:
            self._send(pb.Offered(session=session.number, shown=shown))

    def _hear_hang_up(self, thread: _HeldThread) -> None:
        if thread in self._waiting:
            self._waiting.remove(thread)
        elif (session := self._sessions.get(thread.hold.seat)) and session.thread is thread:
            self._end(thread.hold.seat, pb.Shown(ended=""))

    def _hide(self, seat: int, text: str, is_cut: bool) -> str:
        return self._link.privacy.hider(seat).piece(encodable(text), follows_cut=False, ends_in_cut=is_cut)


def _is_worth_holding(view: WatchedSeat, pid: int, cause: str) -> bool:
    """A tool that the script runs may well fail. And a rank that has lost its peer would only put off the verdict."""
    is_script = not view.script or view.script.pid == pid
    return is_script and consequences.of_text(cause) != CONSEQUENCE_LOST_PEER


def _for_rank(typed: pb.Typed) -> bytes:
    kind = typed.WhichOneof("kind") or ""
    text = (typed.line or typed.complete).replace("\n", " ").encode()
    return (_WORDLESS.get(kind) or (wire.COMPLETE if kind == "complete" else wire.LINE) + text) + b"\n"
