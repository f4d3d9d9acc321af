"""A session's unanswered store calls and its one collective, with their deadlines. No I/O."""

import heapq
import itertools
import math
from dataclasses import dataclass

from tracker_proto import limits
from tracker_proto.errors import TrackerError, WaitTimeout
from tracker_proto.v1 import tracker_pb2 as pb
from worker._client.actions import Action, Reply, Request, Say, Send

_READS = (pb.StoreCall.GET, pb.StoreCall.WAIT)
_FIRST_REMINDER = 60.0
_REMINDER_GAP = 10.0  # One line stands for all the threads that began to wait at about the same time.
_AT_ONCE = 0.01  # A timeout of 0 would mean none.


def grace_for(timeout: float) -> float:
    """How long past a timeout we wait for the tracker's own verdict, which can name the absent."""
    return min(1 + timeout / 20, 30)


@dataclass(eq=False, slots=True)
class _Waiter:
    """A caller, and when it needs attention next."""

    request: Request
    since: float
    deadline: float
    reminder: float = _FIRST_REMINDER
    overdue: bool = False

    @property
    def due(self) -> float:
        return min(self.deadline, self.since + self.reminder)

    def encode(self, now: float) -> Send:
        """With the timeout that is left."""
        message, timeout = self.request.message, self.request.timeout
        if timeout < math.inf:
            body = message.call if message.HasField("call") else message.enter
            body.timeout = max(timeout - (now - self.since), min(timeout, _AT_ONCE))
        return Send(message.SerializeToString())


@dataclass(slots=True)
class _Collective:
    """Kept until the caller asks for the next round, since only that shows that it has got the result."""

    enter: pb.Enter
    wait: _Waiter | None = None
    sent_for: _Waiter | None = None
    """The caller whose Enter was sent on this stream, and is unanswered."""
    result: pb.Down | None = None


