"""The optimizers' steps. Just after one is the same moment of each iteration, and no backward pass is under way."""

from __future__ import annotations

import sys
from _weakref import ref
from time import monotonic

from ..torch_groups import c10d, collectives_begun, groups
from .digests import plain_tensors

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_GAP_SECONDS = 1.0
_MOST_OPTIMIZERS = 1024  # A script may have one for each parameter.
_INSPECTED_OPTIMIZERS = 8


class Optimizer:
    def __init__(self, optimizer: Any) -> None:
        self.ref = ref(optimizer)
        self.steps = 0
        self.due = 0.0


class Steps:
    def __init__(self, on_inspection: Callable[[Optimizer, set[int], dict[str, int]], None]) -> None:
        """Now and then that is given an optimizer, the ids of the weights that it updates, and `collectives_begun`."""
        self.count = 0
        self.optimizers = 0
        """How many there have been."""
        self.facts: dict[str, Any] = {}
        self._on_inspection = on_inspection
        self._known: dict[int, Optimizer] = {}

    def hear(self, optimizer: Any, _: object) -> None:
        self.count += 1
        known = self._known.get(id(optimizer))
        if known is None or known.ref() is not optimizer:
            if len(self._known) >= _MOST_OPTIMIZERS:
                return
            self._known = {key: one for key, one in self._known.items() if one.ref() is not None}
            known = self._known[id(optimizer)] = Optimizer(optimizer)
            self.optimizers += 1
        known.steps += 1
        is_due = known.steps.bit_count() == 1 or monotonic() >= known.due  # A job may be over within a second.
        if is_due and len(self._known) <= _INSPECTED_OPTIMIZERS:
            known.due = monotonic() + _GAP_SECONDS
            with plain_tensors():
                self._inspect(known, vars(optimizer).get("param_groups", ()))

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
        self._on_inspection(known, set(map(id, updated)), counts)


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
