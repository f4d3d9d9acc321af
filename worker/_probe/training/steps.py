"""The optimizers' steps, and the models that are meant to average their gradients.

Both are read just after a step. That is the same moment of each iteration, and no backward pass is under way.
"""

from __future__ import annotations

import _thread
import sys
from _weakref import ref
from time import monotonic

from ..frames import frames_of, users_line
from ..torch_groups import c10d, collectives_begun, groups, ranks_of
from .digests import largest_tensor, plain_tensors

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ..waits import Frame

_GAP_SECONDS = 1.0
_MOST_OPTIMIZERS = 1024  # A script may have one for each parameter.
_INSPECTED_OPTIMIZERS = 8
_MOST_REPLICAS, _MOST_INPUTS = 8, 32


class Optimizer:
    def __init__(self, optimizer: Any) -> None:
        self.ref = ref(optimizer)
        self.steps = 0
        self.due_at, self.due_step = 0.0, 1
        """It is inspected once a second, and at each power of two, since a job may be over within a second."""


class OptimizerSteps:
    def __init__(self, replicas: Replicas) -> None:
        self.count = 0
        self.optimizers = 0
        """How many there have been."""
        self.facts: dict[str, Any] = {}
        self._replicas = replicas
        self._known: dict[int, Optimizer] = {}
        self._latest: Optimizer | None = None

    def hear(self, optimizer: Any, _: object) -> None:
        """A step leaves the CPU's caches cold, so each call or look-up here costs a microsecond."""
        self.count += 1
        known = self._latest
        if known is None or known.ref() is not optimizer:
            known = self._latest = self._find(optimizer)
            if known is None:
                return
        known.steps += 1
        if known.steps == known.due_step:
            known.due_step *= 2
        elif monotonic() < known.due_at:
            return
        if len(self._known) <= _INSPECTED_OPTIMIZERS:
            known.due_at = monotonic() + _GAP_SECONDS
            with plain_tensors():
                self._inspect(known, vars(optimizer).get("param_groups", ()))

    def _find(self, optimizer: Any) -> Optimizer | None:
        known = self._known.get(id(optimizer))
        if known is None or known.ref() is not optimizer:
            if len(self._known) >= _MOST_OPTIMIZERS:
                return None
            self._known = {key: one for key, one in self._known.items() if one.ref() is not None}
            known = self._known[id(optimizer)] = Optimizer(optimizer)
            self.optimizers += 1
        return known

    def _inspect(self, known: Optimizer, weight_groups: Any) -> None:
        updated = [weight for group in weight_groups for weight in group["params"] if weight.grad is not None]
        if not updated:
            return
        counts = collectives_begun()
        facts: dict[str, Any] = {"collectives": sum(counts.values()), **_memory_of(updated[0].device)}
        if groups() and (whole := c10d()._world.default_pg) is not None:
            facts["world_size"] = whole.size()
            others = [str(name) for group, name in groups() if group is not whole]
            facts["busy_groups"] = [name for name in others if 2 * counts.get(name, 0) >= known.steps]
        self.facts = facts
        self._replicas.inspect(known, set(map(id, updated)), counts)


def _memory_of(device: Any) -> dict[str, Any]:
    """The allocator keeps these sums itself, and asks no driver."""
    if device.type == "cpu":  # An optimizer may have been moved there from a GPU, which still does the work.
        return {"is_on_cpu": not getattr(sys.modules.get("torch.cuda"), "_initialized", False)}
    try:
        sums = getattr(sys.modules["torch"]._C, f"_{device.type}_memoryStats")(device.index)
        allocated, reserved = sums["allocated_bytes"]["all"], sums["reserved_bytes"]["all"]
        return {"memory": [allocated["current"], allocated["peak"], reserved["current"]]}
    except (AttributeError, LookupError, TypeError, RuntimeError):  # Not every device or allocator has them.
        return {}


