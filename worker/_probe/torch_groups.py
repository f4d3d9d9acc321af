"""torch's process groups. Everything that is used here is private to torch, and may stop working."""

from __future__ import annotations

import _thread
import atexit
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, TypeVar

    _T = TypeVar("_T")

MOST_GROUPS = 64
_EXIT_SECONDS, _FORK_SECONDS = 2.0, 0.2


class TorchGate:
    """Keeps the readers out of torch while the process forks, and once it exits."""

    def __init__(self) -> None:
        self._lock = _thread.allocate_lock()
        self._holds_for_fork = False
        # A thread that is inside torch when the interpreter ends aborts the process. So the lock is taken, and kept.
        atexit.register(self._lock.acquire, True, _EXIT_SECONDS)
        os.register_at_fork(before=self._before_fork, after_in_parent=self._after_fork, after_in_child=self._after_fork)

    def read(self, read: Callable[[], _T]) -> _T | None:
        """Returns None if the gate is shut, or if there is no process group."""
        if not self._lock.acquire(False):
            return None
        try:
            return read() if groups() else None
        finally:
            self._lock.release()

    def _before_fork(self) -> None:
        """The child would inherit any mutex that we hold inside torch."""
        self._holds_for_fork = self._lock.acquire(True, _FORK_SECONDS)

    def _after_fork(self) -> None:
        if self._holds_for_fork:
            self._holds_for_fork = False
            self._lock.release()


def c10d() -> Any:
    return sys.modules.get("torch.distributed.distributed_c10d")


def groups() -> list[tuple[Any, str]]:
    """Returns each group with its name."""
    world = vars(module).get("_world") if (module := c10d()) else None
    return list(world.pg_names.items()) if world else []


def collectives_begun() -> dict[str, int]:
    """By the name of each group."""
    begun = {}
    for group, name in groups()[:MOST_GROUPS]:
        try:
            begun[str(name)] = int(group._get_sequence_number_for_group())
        except Exception:  # Not every backend counts.
            continue
    return begun


def ranks_of(group: Any) -> list[int]:
    """Returns the job's ranks in the group's order, or none if the script numbers its processes in its own way."""
    world = c10d()._world
    whole = world.default_pg
    if whole is None or os.environ.get("RANK", str(whole.rank())) != str(whole.rank()):
        return []
    return list(world.pg_group_ranks.get(group, ()))


def torch_version() -> tuple[int, ...]:
    return tuple(int(part) for part in str(sys.modules["torch"].__version__).split(".")[:2])
