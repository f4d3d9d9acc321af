"""A member's side of the protocol, with no I/O, no clock and no lock. Each method returns the actions to perform.

A session outlives any one stream. After a drop it joins again and repeats whatever is unanswered, which is always safe:
so a lost connection, a restarted tracker and a new leader are one case.
"""

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass

from tracker_proto.addresses import is_loopback
from tracker_proto.errors import JoinTimeout, TrackerError, TrackerLost, TrackerUnreachable
from tracker_proto.v1 import tracker_pb2 as pb
from worker._client.actions import Action, Changed, Check, Dial, Look, Request, Say, Send
from worker._client.requests import Requests, grace_for
from worker._client.retry import PAUSE_AFTER_LOSS, DialError, Retry, Stage
from worker._common.reports import describe_progress, error_of, missing_of
from worker._common.timeouts import limit

_FIRST_REPORT, _LONGEST_REPORT_GAP = 2.0, 60.0
_LAST_TRY = 1.0


class State(enum.Enum):
    CONNECTING = "has no seat, and no tracker has welcomed this stream"
    JOINING = "is welcomed, and waits for the group to form"
    SEATED = "has its rank, and a stream"
    RECONNECTING = "has lost its stream; calls wait"
    LOST = "has waited too long; calls raise, but a silent tracker may yet return"
    ENDED = "has heard the outcome, and may still send its last lines"
    CLOSED = "is over"


TRANSITIONS = {
    State.CONNECTING: {State.JOINING, State.CLOSED},
    State.JOINING: {State.SEATED, State.CONNECTING, State.CLOSED},
    State.SEATED: {State.RECONNECTING, State.ENDED, State.CLOSED},
    State.RECONNECTING: {State.SEATED, State.LOST, State.CLOSED},
    State.LOST: {State.SEATED, State.CLOSED},
    State.ENDED: {State.CLOSED},
    State.CLOSED: set(),
}
_ASKING = (State.SEATED, State.RECONNECTING)
_WITH_STREAM = (State.JOINING, State.SEATED, State.ENDED)


@dataclass(frozen=True)
class Timeouts:
    """In seconds, with `math.inf` for no limit."""

    form: float
    connect: float
    heartbeat: float
    reconnect: float


