"""The group's key-value store, as a worker sees it."""

from collections.abc import Callable, Iterable
from typing import SupportsIndex

from tracker_proto import limits
from tracker_proto.v1 import tracker_pb2 as pb
from worker._client.link import Link
from worker._common.reports import error_of_problem
from worker._common.timeouts import limit

_Call = pb.StoreCall


class Store:
    """Keys are str and values are bytes; a str value is stored as UTF-8. Each generation starts with an empty one."""

    def __init__(self, link: Link, check: Callable[[], None]) -> None:
        self._link = link
        self._check = check

    def set(self, key: str, value: bytes | str) -> None:
        self._ask(_Call(op=_Call.SET, keys=[_key(key)], value=_value(value)))

    def get(self, key: str, timeout: float | None = None) -> bytes:
        """Waits until the key is set. Raises WaitTimeout."""
        return self._ask(_Call(op=_Call.GET, keys=[_key(key)]), timeout).value

    def add(self, key: str, amount: int = 1) -> int:
        """Returns the new total, which is stored as decimal digits. An absent key counts as 0."""
        return self._ask(_Call(op=_Call.ADD, keys=[_key(key)], amount=_amount(amount))).number

    def compare_set(self, key: str, expected: bytes | str, desired: bytes | str) -> bytes:
        """Sets the key if it holds `expected`, and returns what it holds now. An absent key counts as empty."""
        return self._ask(
            _Call(op=_Call.COMPARE_SET, keys=[_key(key)], expected=_value(expected), value=_value(desired))
        ).value

    def wait(self, keys: str | Iterable[str], timeout: float | None = None) -> None:
        """Waits until every key is set. Raises WaitTimeout."""
        keys = [keys] if isinstance(keys, str) else keys
        self._ask(_Call(op=_Call.WAIT, keys=map(_key, keys)), timeout)

    def delete(self, key: str) -> bool:
        """True if the key was there."""
        return bool(self._ask(_Call(op=_Call.DELETE, keys=[_key(key)])).number)

    def _extended(self, op: "pb.StoreCall.Op.ValueType", *keys: str, value: bytes | str = b"") -> pb.StoreReply:
        """For the calls that only torch's store has."""
        return self._ask(_Call(op=op, keys=map(_key, keys), value=_value(value)))

    def _ask(self, call: pb.StoreCall, timeout: float | None = None) -> pb.StoreReply:
        self._check()
        limits.check_store_call(call)
        reply = self._link.ask(pb.Up(call=call), limit(timeout)).reply
        if reply.HasField("problem"):
            raise error_of_problem(reply.problem, absent_keys=reply.number)
        return reply


def _amount(amount: int) -> int:
    if not isinstance(amount, SupportsIndex):
        raise TypeError(f"The amount to add must be an int, not {type(amount).__name__}")
    return limits.whole_number("The amount to add", int(amount), -(2**63), 2**63 - 1)


def _key(key: str) -> str:
    if not isinstance(key, str):
        raise TypeError(f"A store key must be a str, not {type(key).__name__}")
    return key


def _value(value: bytes | str) -> bytes:
    if not isinstance(value, str | bytes | bytearray | memoryview):
        raise TypeError(f"A store value must be bytes or a str, not {type(value).__name__}")
    return value.encode() if isinstance(value, str) else bytes(value)
