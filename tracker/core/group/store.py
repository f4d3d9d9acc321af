"""The group's key-value store. A call that changes it is applied once, however often it is resent."""

from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from itertools import takewhile

from tracker.core.model.context import NEVER, Context, Timer
from tracker.core.model.member import Member
from tracker_proto import limits
from tracker_proto.v1 import tracker_pb2 as pb

PREFIX = "store/"
_Call = pb.StoreCall
_QUEUED = "\0"  # A queue's values are kept as others are, under \0KEY\0NUMBER.
_INT64 = range(-(2**63), 2**63)


@dataclass(eq=False, slots=True)
class _Waiter:
    member: Member
    call: pb.StoreCall
    absent: set[str]
    timer: Timer
    since: float


class _Invalid(Exception):
    pass


class Store:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.values: dict[str, bytes] = {}
        self.waiters: dict[Member, dict[int, _Waiter]] = {}
        self._waiters_by_key: defaultdict[str, dict[_Waiter, None]] = defaultdict(dict)
        self._queues: dict[str, range] = {}  # The numbers of the values in each that has any.
        self._bytes = self._queued = 0

    def load(self, key: str, value: bytes) -> None:
        self._bytes += _size(key, value) - _size(key, self.values.get(key))
        self.values[key] = value
        name, mark, number = key[1:].rpartition(_QUEUED) if key.startswith(_QUEUED) else ("", "", "")
        if mark and number.isascii() and number.isdigit():
            known = self._queues.get(name) or range(int(number), int(number))
            self._queues[name] = range(min(known.start, int(number)), max(known.stop, int(number) + 1))
            self._queued += 1

    def call(self, member: Member, call: pb.StoreCall) -> None:
        # A member sends its calls in the order of their ids, so the answers that it no longer needs come first.
        for answered in list(takewhile(lambda id_: id_ < call.oldest_open, member.answers)):
            del member.answers[answered]
        try:
            reply = member.answers.get(call.id) or self._answer(member, call)
        except _Invalid as error:
            reply = pb.StoreReply(id=call.id, problem=pb.Problem(kind=pb.Problem.INVALID, detail=str(error)))
        if reply:
            self._context.send([member], pb.Down(reply=reply))

    def waiting_ranks(self, member: Member) -> dict[int, float]:
        """Each with the start of its longest wait."""
        return {
            member.rank + waiter.call.seat: waiter.since for waiter in reversed(self.waiters.get(member, {}).values())
        }

    def forget(self, member: Member) -> None:
        for waiter in list(self.waiters.get(member, {}).values()):
            self._unpark(waiter)

    def discard(self) -> None:
        for member in list(self.waiters):
            self.forget(member)
        for key in self.values:
            self._context.erase(PREFIX + key)

    def _answer(self, member: Member, call: pb.StoreCall) -> pb.StoreReply | None:
        if len(member.answers) + len(self.waiters.get(member, ())) >= limits.OPEN_STORE_CALLS * member.join.seats:
            raise _Invalid(f"a worker may have {limits.OPEN_STORE_CALLS} store calls open at once")
        if call.op in (_Call.GET, _Call.WAIT):
            return self._read_or_park(member, call)
        if call.op == _Call.CHECK:
            return pb.StoreReply(id=call.id, number=int(all(map(self._has, call.keys))))
        if call.op == _Call.COUNT:
            return pb.StoreReply(id=call.id, number=len(self.values) - self._queued)
        if call.op == _Call.LENGTH:
            return pb.StoreReply(id=call.id, number=len(self._queues.get(call.keys[0], ())))
        if call.op == _Call.LIST:
            reply = pb.StoreReply(id=call.id, keys=[key for key in self.values if not key.startswith(_QUEUED)])
            if reply.ByteSize() > limits.GATHERED_BYTES:
                raise _Invalid(
                    f"the store's keys total over {limits.GATHERED_BYTES // limits.MIB} MiB, too many to list"
                )
            return reply
        reply = member.answers[call.id] = self._change(call, call.keys[0])
        self._context.save(member.key, member.encode)
        return reply

    def _change(self, call: pb.StoreCall, key: str) -> pb.StoreReply:
        current = self.values.get(key)
        match call.op:
            case _Call.SET:
                self._put(key, call.value)
                return pb.StoreReply(id=call.id)
            case _Call.ADD:
                total = _add(key, current, call.amount)
                self._put(key, str(total).encode())
                return pb.StoreReply(id=call.id, number=total)
            case _Call.COMPARE_SET:
                if (current or b"") == call.expected:
                    self._put(key, call.value)
                return pb.StoreReply(id=call.id, value=self.values.get(key, b""))
            case _Call.DELETE:
                self._delete(key)
                return pb.StoreReply(id=call.id, number=int(current is not None))
            case _Call.APPEND if len(current or b"") + len(call.value) > limits.VALUE_BYTES:
                raise _Invalid(f"cannot append to {key!r}: it would be over {limits.VALUE_BYTES // limits.MIB} MiB")
            case _Call.APPEND:
                self._put(key, (current or b"") + call.value)
                return pb.StoreReply(id=call.id)
            case _Call.PUSH:
                self._put(_place(key, self._queues.get(key, range(0)).stop), call.value)
                self._wake(key, [one for one in self._waiters_by_key.get(key, ()) if one.call.op == _Call.WAIT])
                return pb.StoreReply(id=call.id)
            case _Call.POP:
                if not (numbers := self._queues.pop(key, None)):
                    return pb.StoreReply(id=call.id)
                if rest := numbers[1:]:
                    self._queues[key] = rest
                self._queued -= 1
                return pb.StoreReply(id=call.id, number=1, value=self._delete(_place(key, numbers.start)))
        raise _Invalid(f"unknown store operation {call.op}")

    def _put(self, key: str, value: bytes) -> None:
        current = self.values.get(key)
        too_many = current is None and len(self.values) >= limits.STORE_KEYS
        if too_many or self._bytes + _size(key, value) - _size(key, current) > limits.STORE_BYTES:
            raise _Invalid(
                f"the store is full at {limits.STORE_KEYS:,} keys or {limits.STORE_BYTES // limits.MIB} MiB; "
                "delete keys that are no longer needed"
            )
        self.load(key, value)
        self._context.save(PREFIX + key, lambda: value)
        self._wake(key, list(self._waiters_by_key.get(key, ())))

    def _delete(self, key: str) -> bytes:
        self._bytes -= _size(key, value := self.values.pop(key, None))
        self._context.erase(PREFIX + key)
        return value or b""

    def _has(self, key: str) -> bool:
        return key in self.values or key in self._queues

    def _wake(self, key: str, waiters: list[_Waiter]) -> None:
        for waiter in waiters:
            self._stop_watching(waiter, key)
            waiter.absent.remove(key)
            if not waiter.absent:
                self._unpark(waiter)
                found = self.values[key] if waiter.call.op == _Call.GET else b""
                self._context.send([waiter.member], pb.Down(reply=pb.StoreReply(id=waiter.call.id, value=found)))

    def _read_or_park(self, member: Member, call: pb.StoreCall) -> pb.StoreReply | None:
        if earlier := self.waiters.get(member, {}).get(call.id):
            self._unpark(earlier)
        absent = {key for key in call.keys if not (key in self.values if call.op == _Call.GET else self._has(key))}
        if not absent:
            return pb.StoreReply(id=call.id, value=self.values[call.keys[0]] if call.op == _Call.GET else b"")
        waiter = _Waiter(member, call, absent, NEVER, self._context.awake)
        waiter.timer = self._context.timeout(call.timeout, partial(self._time_out, waiter))
        self.waiters.setdefault(member, {})[call.id] = waiter
        for key in absent:
            self._waiters_by_key[key][waiter] = None
        return None

    def _unpark(self, waiter: _Waiter) -> None:
        waiter.timer.cancel()
        del self.waiters[waiter.member][waiter.call.id]
        if not self.waiters[waiter.member]:
            del self.waiters[waiter.member]
        for key in waiter.absent:
            self._stop_watching(waiter, key)

    def _stop_watching(self, waiter: _Waiter, key: str) -> None:
        del self._waiters_by_key[key][waiter]
        if not self._waiters_by_key[key]:
            del self._waiters_by_key[key]

    def _time_out(self, waiter: _Waiter) -> None:
        self._unpark(waiter)
        absent = [key for key in dict.fromkeys(waiter.call.keys) if key in waiter.absent]
        problem = pb.Problem(kind=pb.Problem.TIMEOUT, keys=absent[: limits.LISTED_ABSENT])
        reply = pb.StoreReply(id=waiter.call.id, problem=problem, number=len(absent))
        self._context.send([waiter.member], pb.Down(reply=reply))


def _place(queue: str, number: int) -> str:
    return f"{_QUEUED}{queue}{_QUEUED}{number}"


def _size(key: str, value: bytes | None) -> int:
    return 0 if value is None else len(key) + len(value)


def _add(key: str, current: bytes | None, amount: int) -> int:
    try:
        total = int(current or 0) + amount
    except ValueError:
        raise _Invalid(f"cannot add to {key!r}: its value is not a whole number") from None
    if total not in _INT64:
        raise _Invalid(f"cannot add to {key!r}: the sum does not fit in 64 bits")
    return total
