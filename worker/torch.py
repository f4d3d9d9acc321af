"""PyTorch through the tracker. Importing this module registers `init_method="tracker://"`.

import worker.torch
torch.distributed.init_process_group("gloo", init_method="tracker://")
"""

import collections
import time
import urllib.parse
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from tracker_proto.errors import WaitTimeout
from tracker_proto.v1 import tracker_pb2 as pb
from worker._bootstrap import bootstrap
from worker._frameworks import needs
from worker._group import Group

with needs("torch"):
    import torch.distributed as dist

__all__ = ["Store"]

_Text = str | bytes
_Call = pb.StoreCall
_NO_LIMIT = 1e9

# C++ does not keep the Python half of a store alive, and fails an assertion when it is gone.
_stores: list["Store"] = []
_uses: collections.Counter[Group] = collections.Counter()


class Store(dist.Store):
    """The store of `group`, or of `bootstrap()`, as a `torch.distributed.Store`."""

    def __init__(self, group: Group | None = None) -> None:
        super().__init__()
        self.group = group or bootstrap()
        self._store = self.group.store
        _stores.append(self)

    def set(self, key: _Text, value: _Text) -> None:
        self._store.set(_str(key), value)

    def get(self, key: _Text) -> bytes:
        with _torchs_timeout(self.timeout):
            return self._store.get(_str(key), self.timeout.total_seconds())

    def add(self, key: _Text, amount: int) -> int:
        return self._store.add(_str(key), amount)

    def compare_set(self, key: _Text, expected: _Text, desired: _Text) -> bytes:
        held = self._store.compare_set(_str(key), expected, desired)
        if expected and not held and not self.check([key]):  # Odd, but it is what TCPStore answers.
            return expected.encode() if isinstance(expected, str) else expected
        return held

    def append(self, key: _Text, value: _Text) -> None:
        self._store._extended(_Call.APPEND, _str(key), value=value)

    def multi_get(self, keys: Sequence[_Text]) -> list[bytes]:
        return [self.get(key) for key in keys]

    def multi_set(self, keys: Sequence[_Text], values: Sequence[_Text]) -> None:
        for key, value in zip(keys, values, strict=True):
            self.set(key, value)

    def has_extended_api(self) -> bool:
        return True

    def wait(self, keys: Sequence[_Text], timeout: timedelta | None = None) -> None:
        timeout = self.timeout if timeout is None else timeout
        with _torchs_timeout(timeout):
            self._store.wait(map(_str, keys), timeout.total_seconds())

    def check(self, keys: Sequence[_Text]) -> bool:
        return bool(self._store._extended(_Call.CHECK, *map(_str, keys)).number)

    def delete_key(self, key: _Text) -> bool:
        return self._store.delete(_str(key))

    def num_keys(self) -> int:
        return self._store._extended(_Call.COUNT).number

    def list_keys(self) -> list[str]:
        return list(self._store._extended(_Call.LIST).keys)

    def queue_push(self, key: _Text, value: _Text) -> None:
        self._store._extended(_Call.PUSH, _str(key), value=value)

    def queue_pop(self, key: _Text, block: bool = True) -> bytes:
        deadline = time.monotonic() + (self.timeout.total_seconds() or _NO_LIMIT)
        while not (reply := self._store._extended(_Call.POP, _str(key))).number:
            if not block:
                raise dist.QueueEmptyError("queue is empty")
            if (left := deadline - time.monotonic()) <= 0:
                raise _timed_out(self.timeout, f"Timed out waiting for the queue {key!r}")
            self.wait([key], timedelta(seconds=max(left, 0.001)))  # Another rank may then be quicker.
        return reply.value

    def queue_len(self, key: _Text) -> int:
        return self._store._extended(_Call.LENGTH, _str(key)).number

    def clone(self) -> "Store":
        """It has the same keys, and a timeout of its own."""
        twin = Store(self.group)
        twin.set_timeout(self.timeout)
        return twin

    deleteKey, getNumKeys = delete_key, num_keys  # What C++ looks for behind a PrefixStore.


def _str(key: _Text) -> str:
    return key.decode(errors="backslashreplace") if isinstance(key, bytes) else key


@contextmanager
def _torchs_timeout(timeout: timedelta) -> Iterator[None]:
    try:
        yield
    except WaitTimeout as error:
        raise _timed_out(timeout, str(error)) from error


def _timed_out(timeout: timedelta, detail: str) -> Exception:
    """Programs look for TCPStore's words."""
    error: Exception = dist.DistStoreError(f"{detail} (wait timeout after {timeout // timedelta(milliseconds=1)}ms)")
    return error


def _rendezvous(url: str, timeout: timedelta | None = None, **ignored: Any) -> Iterator[tuple[Any, int, int]]:
    """`tracker://` finds the tracker as `bootstrap()` does, and `tracker://HOST:PORT` names it."""
    parts = urllib.parse.urlsplit(url)
    query = dict(urllib.parse.parse_qsl(parts.query))
    rank, size = (number if (number := int(query.get(name, -1))) >= 0 else None for name in ("rank", "world_size"))
    group = bootstrap(parts.netloc or None, rank=rank, world_size=size)
    if rank not in (None, group.rank) or size not in (None, group.world_size):
        raise ValueError(f"This process is already {group}; leave out init_process_group's rank and world_size")
    store = Store(group)
    if timeout is not None:
        store.set_timeout(timeout)
    _uses[group] += 1  # After destroy_process_group, torch uses the same keys again.
    yield dist.PrefixStore(f"torch/{_uses[group]}", store), group.rank, group.world_size


dist.register_rendezvous_handler("tracker", _rendezvous)
