"""Which stacks mean that a rank waits for others."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

Frame = tuple[str, int, str]  # File, line and function. Stacks list the innermost first.

_TORCH_OPS = ("all_", "reduce", "broadcast", "gather", "scatter", "barrier", "monitored_barrier", "send", "recv")
FIRST_OPS = ("init_process_group", "jax.distributed.initialize", "XGBoost's start")
"""No training comes before these."""
SETUP_OPS = (*FIRST_OPS, "new_group", "new_subgroups", "split_group")
STORE_OP = "the store"
SOME_COLLECTIVE = "a collective"
"""It is known to be pending, and no more."""
SOME_WORK = "work.wait()"
"""No recorder knows it, so it is most likely a send or a receive on gloo."""
RPC_SHUTDOWN = "rpc.shutdown"
"""A server spends its whole life there."""
_COMPUTING = {
    "/jax/_src/array.py": {"_value": "a JAX computation"},
    "/jax/_src/api.py": {"block_until_ready": "a JAX computation"},
    "/jax/_src/interpreters/pxla.py": {"__call__": "a JAX computation"},
    "/jax/_src/pmap.py": {"wrapped": "a JAX computation"},
    "/jax/experimental/multihost_utils.py": dict.fromkeys(
        ("process_allgather", "broadcast_one_to_all", "sync_global_devices"), "a JAX computation"
    ),
    "/xgboost/core.py": {name: f"XGBoost's {name.strip('_')}" for name in ("update", "boost", "eval_set", "_init")},
}
COMPUTING_OPS = frozenset(op for ops in _COMPUTING.values() for op in ops.values())
"""These compute and wait in one call, so they count as waits only while the process is idle."""
_OTHERS = {
    **_COMPUTING,
    "/jax/_src/distributed.py": {"initialize": "jax.distributed.initialize"},
    "/xgboost/collective.py": {"init": "XGBoost's start", "allreduce": "allreduce", "broadcast": "broadcast"},
    "/torch/distributed/rpc/api.py": {"shutdown": RPC_SHUTDOWN},
    "/worker/_group.py": {name: name for name in ("barrier", "allgather", "broadcast")},
    "/worker/_store.py": {"get": STORE_OP, "wait": STORE_OP},
}
_OTHER_FILES = tuple(_OTHERS)
_LIBRARY_MARKS = (
    "/site-packages/",
    "/dist-packages/",
    "/lib/python3.",
    "/lib64/python3.",
    "/worker/_",
    "/tracker/launching/",
)
_ADAPTERS = ("/worker/jax.py", "/worker/torch.py", "/worker/xgboost.py")


def is_users(file: str) -> bool:
    if file.startswith("<"):
        return file in ("<string>", "<stdin>")
    return not (file.endswith(_ADAPTERS) or any(mark in file for mark in _LIBRARY_MARKS))


def find_wait(stack: list[Frame]) -> tuple[int, str]:
    """Returns the depth and name of the outermost known wait beneath the user's own code, or (0, "")."""
    found = 0, ""
    for depth, (file, _, function) in enumerate(stack):
        if op := _op_of(file, function):
            found = depth, op
        elif is_users(file) and "/torch/" not in file:  # torch may have been built in a folder of the user's.
            break
    return found


def waits_for_threads(stack: Sequence[Frame]) -> bool:
    return bool(stack) and stack[0][0].endswith("/threading.py")


def loaders_wait(stack: Sequence[Frame]) -> Frame | None:
    """The frame in which it waits for a DataLoader's workers, if it does."""
    return next((frame for frame in stack if frame[2] == "_try_get_data" and frame[0].endswith("/dataloader.py")), None)


def _op_of(file: str, function: str) -> str:
    if file.endswith("/torch/distributed/distributed_c10d.py"):
        return function if function.startswith(_TORCH_OPS) or function in SETUP_OPS else ""
    if not file.endswith(_OTHER_FILES):  # As for nearly every frame of every glance.
        return ""
    return next(ops.get(function, "") for end, ops in _OTHERS.items() if file.endswith(end))
