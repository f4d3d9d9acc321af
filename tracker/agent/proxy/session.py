"""A launcher's session, which also speaks for its children. Like any session, it has no I/O, no clock and no lock.

To a child it plays the tracker, with the protocol's own messages. A child's stream never breaks while the child lives,
so all that must be repeated after a drop is repeated from here.
"""

import hmac
import itertools
import math
from dataclasses import dataclass, field

from tracker_proto import limits, reasons
from tracker_proto.errors import ProtocolError
from tracker_proto.seats import pack_seats, seat_ticket, ticket_rank, unpack_seats
from tracker_proto.v1 import tracker_pb2 as pb
from worker._client.actions import Action, Tell
from worker._client.retry import Retry
from worker._client.session import Session, State, Timeouts

PARTIAL_SECONDS = 0.05
"""How long an arrival waits for its siblings'. One stuck rank must not make its whole machine look absent."""
_READS = (pb.StoreCall.GET, pb.StoreCall.WAIT)
_BARRIER = pb.Enter.BARRIER
_AT_ONCE = 0.01  # A timeout of 0 would mean none.
_GOODBYE = pb.Down(goodbye=pb.Empty()).SerializeToString()


@dataclass(slots=True)
class _Arrival:
    enter: pb.Enter
    round: int
    deadline: float
    is_overdue: bool = False


@dataclass(slots=True)
class _OpenStoreCall:
    seat: int
    childs_id: int
    call: pb.StoreCall
    deadline: float


@dataclass(slots=True)
class _JoinedChild:
    pid: int
    calls: dict[int, int] = field(default_factory=dict)
    """Our id for each of its own."""


