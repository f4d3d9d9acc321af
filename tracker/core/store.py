"""The group's key-value store. A call that changes it is applied once, however often it is resent."""

from collections import defaultdict
from dataclasses import dataclass
from functools import partial

from tracker.core.context import NEVER, Context, Timer
from tracker.core.members import Member
from tracker_proto import limits
from tracker_proto.v1 import tracker_pb2 as pb

PREFIX = "store/"
_Call = pb.StoreCall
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
        self._bytes = 0

    def load(self, key: str, value: bytes) -> None:
        self._bytes += _size(key, value) - _size(key, self.values.get(key))
        self.values[key] = value

    def call(self, member: Member, call: pb.StoreCall) -> None:
        for answered in [id_ for id_ in member.answers if id_ < call.oldest_open]:
            del member.answers[answered]
        try:
            reply = member.answers.get(call.id) or self._answer(member, call)
        except _Invalid as error:
            reply = pb.StoreReply(id=call.id, problem=pb.Problem(kind=pb.Problem.INVALID, detail=str(error)))
        if reply:
            self._context.send([member], pb.Down(reply=reply))

    def forget(self, member: Member) -> None:
        for waiter in list(self.waiters.get(member, {}).values()):
            self._unpark(waiter)

    def discard(self) -> None:
        for member in list(self.waiters):
            self.forget(member)
        for key in self.values:
            self._context.erase(PREFIX + key)

    def _answer(self, member: Member, call: pb.StoreCall) -> pb.StoreReply | None:
        if len(member.answers) + len(self.waiters.get(member, ())) >= limits.OPEN_STORE_CALLS:
            raise _Invalid(f"a worker may have {limits.OPEN_STORE_CALLS} store calls open at once")
        if call.op in (_Call.GET, _Call.WAIT):
            return self._read_or_park(member, call)
        if call.op == _Call.CHECK:
            return pb.StoreReply(id=call.id, number=int(all(key in self.values for key in call.keys)))
        if call.op == _Call.COUNT:
            return pb.StoreReply(id=call.id, number=len(self.values))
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
                self._bytes -= _size(key, self.values.pop(key, None))
                self._context.erase(PREFIX + key)
                return pb.StoreReply(id=call.id, number=int(current is not None))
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
        for waiter in self._waiters_by_key.pop(key, ()):
            waiter.absent.remove(key)
            if not waiter.absent:
                self._unpark(waiter)
                found = value if waiter.call.op == _Call.GET else b""
                self._context.send([waiter.member], pb.Down(reply=pb.StoreReply(id=waiter.call.id, value=found)))

    def _read_or_park(self, member: Member, call: pb.StoreCall) -> pb.StoreReply | None:
        if earlier := self.waiters.get(member, {}).get(call.id):
            self._unpark(earlier)
        absent = {key for key in call.keys if key not in self.values}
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
            del self._waiters_by_key[key][waiter]
            if not self._waiters_by_key[key]:
                del self._waiters_by_key[key]

    def _time_out(self, waiter: _Waiter) -> None:
        self._unpark(waiter)
        absent = [key for key in waiter.call.keys if key in waiter.absent]
        problem = pb.Problem(kind=pb.Problem.TIMEOUT, keys=absent[: limits.LISTED_ABSENT])
        self._context.send([waiter.member], pb.Down(reply=pb.StoreReply(id=waiter.call.id, problem=problem)))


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
