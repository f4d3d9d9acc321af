"""Drives a session with two threads: one takes the member's requests and keeps the time, and one dials and reads.

The member's own threads only put work on a queue and wait on another. They take no lock and never enter gRPC, so an
exception from a signal handler can end a wait, but can leave nothing half done.
"""

import contextlib
import queue
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from tracker_proto.addresses import is_loopback
from tracker_proto.errors import PeerFailed, TrackerError, TrackerLost
from tracker_proto.v1 import tracker_pb2 as pb
from worker._client.actions import Action, Answer, Changed, Check, Dial, Look, Reply, Request, Say, Send, Tell
from worker._client.outbox import Outbox
from worker._client.privacy import Privacy
from worker._client.retry import CALL_PAUSE, DialError, Stage
from worker._client.session import Session, State
from worker._client.transport import CallError, Route, Stream, Transport
from worker._common import console
from worker._common.settings import settings
from worker._common.threads import Background, Latch, take
from worker._common.timeouts import finite

_T = TypeVar("_T")
_Step = Callable[..., list[Action]]  # A method of the session, whose last argument is the time.
_HURRIED_SECONDS = 0.35  # For each of two steps, so that Ctrl-C takes effect within a second.
_POLL_SECONDS = 0.05


class Link:
    outbox: Outbox
    """There once the session is seated."""

    def __init__(
        self,
        session: Session,
        route: Route,
        *,
        on_change: Callable[[], None] = lambda: None,
        on_look: Callable[[pb.Look], object] = lambda look: None,
        on_check: Callable[[bytes], object] = lambda data: None,
        on_tell: Callable[[Tell], None] = lambda tell: None,
        say: Callable[[str], None] = console.say,
    ) -> None:
        """The callables run on the link's threads, and must not block. Only a launcher has checks and children."""
        self.session = session
        self.route = route
        self.connection: Transport | None = None
        self.privacy = Privacy()
        self.settled = Latch()
        """Set once the session is seated or closed."""
        self.closed = Latch()
        self._on_change = on_change
        self._on_look = on_look
        self._on_check = on_check
        self._on_tell = on_tell
        self._say = say
        self._lock = threading.Lock()  # Around the session, between the link's own threads.
        self._work: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._dials: queue.SimpleQueue[float] = queue.SimpleQueue()
        self._stream: Stream | None = None
        self._is_driven = True
        self._traces_rpc = "rpc" in settings.debug
        self._started = time.monotonic()

    # ---- On the member's threads ----

    @property
    def is_lost(self) -> bool:
        return self.session.error is not None and self.session.outcome is None

    @property
    def is_restarting(self) -> bool:
        return isinstance(error := self.session.error, PeerFailed) and error.restarting

    @property
    def stream_number(self) -> int:
        """Changes when the tracker may have forgotten what it was told. 0 while there is no stream."""
        return self.session.join.attempt if self.session.state is State.SEATED else 0

    def start(self) -> None:
        self._perform(self.session.start(time.monotonic()))
        Background("link", self._drive, self._crashed).start()
        Background("stream", self._dial_and_read, self._crashed).start()

    def seat(self) -> pb.Assignment:
        """Once settled. Raises whatever kept the member from its seat."""
        if self.session.assignment is None:
            self.check()
            raise TrackerLost("The tracker closed the stream before the group formed")
        console.if_slow("joining the group", time.monotonic() - self._started)
        return self.session.assignment

    def check(self) -> None:
        if error := self.session.error:
            raise error.with_traceback(None)

    def ask(self, message: pb.Up, timeout: float) -> pb.Down:
        answers: queue.SimpleQueue[Answer] = queue.SimpleQueue()
        request = Request(message, answers.put, timeout)
        try:
            self._post(self.session.ask, request)
            answer = take(answers) if self._is_driven else self.session.why_unusable()
        except BaseException:
            self._post(self.session.abandon, request)
            raise
        if isinstance(answer, Exception):
            raise answer.with_traceback(None)
        return answer

    def ask_and_abandon(self, message: pb.Up, timeout: float) -> None:
        """For a collective that was interrupted before the session heard of it."""
        request = Request(message, lambda answer: None, timeout)
        self._post(self.session.ask, request)
        self._post(self.session.abandon, request)

    def call(self, invoke: Callable[[Transport, pb.Caller], _T]) -> _T:
        """For the calls that do not travel on the stream."""
        results: queue.SimpleQueue[_T | BaseException] = queue.SimpleQueue()
        caller = pb.Caller(incarnation=self.session.join.incarnation)

        def run() -> None:
            results.put(self._retry(lambda connection: invoke(connection, caller), lambda: bool(self.session.error)))

        if not (thread := Background("call", run, results.put)).try_start():
            thread.run()
        while True:
            with contextlib.suppress(queue.Empty):
                result = results.get(timeout=_POLL_SECONDS)
                break
            self.check()  # A paused tracker would hold the call for a whole heartbeat timeout.
        if isinstance(result, BaseException):
            raise result
        return result

    def report(self, exit_: pb.Exit, since: float | None = None) -> None:
        """Tells a seat's outcome. `since` is when it first showed, by `time.monotonic`."""
        now = time.monotonic()
        since = now if since is None else since
        exit_.time = time.time() - (now - since)
        self.privacy.hide_report(exit_)
        self._post(self.session.report, exit_, since)

    def depart(self, report: pb.Exit) -> None:
        self.privacy.hide_report(report)
        self._post(self.session.depart, report)

    def ask_grace(self) -> None:
        self._post(self.session.ask_grace)

    def redial(self) -> None:
        """The tracker has moved. A stream to a machine that is gone would take a heartbeat timeout to end."""
        if connection := self.connection:
            self._work.put(connection.close)

    def tell_seen(self, seen: pb.Seen) -> None:
        self.privacy.hide_seen(seen)
        self._post(self.session.tell_seen, seen)

    def tell_checked(self, data: bytes) -> None:
        self._post(self.session.tell_checked, data)

    def master_address(self, leader_host: str) -> str:
        """Node 0 may have been told that it is localhost."""
        connection = self.connection
        is_elsewhere = connection and is_loopback(leader_host) and not is_loopback(connection.endpoint.host)
        return connection.address.host if connection and is_elsewhere else leader_host

    def leave(self, *, hurried: bool = False, wait_for_lines: bool = False) -> None:
        """Sends the last lines, and waits for the tracker's goodbye. Safe to repeat, from any thread.

        Lines that a stalled tracker has yet to take must not hold up a restart. Unless told to `wait_for_lines`, this
        then returns early, and a thread sees to the rest.
        """
        try:
            started, sent = time.monotonic(), self.outbox.mark()
            while not (sent.wait(_POLL_SECONDS) or self.outbox.is_stalled):
                if time.monotonic() - started < _HURRIED_SECONDS:
                    continue
                if hurried:
                    break
                later = partial(self.leave, wait_for_lines=True)
                if self.is_restarting and not wait_for_lines and Background("leave", later, self._crashed).try_start():
                    return
            self._say_goodbye(hurried)
        except BaseException:  # Interrupted. Going without a word would look like death.
            self._say_goodbye(hurried=True)
            raise

    def close(self) -> None:
        self._post(self.session.close, None)
        self.closed.wait(_HURRIED_SECONDS)

    def _say_goodbye(self, hurried: bool) -> None:
        self._post(self.session.leave)
        if not self.closed.wait(_HURRIED_SECONDS) and not hurried:
            self.closed.wait()  # The session has a deadline.
        self.close()

    def _post(self, step: _Step, *arguments: Any) -> None:
        if self._is_driven:
            self._work.put(partial(self.apply, step, *arguments))

    # ---- On the link's threads ----

    def apply(self, step: _Step, *arguments: Any) -> None:
        """Also for the agent's loop, which no signal handler interrupts. It saves a hop between threads."""
        with self._lock:
            if actions := step(*arguments, time.monotonic()):
                self._perform(actions)

    def read(self, take_from: Callable[[Session, float], _T]) -> _T:
        """For the agent's loop. The session does not change meanwhile."""
        with self._lock:
            return take_from(self.session, time.monotonic())

    def _perform(self, actions: list[Action]) -> None:
        for action in actions:
            if isinstance(action, Reply):
                action.request.answer(action.answer)
            elif isinstance(action, Send):
                assert self._stream is not None
                self._stream.send(action.data)
            elif isinstance(action, Tell):
                self._on_tell(action)
            elif isinstance(action, Changed):
                self._changed()
            elif isinstance(action, Dial):
                self._dials.put(action.pause)
            elif isinstance(action, Say):
                self._say(action.text)
            elif isinstance(action, Look):
                self._on_look(action.look)
            elif isinstance(action, Check):
                self._on_check(action.data)

    def _changed(self) -> None:
        session = self.session
        if session.assignment and not self.settled.is_set:
            stall_timeout = session.timeouts.heartbeat + (session.time_to_return if session.welcome.durable else 0)
            self.outbox = Outbox(
                session.assignment.rank,
                stall_timeout,
                self.send_lines,
                self._work.put,
                self.privacy,
                lambda: self.is_lost,
            )
        if session.assignment or session.state is State.CLOSED:
            self.settled.set()
        if session.state is not State.SEATED:  # Its deadline has moved. A seated session has none of its own.
            self._post(session.tick)
        self._on_change()

    def _drive(self) -> None:
        session = self.session
        try:
            while session.state is not State.CLOSED:
                if (wait := session.wake_at - time.monotonic()) <= 0:
                    self.apply(session.tick)
                    continue
                try:
                    work = self._work.get(timeout=min(wait, 3600) + 0.001)
                except queue.Empty:
                    continue
                work()
        except BaseException as error:
            self._crashed(error)
        finally:
            self._shut_down()

    def _shut_down(self) -> None:
        self._is_driven = False  # Before the queue is emptied, so that whoever adds to it later does not wait.
        try:
            if self.session.assignment:
                self.outbox.close()
            while not self._work.empty():
                self._work.get()()  # A closed session answers every request with its error.
            self._dials.put(0)
            if self.connection:
                self.connection.close()
        finally:
            self.closed.set()
            self._on_change()

    def _crashed(self, error: BaseException) -> None:
        if self.session.state is State.CLOSED:
            return
        if not isinstance(error, TrackerError | ValueError):  # These are the user's to mend, and say how.
            console.report_crash(error)
            error = TrackerLost(f"The link to the tracker has failed: {error!r}")
        self.apply(self.session.close, error)

    def _dial_and_read(self) -> None:
        while True:
            if pause := self._dials.get():
                self.closed.wait(pause)
            if self.session.state is State.CLOSED:
                return
            try:
                self._read(*self._open_stream())
                self.apply(self.session.dropped)
            except DialError as failure:
                self.apply(self.session.dial_failed, failure)

    def _open_stream(self) -> tuple[Transport, Stream]:
        session = self.session
        connection = self.route.reach(session)
        if credentials := getattr(self.route, "credentials", None):  # The way to a launcher has none.
            self.privacy.add_tokens([credentials.token])
        with self._lock:
            if session.state is State.CLOSED:
                connection.close()
                raise TrackerLost("The link was closed")
            earlier, self.connection = self.connection, connection
            self._stream = stream = connection.session(session.opening(connection.own_host, time.monotonic()))
        if earlier:
            earlier.close()
        return connection, stream

    def _read(self, connection: Transport, stream: Stream) -> None:
        """Returns when a stream that was welcomed has ended."""
        try:
            first = pb.Down.FromString(next(stream.replies, b""))
        except CallError as error:
            raise self.route.explain(connection, error) from None
        if not first.welcome.instance:
            raise DialError.at(Stage.CONNECTION, connection.address, "the tracker is closing")
        if not self.session.welcome.instance:
            console.if_slow("reaching the tracker", time.monotonic() - self._started)
        self.session.located([str(connection.address)], self.route.source)
        self.apply(self.session.received, first)
        try:
            for data in stream.replies:
                self.apply(self.session.received, down := pb.Down.FromString(data))
                if self._traces_rpc:
                    console.trace("rpc", down.WhichOneof("kind") or "unknown", "received")
        except CallError as error:
            console.trace("rpc", "drop", str(error))
            if error.is_our_fault:
                raise TrackerLost(f"The tracker ended this worker's stream: {error}") from None

    def send_lines(self, batch: pb.LogBatch, timeout: float) -> pb.LogReceipt | None:
        """None unless the tracker has them."""
        batch.incarnation = self.session.join.incarnation
        if batch.child or (batch.messages and not batch.streams):  # Printed lines were hidden as they were read.
            self.privacy.hide_batch(batch)
        try:
            return self._retry(lambda to: to.call("Log", batch, pb.LogReceipt, finite(timeout)), lambda: self.is_lost)
        except TrackerError:
            return None

    def _retry(self, invoke: Callable[[Transport], _T], is_hopeless: Callable[[], bool]) -> _T:
        """Whatever else goes wrong, the session is reconnecting, or is about to learn why it cannot."""
        while self.connection and self.session.state is not State.CLOSED and not is_hopeless():
            try:
                return invoke(self.connection)
            except CallError as error:
                if error.is_our_fault or error.code == "DEADLINE_EXCEEDED":
                    raise TrackerError(str(error)) from None
                if error.code == "NOT_FOUND" and self.session.state is State.ENDED:
                    break
            self.closed.wait(CALL_PAUSE)
        raise self.session.why_unusable()