class Requests:
    def __init__(self, actions: list[Action]) -> None:
        self.due = math.inf
        """Nothing needs `tick` before this."""
        self._actions = actions
        self._connected = False
        self._ids = itertools.count(1)
        self._calls: dict[int, _Waiter] = {}
        self._agenda: list[tuple[float, int]] = []
        """A heap of the calls' ids, by when each is due. Answered calls stay in it until it is swept."""
        self._reminded_at = -math.inf
        self._changes: dict[int, None] = {}
        self._collective: _Collective | None = None

    def ask(self, request: Request, now: float, error: Exception | None) -> None:
        """With an `error`, the request fails at once. It is noted all the same: the peers count every collective."""
        wait = _Waiter(request, now, now + request.timeout)
        self.due = min(self.due, wait.deadline, now + _FIRST_REMINDER)
        if request.message.HasField("call"):
            self._call(wait, request.message.call, now)
        else:
            self._enter(wait, request.message.enter, now, error)

    def abandon(self, request: Request) -> None:
        """Its caller has been interrupted, or has been given an error."""
        call, collective = request.message.call, self._collective
        if collective and collective.wait and collective.wait.request is request:
            collective.wait = None
        elif self._calls.pop(call.id, None):
            self._changes.pop(call.id, None)
            if call.op in _READS and self._connected:  # Otherwise the tracker would keep it waiting for ever.
                call.timeout = _AT_ONCE
                self._actions.append(Send(request.message.SerializeToString()))

    def fail(self, error: Exception) -> None:
        for wait in filter(None, [*self._calls.values(), self._collectives_wait]):
            self._give_up(wait, error)

    def connected(self, now: float) -> None:
        """The tracker applies a repeated call once, and forgets a member's arrival when it joins again."""
        self._connected = True
        self._actions += [wait.encode(now) for wait in self._calls.values()]
        if self._collective:
            self._send_collective(self._collective, now)

    def disconnected(self) -> None:
        self._connected = False
        if self._collective:
            self._collective.sent_for = None

    def hear_reply(self, down: pb.Down) -> None:
        if wait := self._calls.pop(id_ := down.reply.id, None):
            self._changes.pop(id_, None)
            self._actions.append(Reply(wait.request, down))

    def hear_round(self, down: pb.Down, now: float) -> None:
        result, collective = down.round, self._collective
        if not collective or collective.enter.round != result.round:
            return
        wait, answered, collective.sent_for = collective.wait, collective.sent_for, None
        if result.over:
            collective.result, collective.wait = down, None
        elif wait and wait is not answered:  # It turned back an earlier try, and this one has time of its own.
            self._send_collective(collective, now)
            return
        else:  # The tracker has withdrawn the arrival, so it is as if the call had never been made.
            self._collective = None
        if wait:
            self._actions.append(Reply(wait.request, down))

    def tick(self, now: float) -> None:
        """Visits only the waits that are due, since thousands of threads may each have one."""
        agenda = self._agenda
        while agenda and (agenda[0][0] <= now or agenda[0][1] not in self._calls):
            if wait := self._calls.get(id_ := heapq.heappop(agenda)[1]):
                self._attend(wait, now)
                heapq.heappush(agenda, (wait.due, id_))
        if (wait := self._collectives_wait) and wait.due <= now:
            self._attend(wait, now)
        wait = self._collectives_wait
        self.due = min(agenda[0][0] if agenda else math.inf, wait.due if wait else math.inf)

    def _attend(self, wait: _Waiter, now: float) -> None:
        if now >= wait.deadline and wait.overdue:
            self._give_up(wait, _unanswered(wait.request))
        elif now >= wait.deadline:  # Counted from now: if this process was suspended, the answer may be in.
            wait.deadline, wait.overdue = now + grace_for(wait.request.timeout), True
        else:
            wait.reminder = 2 * (now - wait.since)
            if now >= self._reminded_at + _REMINDER_GAP:
                self._reminded_at = now
                where = f"{_describe(wait.request.message)} after {(now - wait.since) // 60:.0f} min"
                self._actions.append(Say(f"still waiting in {where}; see `tracker status` and `tracker stacks`"))

    def _call(self, wait: _Waiter, call: pb.StoreCall, now: float) -> None:
        call.id = id_ = next(self._ids)
        if call.op not in _READS:  # A long wait must not make the tracker keep later answers.
            self._changes[id_] = None
        call.oldest_open = next(iter(self._changes), id_)
        if len(self._agenda) > 2 * len(self._calls) + 64:
            self._agenda = sorted(entry for entry in self._agenda if entry[1] in self._calls)
        self._calls[id_] = wait
        heapq.heappush(self._agenda, (wait.due, id_))
        if self._connected:
            self._actions.append(wait.encode(now))

    def _enter(self, wait: _Waiter, enter: pb.Enter, now: float, error: Exception | None) -> None:
        collective = self._collective
        if collective is None or enter.round > collective.enter.round:
            collective = self._collective = _Collective(enter)
        elif not _is_retry(enter, collective.enter):
            # The peers have had the interrupted call's value, or are waiting for it. Going on would pair every later
            # collective of ours with the one before it of theirs.
            self._actions.append(Reply(wait.request, error or _out_of_step(enter, collective.enter)))
            return
        if collective.result:
            self._actions.append(Reply(wait.request, collective.result))
        else:
            collective.wait = wait
            self._send_collective(collective, now)

    def _send_collective(self, collective: _Collective, now: float) -> None:
        # Never a second Enter while one is unanswered: we could not tell which of them the tracker had turned back.
        if self._connected and collective.wait and not collective.sent_for:
            collective.sent_for = collective.wait
            self._actions.append(collective.wait.encode(now))

    def _give_up(self, wait: _Waiter, error: Exception) -> None:
        self._actions.append(Reply(wait.request, error))
        self.abandon(wait.request)

    @property
    def _collectives_wait(self) -> _Waiter | None:
        return self._collective.wait if self._collective else None


def _is_retry(enter: pb.Enter, earlier: pb.Enter) -> bool:
    return all(getattr(enter, field) == getattr(earlier, field) for field in ("round", "kind", "name", "root", "value"))


def _describe(message: pb.Up) -> str:
    return f"a store call for {message.call.keys[:3]}" if message.HasField("call") else _name(message.enter)


def _name(enter: pb.Enter) -> str:
    return f"{pb.Enter.Kind.Name(enter.kind).lower()} {enter.name}".strip()


def _out_of_step(enter: pb.Enter, earlier: pb.Enter) -> TrackerError:
    return TrackerError(
        f"Collectives do not match: an earlier {_name(earlier)} was interrupted, and the other ranks count it. "
        f"Call it again with the same arguments before this {_name(enter)}."
    )


def _unanswered(request: Request) -> WaitTimeout:
    return WaitTimeout(
        f"Timed out after {request.timeout:.3g} s in {_describe(request.message)}. "
        "The tracker has not said what is missing; it may be paused or cut off.",
        request.message.call.keys[: limits.LISTED_ABSENT],
    )
