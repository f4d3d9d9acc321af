"""How the script trains with torch: its steps, its replicas, its batches, and its waits for them."""

from __future__ import annotations

from ..frames import frames_of, users_line
from ..training.batches import Batches
from ..training.digests import largest_tensor, plain_tensors
from ..training.hooks import TorchHooks
from ..training.steps import OptimizerSteps, Replicas
from .base import Reader, View

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

    from ..waits import Frame

_CALL, _LOAD, _REDUCE = "call", "load", "reduce"
_PLACES = {
    "_wrapped_call_impl": ("/torch/nn/modules/module.py", _CALL),
    "__next__": ("/torch/utils/data/dataloader.py", _LOAD),
    **dict.fromkeys(
        ("all_reduce", "all_reduce_coalesced", "reduce", "reduce_scatter", "reduce_scatter_tensor"),
        ("/torch/distributed/distributed_c10d.py", _REDUCE),
    ),
}


class TrainingReader(Reader):
    """It does nothing until glances are asked for, so `--slow-window 0` leaves torch as it is."""

    subject = "how the script trains"

    def __init__(self, view: View) -> None:
        super().__init__(view)
        self._replicas = Replicas()
        self._steps = OptimizerSteps(self._replicas)
        self._batches = Batches(view.thread, self._steps)
        self._hooks = TorchHooks(self._replicas.hear, self._steps.hear, self._batches.hear)
        self._glances = self._loading = self._reductions = self._largest_reduced = 0
        self._loader: dict[str, Any] = {}
        self._datasets_lines: list[Frame] = []

    def glance(self) -> None:
        self._hooks.install()
        if not self._steps.count:
            return
        self._glances += 1
        frames, outermost = frames_of(self.view.thread), {}
        for depth, frame in enumerate(frames):
            if (place := _PLACES.get(frame.f_code.co_name)) and frame.f_code.co_filename.endswith(place[0]):
                outermost[place[1]] = depth
        if _LOAD in outermost:
            self._see_loader(frames[: outermost[_LOAD]])
        elif outermost:
            self.view.torch.read(lambda: self._see_arguments(frames, outermost))

    def report(self, sample: dict[str, Any]) -> None:
        if self._hooks.error:
            raise type(self._hooks.error, (Exception,), {})
        if not self._steps.count:
            return
        lines, self._datasets_lines = self._datasets_lines, []
        sample["training"] = {
            **self._steps.facts,
            "steps": self._steps.count,
            "replicas": self._replicas.facts(),
            "reductions": self._reductions,
            "largest_reduced": self._largest_reduced,
            "orders": self._batches.orders(),
            "data": {**self._batches.first_draws(), **self._replicas.intake()},
            "loader": {**self._loader, "glances": self._glances, "loading": self._loading, "lines": lines},
        }

    def _see_loader(self, beneath: list[FrameType]) -> None:
        if (current := self._batches.latest) and current.trains:
            self._loading += 1
            self._loader = {"where": current.where, "workers": current.workers, "dataset": current.dataset}
            if line := users_line(beneath):
                self._datasets_lines.append(line)

    def _see_arguments(self, frames: list[FrameType], outermost: dict[str, int]) -> None:
        """Reading a frame's variables keeps them until it returns. These frames' callers keep them as long."""
        with plain_tensors():
            if (depth := outermost.get(_CALL)) is not None:
                given = frames[depth].f_locals
                inputs = given.get("args"), given.get("kwargs")
                self._replicas.see_call(given["self"], inputs, users_line(frames[depth:]))
            if (depth := outermost.get(_REDUCE)) is not None:
                self._reductions += 1
                self._largest_reduced = max(self._largest_reduced, largest_tensor([*frames[depth].f_locals.values()]))