class Session:
    """Others read its public attributes, and only it writes them."""

    def __init__(self, join: pb.Join, timeouts: Timeouts, retry: Retry, now: float) -> None:
        self.join = join
        self.timeouts = timeouts
        self.state = State.CONNECTING
        self.welcome = pb.Welcome()
        self.assignment: pb.Assignment | None = None
        self.outcome: pb.Down | None = None
        self.error: Exception | None = None
        """What calls raise. It is cleared if a tracker that was only silent comes back."""
        self.wind_down: str | None = None
        """Why a launcher is asked to end its children."""
        self.wind_down_ends_job = False
        self.grace: bool | None = None
        """The answer to `ask_grace`."""
        self.is_confirmed = False
        """The present stream has brought the assignment, so the tracker still counts on this member."""
        self._actions: list[Action] = []
        self._said: list[pb.Up] = []  # Repeated on every stream, ahead of the exits.
        self._requests = Requests(self._actions)
        self._retry = retry
        self._chose_host = bool(join.host)
        self._crowd = join.launchers or join.world_size // max(join.seats, 1)
        self._addresses: Sequence[str] = ()
        self._source = ""
        self._form_deadline = now + timeouts.form
        self._away_since = now
        self._report_after = _FIRST_REPORT
        self._progress = pb.Progress()
        self.was_spare = self._is_overdue = False
        self._exits: dict[tuple[int, bool], tuple[pb.Exit, float]] = {}  # Each with the time of its first sign.
        self._commit: pb.CommitId | None = None
        self._keeps_commits = False
        self._leave_by: float | None = None
        self._deadline = self._connect_deadline()
        """When the present state has lasted too long."""

    @property
    def wake_at(self) -> float:
        """When `tick` is due."""
        report = self._away_since + self._report_after if self.state is State.CONNECTING else math.inf
        return min(self._deadline, self._requests.due, self._leave_by or math.inf, report)

    @property
    def time_to_return(self) -> float:
        """How long a tracker that has gone is waited for."""
        if self.welcome.durable:
            return self.timeouts.reconnect
        return limit(self.welcome.resume_timeout) if self.welcome.instance else 0

    @property
    def is_tracker_down(self) -> bool:
        """The latest dial was turned away, so the tracker is not merely paused or cut off."""
        return self._retry.last is not None and self._retry.last.was_turned_away

    def may_be_given_up(self, now: float) -> bool:
        """Whether a tracker could by now take this member for dead. One that is known to be absent could not."""
        if self.state is not State.RECONNECTING:
            return self.error is not None and self.outcome is None
        is_absent = self.welcome.durable and self.is_tracker_down
        return not is_absent and now - self._away_since >= limit(self.welcome.resume_timeout)

    def why_unusable(self) -> Exception:
        return self.error or TrackerLost("The link to the tracker has ended")

    # ---- From the member ----

    def start(self, now: float) -> list[Action]:
        return [Dial(0)]

    def ask(self, request: Request, now: float) -> list[Action]:
        may_ask = self.state in _ASKING and self._leave_by is None and self.error is None
        self._requests.ask(request, now, None if may_ask else self.why_unusable())
        if not may_ask:
            self._fail_requests()
        return self._take()

    def abandon(self, request: Request, now: float) -> list[Action]:
        self._requests.abandon(request)
        return self._take()

    def report(self, exit_: pb.Exit, since: float, now: float) -> list[Action]:
        """A seat's outcome, which first showed at `since`. It is repeated on every stream."""
        if self._leave_by is None:
            self._exits[exit_.seat, exit_.reported_by_child] = exit_, since
            self._send_exit(exit_, since, now)
        return self._take()

    def depart(self, report: pb.Exit, now: float) -> list[Action]:
        return self._say(pb.Up(depart=report))

    def ask_grace(self, now: float) -> list[Action]:
        return self._say(pb.Up(ask_grace=pb.Empty()))

    def tell_seen(self, seen: pb.Seen, now: float) -> list[Action]:
        """It is worth nothing later, so it is not repeated."""
        self._send(pb.Up(seen=seen))
        return self._take()

    def tell_checked(self, data: bytes, now: float) -> list[Action]:
        """It is not repeated. What the tracker does not hear is not known."""
        self._send(pb.Up(checked=data))
        return self._take()

    def leave(self, now: float) -> list[Action]:
        if self.state is State.LOST:
            self._close()
        elif self._leave_by is None and self.state is not State.CLOSED:
            self._leave_by = now + self.timeouts.heartbeat + self.time_to_return
            self._fail_requests()  # The tracker takes none from a member that has left.
            self._requests.disconnected()
            self._send(pb.Up(leave=pb.Empty()))
        return self._take()

    def close(self, error: Exception | None, now: float) -> list[Action]:
        self._close(error)
        return self._take()

    # ---- From the transport ----

    def located(self, addresses: Sequence[str], source: str) -> None:
        """Only for the words of an error."""
        self._addresses, self._source = addresses, source

    def opening(self, own_host: str, now: float) -> bytes:
        """The first message of a new stream. `own_host` is our address on the route to the tracker."""
        join = self.join
        join.attempt += 1
        if self._commit:
            join.commit.CopyFrom(self._commit)
        if not self.assignment:
            join.timeout = max(self._form_deadline - now, 0.01) if self._form_deadline < math.inf else 0
            if not self._chose_host:
                join.host = "" if is_loopback(own_host) else own_host
        return pb.Up(join=join).SerializeToString()

    def dial_failed(self, failure: DialError, now: float) -> list[Action]:
        is_worth_retrying = self._retry.failed(failure, now)
        if self.state is State.CONNECTING and not is_worth_retrying:
            self._close(self._unreachable(now))
        elif self.state is State.LOST and not failure.was_turned_away:
            self._actions.append(Dial(PAUSE_AFTER_LOSS))  # It may be only paused, and would take absence for death.
        elif self.state is State.LOST:
            self._close()
        elif self.assignment and failure.stage is Stage.STALE and not self.welcome.durable:
            self._close(self._lost(str(failure.error)))  # Another tracker has the port, and ours cannot return.
        elif self.state is not State.CLOSED:
            self._actions.append(Dial(self._retry.pause(now - self._away_since, 0 if self.assignment else self._crowd)))
        return self._take()

    def received(self, down: pb.Down, now: float) -> list[Action]:
        kind = down.WhichOneof("kind")
        if kind == "round":
            self._requests.hear_round(down, now)
        elif kind == "reply":
            self._requests.hear_reply(down)
        elif self.state is not State.CLOSED:
            self._hear(kind, down, now)
        if self._keeps_commits and down.HasField("commit"):
            self._commit = down.commit
        return self._take()

    def dropped(self, now: float) -> list[Action]:
        """A stream that had been welcomed has ended."""
        self._requests.disconnected()
        self._away_since, self._report_after, self.is_confirmed = now, _FIRST_REPORT, False
        if self.state is State.JOINING:
            self._become(State.CONNECTING, self._connect_deadline())
        elif self.state is State.SEATED:
            self._become(State.RECONNECTING, now + self.time_to_return)
        else:
            self._close()
            return self._take()
        return [*self._take(), Dial(0)]

    def tick(self, now: float) -> list[Action]:
        if now >= self._requests.due:
            self._requests.tick(now)
        if now >= (self._leave_by or math.inf):
            self._close()
        elif now >= self._deadline:
            self._time_out(now)
        elif self.state is State.CONNECTING and (away := now - self._away_since) >= self._report_after:
            last = self._retry.last
            self._actions.append(Say(f"waiting for the tracker ({away:.0f} s): {last.error if last else '…'}"))
            self._report_after = min(3 * away, away + _LONGEST_REPORT_GAP)
        return self._take()

    # ---- Transitions ----

    def _hear(self, kind: str | None, down: pb.Down, now: float) -> None:
        if kind == "welcome":
            self._welcomed(down.welcome, now)
        elif kind == "assignment" and self.state is State.SEATED:
            self.is_confirmed = True
            self._actions.append(Changed())
        elif kind == "assignment" and self.state is State.JOINING:
            self.is_confirmed = True
            self.assignment, self.join.generation = down.assignment, down.assignment.generation
            self._keeps_commits = self.welcome.durable  # Before now, the next stream could lead to another journal.
            self._become(State.SEATED)
        elif kind == "progress":
            self._progress = progress = down.progress
            self._actions.append(Say(f"waiting for the group ({progress.waited:.0f} s): {describe_progress(progress)}"))
        elif kind == "spare":
            self.was_spare, self._deadline = True, math.inf
        elif kind == "wind_down":
            self.wind_down, self.wind_down_ends_job = down.wind_down, down.ends_job
            self._actions.append(Changed())
        elif kind == "grace":
            self.grace = down.grace
            self._actions.append(Changed())
        elif kind == "absence" and self.state is State.SEATED:
            self._hear_absence(down.absence)
        elif kind == "look":
            self._actions.append(Look(down.look))
        elif kind == "check":
            self._actions.append(Check(down.check))
        elif kind == "goodbye":
            unasked = self._leave_by is None and not self.outcome
            self._close(self._lost("it no longer holds a seat for this member") if unasked else None)
        elif not self.outcome and (kind == "finished" or error_of(down)):
            self.outcome, self.error = down, error_of(down)
            self._become(State.ENDED if self.assignment else State.CLOSED)
            self._fail_requests()

    def _hear_absence(self, why: str) -> None:
        """Our own stream only leads to the launcher, and stays open."""
        if self.error and not why:
            self._actions.append(Say("the tracker is back"))
        self.error = TrackerLost(why) if why else None
        self._actions.append(Changed())
        if why:
            self._fail_requests()

    def _welcomed(self, welcome: pb.Welcome, now: float) -> None:
        if self.state is State.LOST:
            self._actions.append(Say("the tracker is back"))
        self.welcome, self.error = welcome, None
        self._retry.succeeded()
        if self.assignment:
            self._become(State.SEATED)
        else:  # A spare waits for as long as the job runs.
            self._become(State.JOINING, math.inf if self.was_spare else self._form_deadline)
        if self._leave_by is None:
            self._resume(now)
        for message in self._said:
            self._send(message)
        for exit_, since in self._exits.values():
            self._send_exit(exit_, since, now)
        if self._leave_by is not None:
            self._send(pb.Up(leave=pb.Empty()))

    def _resume(self, now: float) -> None:
        self._requests.connected(now)

    def _time_out(self, now: float) -> None:
        if self.state is State.CONNECTING:
            self._close(self._unreachable(now))
        elif self.state is State.JOINING and not self._is_overdue:
            self._is_overdue, self._deadline = True, now + grace_for(self.timeouts.form)
        elif self.state is State.JOINING:
            words = "The tracker has not said who is missing; it may be paused or cut off."
            overdue = f"The group did not form within {self.timeouts.form:.3g} s. {words}"
            self._close(JoinTimeout(overdue, missing_of(self._progress)))
        else:
            self.error = self._lost(f"it did not come back within {self.time_to_return:g} s")
            self._become(State.LOST if self._leave_by is None else State.CLOSED)
            self._fail_requests()

    def _close(self, error: Exception | None = None) -> None:
        if self.state is not State.CLOSED:
            self.error, self._leave_by = self.error or error, None
            self._become(State.CLOSED)
            self._fail_requests()

    def _become(self, state: State, deadline: float = math.inf) -> None:
        assert state in TRANSITIONS[self.state], f"a session went from {self.state.name} to {state.name}"
        self.state, self._deadline, self._is_overdue = state, deadline, False
        if state is State.ENDED or state is State.CLOSED:
            self._requests.disconnected()
        self._actions.append(Changed())

    def _fail_requests(self) -> None:
        self._requests.fail(self.why_unusable())

    def _say(self, message: pb.Up) -> list[Action]:
        if self._leave_by is None:
            self._said.append(message)
            self._send(message)
        return self._take()

    def _send_exit(self, exit_: pb.Exit, since: float, now: float) -> None:
        message = pb.Up(exit=exit_)
        message.exit.age = now - since
        self._send(message)

    def _send(self, message: pb.Up) -> None:
        if self.state in _WITH_STREAM:
            self._actions.append(Send(message.SerializeToString()))

    def _take(self) -> list[Action]:
        actions = self._actions.copy()
        self._actions.clear()
        return actions

    def _connect_deadline(self) -> float:
        since, connect = self._away_since, max(self.timeouts.connect, self.time_to_return)
        if self.was_spare or since > self._form_deadline + _LAST_TRY:  # Only a spare is left waiting for so long.
            return since + connect
        last_try = since + _LAST_TRY if self.welcome.instance else since
        return min(since + connect, max(self._form_deadline, last_try))

    def _lost(self, why: str) -> TrackerLost:
        return TrackerLost(f"Lost the tracker at {', '.join(self._addresses)}: {why}")

    def _unreachable(self, now: float) -> TrackerError:
        last = self._retry.last
        silence = TrackerUnreachable(f"Failed to connect to {', '.join(self._addresses) or '?'}: No answer")
        error = last.error if last else silence
        if not isinstance(error, TrackerUnreachable) or not self._source:
            return error
        setting = "TRACKER_TIMEOUT" if self.timeouts.form <= self.timeouts.connect else "TRACKER_CONNECT_TIMEOUT"
        advice = f"Gave up after {now - self._away_since:.3g} s; to wait longer, raise {setting}."
        if last and self._retry.worth(last) < math.inf:
            advice = "Waiting longer would not help."
        return TrackerUnreachable(f"{error}. The address came from {self._source}. {advice}")
