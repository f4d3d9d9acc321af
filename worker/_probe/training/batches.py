"""The DataLoaders' passes, and which of their batches are trained on.

A script also skips batches, reads ahead, evaluates, and reads several loaders at once. So the unit here is the draw:
the last batch that each loader has given before autograd next records something.
"""

from __future__ import annotations

import _thread
import sys
from _weakref import ref

from ..frames import frames_of, users_line
from .digests import digest_of, largest_tensor, plain_tensors

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ..waits import Frame
    from .steps import OptimizerSteps

_DRAWS = 8
_MOST_DIGESTS = 1024
_MOST_LOADERS, _MOST_PASSES = 32, 4
_STEPS_PER_DRAW = 4  # Several optimizers may step for one. A loader that is read more rarely is not the training's.


class _Pass:
    def __init__(self, iterator: Any, steps: int) -> None:
        own = vars(iterator)
        self.where = users_line(frames_of(_thread.get_ident()))
        self.workers, self.dataset = own.get("_num_workers", 0), type(own.get("_dataset")).__name__
        self.first_step = self.last_step = steps
        self.batches = self.draws = self.optimizers = 0

    @property
    def trains(self) -> bool:
        return self.draws > 1 and 0 < self.last_step - self.first_step <= _STEPS_PER_DRAW * self.draws


class _Order:
    """That of a DistributedSampler which shuffles."""

    def __init__(self, sampler: Any) -> None:
        self.sampler = ref(sampler)
        self.seeds: set[object] = set()
        self.passes: list[_Pass] = []
        self.batches = 0

    def begin(self, new: _Pass, own: dict[str, Any], per_batch: int) -> None:
        if len(self.seeds) < 2:
            self.seeds.add((own.get("seed"), own.get("epoch")))
        self.passes = [*(one for one in self.passes if one.trains), new][-_MOST_PASSES:]
        self.batches = own.get("num_samples", 0) // per_batch

    def facts(self) -> dict[str, Any]:
        trained = [one for one in self.passes if one.trains]
        alike = [one for one in trained if one.optimizers == trained[-1].optimizers]  # A new one is a new training.
        whole = sum(one.batches >= self.batches for one in alike[:-1])
        where = self.passes[-1].where
        return {"where": where, "passes": len(alike), "whole_passes": whole, "has_changed": len(self.seeds) > 1}


class Batches:
    def __init__(self, thread: int, steps: OptimizerSteps) -> None:
        self.latest: _Pass | None = None
        """That of the latest batch. None while a first batch is awaited."""
        self._thread = thread
        self._steps = steps
        self._passes: dict[int, _Pass] = {}
        self._orders: list[_Order] = []
        self._recorded = -1
        self._count_recorded: Any = None
        self._draw: dict[_Pass, tuple[int | None, int]] = {}  # Each batch's digest and size.
        self._digests: list[int] = []
        self._digests_left = _MOST_DIGESTS
        self._elements = 0
        self._where: Frame | None = None
        self._first_step = self._last_step = 0

    def hear(self, iterator: Any, count: int) -> None:
        if _thread.get_ident() != self._thread:  # Autograd's count is each thread's own.
            return
        if not self._count_recorded:
            self._count_recorded = sys.modules["torch"]._C._autograd._get_sequence_nr
        if (recorded := self._count_recorded()) != self._recorded:
            self._recorded = recorded
            self._end_draw()
        if count == 1:
            self._begin(iterator)
        self.latest = current = self._passes.get(id(iterator)) if count else None
        if current:
            current.batches, current.last_step, current.optimizers = count, self._steps.count, self._steps.optimizers
            if len(self._draw) >= _MOST_LOADERS:
                self._draw.clear()
            self._draw[current] = self._read_batch() if self._digests_left and self._steps.count else (None, -1)

    def orders(self) -> list[dict[str, Any]]:
        return [order.facts() for order in self._orders if order.passes]

    def first_draws(self) -> dict[str, Any]:
        """Those after the first step."""
        digests = self._digests[:]
        if not digests or self._last_step - self._first_step > _STEPS_PER_DRAW * len(digests):
            return {}
        return {"digests": digests, "batch_elements": self._elements // len(digests), "where": self._where}

    def _begin(self, iterator: Any) -> None:
        self._passes.pop(id(iterator), None)
        self._passes[id(iterator)] = new = _Pass(iterator, self._steps.count)
        if len(self._passes) > _MOST_LOADERS:
            del self._passes[next(iter(self._passes))]
        sampler, per_batch = _shuffling_sampler(vars(iterator).get("_index_sampler"))
        if sampler is not None:
            if not (order := next((one for one in self._orders if one.sampler() is sampler), None)):
                self._orders = [*self._orders, order := _Order(sampler)][-_MOST_PASSES:]
            order.begin(new, vars(sampler), per_batch)

    def _read_batch(self) -> tuple[int | None, int]:
        """It is a variable of the iterator's `__next__`, which is about to return."""
        self._digests_left -= 1
        frame = sys._getframe()
        while frame.f_back and frame.f_code.co_name != "__set__":
            frame = frame.f_back
        caller = frame.f_back
        batch = caller.f_locals.get("data", ...) if caller and caller.f_code.co_name == "__next__" else ...
        with plain_tensors():
            return digest_of(batch), largest_tensor(batch)

    def _end_draw(self) -> None:
        draw, self._draw = self._draw, {}
        for one in draw:
            one.draws += 1
        if not self._digests_left or not (read := [batch for batch in draw.values() if batch[1] >= 0]):
            return
        if any(digest is None for digest, _ in read):
            self._digests, self._digests_left = [], 0
            return
        self._first_step, self._last_step = self._first_step or self._steps.count, self._steps.count
        self._elements += max(size for _, size in read)
        self._where = next(reversed(draw)).where
        self._digests.append(hash(tuple(digest for digest, _ in read)) & 0xFFFFFFFF)
        if len(self._digests) == _DRAWS:
            self._digests_left = 0


def _shuffling_sampler(sampler: Any) -> tuple[Any, int]:
    """With the size of a batch. A subclass or a wrapper with its own `__iter__` may shuffle again, and is left out."""
    data, per_batch = sys.modules["torch.utils.data"], 1
    if getattr(type(sampler), "__iter__", None) is data.BatchSampler.__iter__:
        sampler, per_batch = vars(sampler).get("sampler"), vars(sampler).get("batch_size") or 1
    is_distributed = getattr(type(sampler), "__iter__", None) is data.DistributedSampler.__iter__
    return (sampler if is_distributed and vars(sampler).get("shuffle") else None), per_batch