class _Replica:
    """A model in DDP."""

    def __init__(self, wrapper: Any, model: Any) -> None:
        self.wrapper = ref(wrapper)
        self.model = ref(model)
        where = users_line(frames_of(_thread.get_ident()))
        self.facts: dict[str, Any] = {"model": type(model).__name__, "where": where}
        self.calls: dict[str, Any] = {"direct_calls": 0, "wrapped_calls": 0, "called_at": None}
        """Only the probe's thread writes these, and only the script's the facts."""
        self._optimizer: Optimizer | None = None
        self._first = 0, 0

    def inspect(self, optimizer: Optimizer, updated: set[int], counts: dict[str, int]) -> None:
        if (wrapper := self.wrapper()) is None or self._optimizer not in (None, optimizer):
            return
        own = vars(wrapper)
        weights, group = own.get("_module_parameters", ()), own.get("process_group")
        if updated.isdisjoint(map(id, weights)) or not counts.get(_name_of(group)):
            return
        if not self._optimizer:
            self._optimizer, self._first = optimizer, (optimizer.steps, sum(counts.values()))
            self.facts = {**self.facts, "ranks": group.size(), "weights": sum(weight.numel() for weight in weights)}
        # An attribute that this torch lacks counts as the one that raises no suspicion.
        self.facts = {
            **self.facts,
            "steps": optimizer.steps - self._first[0],
            "collectives": max(sum(counts.values()) - self._first[1], 0),
            "was_called": bool(own.get("_lazy_init_ran", True) or not own.get("require_forward_param_sync")),
            "has_reduced": bool(own.get("_has_rebuilt_buckets", True)),
            "is_customised": bool(own.get("_comm_hooks", True) or own.get("_use_python_reducer")),
        }


class Replicas:
    def __init__(self) -> None:
        self._all: list[_Replica] = []
        self._group: dict[str, Any] = {}
        self._inputs = self._input_elements = 0

    def hear(self, parent: Any, model: Any) -> None:
        ddp = getattr(sys.modules.get("torch.nn.parallel.distributed"), "DistributedDataParallel", None)
        if ddp and model is not None and issubclass(type(parent), ddp):
            alive = [one for one in self._all if one.wrapper() is not None]
            self._all = [*alive, _Replica(parent, model)][-_MOST_REPLICAS:]

    def inspect(self, optimizer: Optimizer, updated: set[int], counts: dict[str, int]) -> None:
        """`updated` has the ids of the weights that it updates, and `counts` is `collectives_begun`."""
        for replica in self._all:
            replica.inspect(optimizer, updated, counts)

    def see_call(self, module: Any, inputs: Any, caller: Frame | None) -> None:
        """A glance has found the script in this module, and in no other around it."""
        module = vars(module)["_modules"].get("_orig_mod", module)  # Under torch.compile.
        if not vars(module).get("training"):
            return
        for replica in self._all:
            if module is replica.model():
                replica.calls["direct_calls"] += 1
                replica.calls["called_at"] = caller
            if module is replica.wrapper():
                replica.calls["wrapped_calls"] += 1
        if self._inputs >= _MOST_INPUTS:
            return
        if (group := _averaging_group(module)) is not None and (ranks := ranks_of(group)):
            self._group = {"group": f"{_name_of(group)}/{ranks[0]}", "ranks": len(ranks)}
            self._inputs += 1
            self._input_elements += largest_tensor(inputs)

    def facts(self) -> list[dict[str, Any]]:
        return [{**one.facts, **one.calls} for one in self._all if "steps" in one.facts]

    def intake(self) -> dict[str, Any]:
        """Of the model that averages its gradients: with whom, and how much it is given."""
        return {**self._group, "input_elements": self._input_elements // self._inputs} if self._inputs else {}


def _averaging_group(module: Any) -> Any:
    kinds = {kind.__name__ for kind in type(module).__mro__}
    if kinds & {"DistributedDataParallel", "FullyShardedDataParallel"}:
        return vars(module).get("process_group")
    state = module._get_fsdp_state() if "FSDPModule" in kinds else None
    shards = getattr(state, "_fsdp_param_groups", None) or [getattr(state, "_fsdp_param_group", None)]
    return getattr(getattr(shards[0], "mesh_info", None), "shard_process_group", None)


def _name_of(group: Any) -> str:
    return str(c10d()._world.pg_names.get(group, ""))
