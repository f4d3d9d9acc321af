"""JAX through the tracker.

group = worker.jax.initialize()
"""

import atexit
import os
import sys
import time
from collections.abc import Sequence
from typing import Any

from tracker_proto.addresses import Address
from worker._bootstrap import bootstrap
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
        local_device_ids = [group.local_rank]
    jax.distributed.initialize(
        coordinator_address=str(Address(*group.leader)),
        num_processes=group.world_size,
        process_id=group.rank,
        local_device_ids=local_device_ids,
        cluster_detection_method="deactivate",
    )
    atexit.register(_shut_down, group, os.getpid())
    return group


def _shut_down(group: Group, pid: int) -> None:
    """JAX's shutdown is a barrier. A sound worker stays seated through it, and one that has failed must not wait."""
    if os.getpid() != pid:
        return
    if group._failure is None:
        jax.distributed.shutdown()
        return
    sys.stdout.flush()
    time.sleep(_SETTLE_SECONDS)  # The peers abort when their coordinator goes, and must not be blamed for that.
    os._exit(group._failure.status or 1)
