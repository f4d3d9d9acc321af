"""PyTorch through the tracker. Importing this module registers `init_method="tracker://"`.

import worker.torch
torch.distributed.init_process_group("gloo", init_method="tracker://")
"""

import collections
import urllib.parse
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from tracker_proto.errors import WaitTimeout
from worker._bootstrap import bootstrap
from worker._frameworks import needs
from worker._group import Group

with needs("torch"):
    import torch.distributed as dist

__all__ = ["Store"]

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

    def set(self, key: str, value: bytes | str) -> None:
        self._store.set(key, value)

    def get(self, key: str) -> bytes:
        with _torchs_timeout():
            return self._store.get(key, self.timeout.total_seconds())

    def add(self, key: str, amount: int) -> int:
        return self._store.add(key, amount)

    def compare_set(self, key: str, expected: bytes | str, desired: bytes | str) -> bytes:
        return self._store.compare_set(key, expected, desired)

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        with _torchs_timeout():
            self._store.wait(keys, (self.timeout if timeout is None else timeout).total_seconds())

    def check(self, keys: Sequence[str]) -> bool:
        return self._store._has(keys)

    def delete_key(self, key: str) -> bool:
        return self._store.delete(key)

    def num_keys(self) -> int:
        return self._store._count()

    def clone(self) -> "Store":
        return self

    deleteKey, getNumKeys = delete_key, num_keys  # What C++ looks for behind a PrefixStore.


@contextmanager
def _torchs_timeout() -> Iterator[None]:
    try:
        yield
    except WaitTimeout as error:
        raise dist.DistStoreError(str(error)) from error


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
