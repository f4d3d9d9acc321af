"""JAX through the tracker.

group = worker.jax.initialize()
"""

import atexit
import builtins
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from tracker_proto.addresses import Address
from worker._bootstrap import bootstrap
from worker._common import machine
from worker._frameworks import needs
from worker._group import Group

with needs("jax"):
    import jax

__all__ = ["initialize"]

_SETTLE_SECONDS = 1.0


def initialize(
    address: str | None = None, *, local_device_ids: int | Sequence[int] | None = None, **options: Any
) -> Group:
    """Joins the group and starts `jax.distributed` with the same ranks. Call it before anything touches a device.

    The other arguments are `bootstrap()`'s. `on_failure` is "exit" by default, since JAX waits in native code.
    Processes that share a machine each get the GPU of their local rank, unless `local_device_ids` says otherwise.
    """
    group = bootstrap(address, **{"on_failure": "exit", **options})
    if local_device_ids is None and group.local_world_size > 1 and not os.environ.get("JAX_LOCAL_DEVICE_IDS"):
        visible = machine.visible_gpus()
        if visible is None or len(visible) > 1:  # Otherwise a scheduler has given this process its GPU.
            local_device_ids = [group.local_rank % len(visible) if visible else group.local_rank]
    jax.distributed.initialize(
        coordinator_address=str(Address(*group.leader)),
        num_processes=group.world_size,
        process_id=group.rank,
        local_device_ids=local_device_ids,
        cluster_detection_method="deactivate",
    )
    atexit.register(_shut_down, group, os.getpid())
    return group


class _ExitWatch:
    """An atexit handler cannot see the exit status, so `sys.exit` and `exit` leave word of it."""

    def __init__(self) -> None:
        self.exit: SystemExit | None = None
        for module, name in ((sys, "exit"), (builtins, "exit"), (builtins, "quit")):
            if hasattr(module, name):
                setattr(module, name, self._wrap(getattr(module, name)))

    def _wrap(self, original: Callable[..., NoReturn]) -> Callable[..., NoReturn]:
        def leave(*arguments: Any, **keywords: Any) -> NoReturn:
            try:
                original(*arguments, **keywords)
            except SystemExit as error:
                weakref.finalize(vars(error).setdefault("_token", _Token()), self._freed, error.code).atexit = False
                raise

        return leave

    def _freed(self, code: Any) -> None:
        """If no code of the script's is running when the exception is freed, nothing has caught it."""
        finalizer = sys._getframe(1)
        if finalizer.f_back is None and threading.current_thread() is threading.main_thread():
            self.exit = SystemExit(code)


class _Token:
    """Lives as long as an exception, which takes no weak reference itself."""


_watch = _ExitWatch()  # On import, because `sys.exit(main())` looks the function up before `main` runs.


def _shut_down(group: Group, pid: int) -> None:
    """JAX's shutdown is a barrier. A sound worker stays seated through it, and one that has failed must not wait."""
    if os.getpid() != pid:
        return
    group._report(_watch.exit)
    if group._failure is None:
        jax.distributed.shutdown()
        return
    sys.stdout.flush()
    group._leave(None)
    time.sleep(_SETTLE_SECONDS)  # The peers abort when their coordinator goes, and must not be blamed for that.
    os._exit(group._failure.status or 1)