class ProxySession(Session):
    def __init__(self, join: pb.Join, timeouts: Timeouts, retry: Retry, now: float) -> None:
        super().__init__(join, timeouts, retry, now)
        self.children: dict[int, _JoinedChild] = {}
        self.flush_at = math.inf
        """When arrivals are sent without waiting any longer for the other children, or time out."""
        self._departures: dict[int, int] = {}
        self._unsent: dict[int, _Arrival] = {}
        self._sent: dict[int, _Arrival] = {}
        self._next_round = 0
        self._ids = itertools.count(1)
        self._calls: dict[int, _OpenStoreCall] = {}
        self._changes: dict[int, None] = {}  # The unanswered calls that change the store, oldest first.
        self._told_error: Exception | None = None

    def seat_of(self, ticket: str) -> int | None:
        rank = ticket_rank(ticket)
        if rank is None or not self.assignment or not 0 <= (seat := rank - self.assignment.rank) < self.join.seats:
            return None
        return seat if hmac.compare_digest(ticket.encode(), seat_ticket(self.join.incarnation, rank).encode()) else None

    def refusal_of(self, join: pb.Join) -> pb.Refusal | None:
        seat = self.seat_of(join.ticket)
        if seat is None or self.assignment is None:
            return pb.Refusal(reason=reasons.FINISHED, detail="TRACKER_SEAT names no seat of the running group")
        rank = self.assignment.rank + seat
        if self.outcome:
            return pb.Refusal(reason=reasons.FINISHED, detail="the job has already ended")
        if (seat, False) in self._exits or (seat, True) in self._exits:
            return pb.Refusal(reason=reasons.FINISHED, detail=f"the process of rank {rank} has ended")
        if holder := self.children.get(seat):
            return pb.Refusal(reason=reasons.DUPLICATE, detail=f"pid {holder.pid} already speaks for rank {rank}")
        return None

    # ---- From the children ----

    def child_joined(self, seat: int, join: pb.Join, now: float) -> list[Action]:
        """For one that `refusal_of` has nothing against."""
        self.children[seat] = _JoinedChild(join.pid)
        seated = pb.Down(assignment=self.assignment)
        seated.assignment.rank += seat
        seated.assignment.local_rank += seat
        seated.assignment.round = max(seated.assignment.round, self._next_round)
        self._tell(seat, pb.Down(welcome=self.welcome))
        self._tell(seat, seated)
        if self.error:
            self._tell(seat, pb.Down(absence=str(self.error)))
        if seat in self._departures:
            self._send_visit(seat)
        return self._take()

    def child_said(self, seat: int, message: pb.Up, now: float) -> list[Action]:
        """Raises ProtocolError."""
        kind = message.WhichOneof("kind")
        if seat not in self.children:
            return []
        if kind == "enter":
            return self.child_entered(seat, message.enter, now)
        if kind == "call":
            self._call(seat, message.call, now)
        elif kind == "exit" and message.exit.cause:
            message.exit.seat, message.exit.reported_by_child = seat, True
            return self.report(message.exit, now - message.exit.age, now)
        elif kind == "leave":
            self._forget(seat, now)
            self._departures[seat] = self._departures.get(seat, 0) + 1
            self._send_visit(seat)
            self._actions.append(Tell([seat], _GOODBYE))
        elif kind != "exit":
            raise ProtocolError(f"{kind or 'an empty message'} is not expected from a child")
        return self._take()

    def child_entered(self, seat: int, enter: pb.Enter, now: float) -> list[Action]:
        if seat not in self.children:
            return []
        deadline = now + timeout if (timeout := enter.timeout) > 0 else math.inf
        self._sent.pop(seat, None)
        self._unsent[seat] = _Arrival(enter, enter.round, deadline)
        if len(self._unsent) + len(self._sent) < len(self.children):
            self.flush_at = min(self.flush_at, deadline, now + PARTIAL_SECONDS)
            return []
        self.flush_at = min(self.flush_at, deadline)
        self._send_arrivals()
        return self._take()

    def child_dropped(self, seat: int, now: float) -> list[Action]:
        if seat in self.children:
            self._forget(seat, now)
        return self._take()

    def flush(self, now: float) -> list[Action]:
        """Sends the arrivals that have waited for their siblings, and says which have timed out."""
        self._send_arrivals()
        overdue: dict[tuple[int, float], int] = {}
        for seat, arrival in self._sent.items():
            if arrival.deadline <= now and not arrival.is_overdue:
                arrival.is_overdue, key = True, (arrival.round, arrival.enter.timeout)
                overdue[key] = overdue.get(key, 0) | 1 << seat
        for (round_, timeout), seats in overdue.items():
            enter = pb.Enter(round=round_, timeout=timeout)
            self._speak(pb.Up(arrivals=pb.Arrivals(enter=enter, seats=pack_seats(seats), timed_out=True)))
        self.flush_at = min((one.deadline for one in self._sent.values() if not one.is_overdue), default=math.inf)
        return self._take()

    # ---- From the tracker ----

    def received(self, down: pb.Down, now: float) -> list[Action]:
        kind = down.WhichOneof("kind")
        if kind == "round":
            self._hear_round(down)
        elif kind == "reply":
            self._hear_reply(down.reply)
        elif kind == "assignment":
            self._next_round = max(self._next_round, down.assignment.round)
        return super().received(down, now)

    def _welcomed(self, welcome: pb.Welcome, now: float) -> None:
        super()._welcomed(welcome, now)
        self._unsent, self._sent = self._sent | self._unsent, {}
        for arrival in self._unsent.values():
            arrival.is_overdue = False
        self._actions[:] = self.flush(now)  # Which takes all the actions so far.
        for call in self._calls.values():
            self._send_call(call, now)

    def _resume(self, now: float) -> None:
        super()._resume(now)
        for seat in self._departures:  # Ahead of the exits, as they happened.
            self._send_visit(seat)

    def _take(self) -> list[Action]:
        """Whatever has changed our error, the children learn of it."""
        if self.error is not self._told_error:
            self._told_error = self.error
            news = self.outcome if self.error and self.outcome else pb.Down(absence=str(self.error or ""))
            self._actions.append(Tell(list(self.children), news.SerializeToString(), is_alarm=True))
        return super()._take()

    def _hear_round(self, down: pb.Down) -> None:
        result = down.round
        seats, round_ = unpack_seats(result.seats) or -1, result.round
        answered = [seat for seat, arrival in self._sent.items() if seats >> seat & 1 and arrival.round == round_]
        for seat in answered:
            del self._sent[seat]
        if result.over:
            self._next_round = max(self._next_round, round_ + 1)
        self._actions.append(Tell(answered, down.SerializeToString(), is_result=True))

    def _hear_reply(self, reply: pb.StoreReply) -> None:
        self._changes.pop(reply.id, None)
        if (
            (call := self._calls.pop(reply.id, None))
            and (child := self.children.get(call.seat))
            and child.calls.get(call.childs_id) == reply.id
        ):
            del child.calls[call.childs_id]
            answer = pb.Down(reply=reply)
            answer.reply.id = call.childs_id
            self._tell(call.seat, answer)

    # ---- To the tracker ----

    def _send_arrivals(self) -> None:
        alike: dict[tuple[int, pb.Enter.Kind.ValueType, str, int], list[int]] = {}
        for enter, run in itertools.groupby(sorted(self._unsent), lambda seat: self._unsent[seat].enter):
            alike.setdefault((enter.round, enter.kind, enter.name, enter.root), []).extend(run)
        for (round_, kind, name, root), seats in alike.items():
            enter = pb.Enter(round=round_, kind=kind, name=name, root=root)
            values: list[bytes] = []
            mask = size = 0
            for seat in seats:
                mask |= 1 << seat
                if kind != _BARRIER:
                    values.append(value := self._unsent[seat].enter.value)
                    size += len(value)
                if seat == seats[-1] or size > limits.VALUE_BYTES:
                    self._speak(pb.Up(arrivals=pb.Arrivals(enter=enter, seats=pack_seats(mask), values=values)))
                    values, mask, size = [], 0, 0
        self._sent |= self._unsent
        self._unsent.clear()

    def _call(self, seat: int, call: pb.StoreCall, now: float) -> None:
        """A child repeats a read that it has given up, with no time left."""
        child, childs_id = self.children[seat], call.id
        call.id, call.seat = child.calls.setdefault(childs_id, next(self._ids)), seat
        if call.op not in _READS:  # A long wait must not make the tracker keep later answers.
            self._changes[call.id] = None
        self._calls[call.id] = _OpenStoreCall(
            seat, childs_id, call, now + call.timeout if call.timeout > 0 else math.inf
        )
        self._send_call(self._calls[call.id], now)

    def _send_call(self, call: _OpenStoreCall, now: float) -> None:
        call.call.oldest_open = next(iter(self._changes), call.call.id)
        if call.deadline < math.inf:
            call.call.timeout = max(call.deadline - now, min(call.call.timeout or _AT_ONCE, _AT_ONCE))
        self._speak(pb.Up(call=call.call))

    def _forget(self, seat: int, now: float) -> None:
        self._unsent.pop(seat, None)
        self._sent.pop(seat, None)
        for call in (self._calls[id_] for id_ in self.children.pop(seat).calls.values()):
            if call.call.op in _READS:  # Otherwise the tracker would keep it waiting for ever.
                call.deadline = now
                self._send_call(call, now)

    def _send_visit(self, seat: int) -> None:
        self._speak(
            pb.Up(visit=pb.Visit(seat=seat, departures=self._departures[seat], is_present=seat in self.children))
        )

    def _speak(self, message: pb.Up) -> None:
        if self.state is State.SEATED and self._leave_by is None:
            self._send(message)

    def _tell(self, seat: int, message: pb.Down) -> None:
        self._actions.append(Tell([seat], message.SerializeToString()))
