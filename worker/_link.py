"""A member's standing stream. It outlives any one connection, and resends whatever is unanswered."""

import math
import threading
import time
from collections.abc import Callable, Hashable, Iterator

import tenacity

from tracker_proto.addresses import is_loopback
from tracker_proto.channel import grpc
from tracker_proto.errors import TrackerLost
from tracker_proto.reports import describe_progress, error_of
from tracker_proto.v1 import tracker_pb2 as pb
from worker._connection import Connection, Setback
from worker._dial import Dialer
from worker._patience import Patience
from worker._question import Question
from worker._report import if_slow, say, trace
from worker._settings import finite, limit, settings

_PAUSE = tenacity.wait_random_exponential(multiplier=0.01, max=0.1)
_PAUSE_AFTER_LOSS = 1.0


class Link:
    def __init__(self, join: pb.Join, dialer: Dialer, patience: Patience) -> None:
        self.join = join
        self.dialer = dialer
        self.connection: Connection | None = None
        self.welcome: pb.Welcome | None = None
        self.assignment: pb.Assignment | None = None
        self.outcome: pb.Down | None = None
        self.error: Exception | None = None
        """What calls raise. It is cleared if a tracker that was only silent comes back."""
        self.closed = threading.Event()
        self.on_news: Callable[[], None] = lambda: None
        """Called on the link's thread when `outcome` or `error` is set."""
        self.stacks: Callable[[], str] = lambda: ""
        self.say = say
        self._patience = patience
        self._advertised = bool(join.host)
        self._lock = threading.RLock()
        self._send: Callable[[bytes], None] = lambda data: None
        self._traces_rpc = "rpc" in settings.debug
        self._questions: dict[Hashable, Question] = {}
        self._statements: list[bytes] = []
        self._settled = threading.Event()

    @property
    def lost(self) -> bool:
        return self.error is not None and self.outcome is None

    def open(self) -> pb.Assignment:
        """Blocks until the group has formed."""
        threading.Thread(target=self._run, name="tracker-link", daemon=True).start()
        try:
            self._patience.wait(self._settled, self.say)
            if self.assignment is None:
                self.check()
                raise TrackerLost("The tracker closed the stream before the group formed")
        except BaseException:
            self.close()
            raise
        if_slow("joining the group", time.monotonic() - self._patience.started)
        return self.assignment

    def ask(self, key: Hashable, message: pb.Up) -> pb.Down:
        question = Question(message)
        try:
            with self._lock:
                self.check()
                self._questions[key] = question
                self._send(question.data)
                if self.closed.is_set():
                    question.answer(None)
            answer = question.wait(self.say)
        finally:
            self._questions.pop(key, None)
        if answer is None:
            self.check()
            raise TrackerLost(f"The link to the tracker ended during {question}")
        return answer

    def tell(self, message: pb.Up) -> None:
        with self._lock:
            self._statements.append(data := message.SerializeToString())
            self._send(data)

    def check(self) -> None:
        if error := self.error:
            raise error.with_traceback(None)

    def leave(self, timeout: float = math.inf) -> None:
        """Returns once the tracker has said goodbye, or cannot."""
        self.tell(pb.Up(leave=pb.Empty()))
        deadline = time.monotonic() + min(timeout, limit(settings.heartbeat_timeout) + self._patience.time_to_return())
        while not (self.closed.wait(0.1) or self.lost or time.monotonic() > deadline):
            pass

    def close(self) -> None:
        self.closed.set()
        self._release_waiters()
        if self.connection:
            self.connection.close()

    # The rest runs on the link's own thread.

    def _run(self) -> None:
        try:
            while not (self.closed.is_set() or self.outcome):
                self._listen(self._connect())
        except Setback as setback:
            if self.assignment:
                self._lose(str(setback.error))
            else:
                self.error = self._patience.unreachable(0)
        except Exception as error:
            self.error = self.error or (None if self.closed.is_set() else error)
        finally:
            self.close()
            self._settled.set()

    def _connect(self) -> Iterator[bytes]:
        if self.assignment:
            return self._reconnect()
        try:
            return self._attempt()
        except Setback as setback:  # Most joins succeed at once, and are spared the setting up of retries.
            if self._is_final(setback):
                raise
            return self._keep_trying()

    def _reconnect(self) -> Iterator[bytes]:
        seconds = self._patience.time_to_return()
        alarm = threading.Timer(min(seconds, 1e8), self._lose, [f"it did not come back within {seconds:g} s"])
        alarm.name, alarm.daemon = "tracker-alarm", True
        alarm.start()
        try:
            return self._keep_trying()
        finally:
            alarm.cancel()

    def _keep_trying(self) -> Iterator[bytes]:
        on_setback = tenacity.retry_if_exception_type(Setback)
        return tenacity.Retrying(retry=on_setback, wait=_PAUSE, stop=self._give_up, reraise=True)(self._attempt)

    def _give_up(self, state: tenacity.RetryCallState) -> bool:
        setback = state.outcome.exception() if state.outcome else None
        assert isinstance(setback, Setback)
        return self._is_final(setback)

    def _is_final(self, setback: Setback) -> bool:
        worth_retrying = self._patience.endure(setback)
        if self.closed.is_set():
            return True
        if not self.assignment:
            return not worth_retrying
        if self.error and setback.silent:
            self.closed.wait(_PAUSE_AFTER_LOSS)  # It may be only paused, and would take our absence for death.
            return False
        replaced = setback.step == "stale" and not (self.welcome and self.welcome.durable)
        return bool(self.error) or replaced

    def _attempt(self) -> Iterator[bytes]:
        connection = self.dialer.dial()
        stream = connection.session(self._next_join(connection))
        with self._lock:
            self._send, earlier, self.connection = stream.send, self.connection, connection
            for data in [question.again() for question in list(self._questions.values())] + self._statements:
                stream.send(data)
        if earlier:
            earlier.close()
        if self.closed.is_set():
            raise TrackerLost("The link was closed")
        try:
            welcome = pb.Down.FromString(next(stream.replies, b"")).welcome
        except grpc.RpcError as error:
            raise self.dialer.explain(connection, error) from None
        if not welcome.instance:
            raise Setback.at("connection", connection.address, "the tracker is closing")
        if not self.welcome:
            if_slow("reaching the tracker", time.monotonic() - self._patience.started)
        with self._lock:
            if self.error:
                self.say("the tracker is back")
            self.welcome, self.error = welcome, None
            self._patience.reached(welcome)
        return stream.replies

    def _next_join(self, connection: Connection) -> bytes:
        join = self.join
        join.attempt += 1
        if not self.assignment:
            left = finite(self._patience.form_deadline - time.monotonic())
            join.timeout = 0 if left is None else max(left, 0.01)
            if not self._advertised:
                join.host = "" if is_loopback(connection.own_host) else connection.own_host
        return pb.Up(join=join).SerializeToString()

    def _listen(self, replies: Iterator[bytes]) -> None:
        try:
            for data in replies:
                self._hear(pb.Down.FromString(data))
                if self.closed.is_set():
                    return
        except grpc.RpcError as error:
            trace("rpc", "drop", str(error))
            if error.code() == grpc.StatusCode.INVALID_ARGUMENT:
                raise TrackerLost(f"The tracker ended this worker's stream: {error.details()}") from None
        self._patience.dropped()

    def _hear(self, down: pb.Down) -> None:
        kind = down.WhichOneof("kind")
        if kind == "round" or kind == "reply":
            key = (kind, down.round.round if kind == "round" else down.reply.id)
            if question := self._questions.get(key):
                question.answer(down)
        elif kind == "assignment":
            self._seat(down.assignment)
        elif kind == "progress":
            self.say(f"waiting for the group ({down.progress.waited:.0f} s): {describe_progress(down.progress)}")
        elif kind == "stack_request":
            stack = pb.Stack(request=down.stack_request, text=self.stacks())
            self._send(pb.Up(stack=stack).SerializeToString())
        elif kind == "goodbye":
            self.closed.set()
        elif kind == "finished" or error_of(down):
            self.outcome, self.error = down, error_of(down)
            self._announce()
        if self._traces_rpc:
            trace("rpc", kind or "unknown", "received")

    def _seat(self, assignment: pb.Assignment) -> None:
        if self.assignment is None and self.welcome:
            self.assignment = assignment
            self.join.generation = assignment.generation
            self.dialer.pin(self.welcome.instance)
            self._settled.set()

    def _lose(self, why: str) -> None:
        with self._lock:
            if self.error or self.closed.is_set() or self._patience.away_since is None:
                return
            self.error = TrackerLost(f"Lost the tracker at {self.connection and self.connection.address}: {why}")
        self._announce()

    def _announce(self) -> None:
        self._settled.set()
        self.on_news()
        self._release_waiters()

    def _release_waiters(self) -> None:
        with self._lock:
            for question in list(self._questions.values()):
                question.answer(None)
