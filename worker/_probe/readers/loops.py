"""The step of Lightning's and the transformers Trainer's own loops. Off a terminal, they may print none."""

from __future__ import annotations

import sys
from _weakref import ref

from ..frames import frames_of
from .base import Reader, View

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


def _of_lightning(loop: Any) -> dict[str, Any]:
    batches, epochs = loop.epoch_loop, loop.max_epochs
    total = vars(loop).get("max_batches", 0)  # It is infinite for a stream of data.
    # Only what its bar shows is plain numbers. The rest is tensors, which may be on a GPU.
    shown = loop.trainer._logger_connector._progress_bar_metrics.copy()
    losses = " ".join(f"{name}={value}" for name, value in shown.items() if "loss" in name and type(value) is float)
    if batches.max_steps > 0 and not 0 < (epochs or 0) * total < batches.max_steps:
        return {"step": batches.global_step, "total": batches.max_steps, "losses": losses}
    step, epoch = batches.batch_progress.current.completed, loop.epoch_progress.current.started - 1
    return {"step": step, "total": total, "epoch": epoch, "epochs": epochs, "losses": losses}


def _of_trainer(trainer: Any) -> dict[str, Any]:
    return {"step": trainer.state.global_step, "total": trainer.state.max_steps}


_LOOPS = (("/loops/fit_loop.py", "run", _of_lightning), ("/transformers/trainer.py", "train", _of_trainer))
_PACKAGES = ("lightning", "pytorch_lightning", "transformers")


class Loops(Reader):
    subject = "the training loop's step"

    def __init__(self, view: View) -> None:
        super().__init__(view)
        self._loop: Callable[[], Any] = lambda: None
        self._read: Callable[[Any], dict[str, Any]] = _of_trainer
        self._is_inside = False

    def report(self, sample: dict[str, Any]) -> None:
        if any(name in sys.modules for name in _PACKAGES):
            self._find()
        if (loop := self._loop()) is not None:
            sample["loop"] = self._read(loop)

    def _find(self) -> None:
        """A frame's variables are read once for each loop, because before Python 3.13 that leaves a copy of them."""
        places = {(end, name): read for end, name, read in _LOOPS}
        calls = [
            (end, name)
            for file, _, called in self.view.stack
            for end, name in places
            if called == name and file.endswith(end)
        ]
        was_inside, self._is_inside = self._is_inside, bool(calls)
        if not calls or (was_inside and self._loop() is not None):
            return
        end, name = calls[-1]
        for frame in frames_of(self.view.thread):
            if frame.f_code.co_name == name and frame.f_code.co_filename.endswith(end):
                self._loop, self._read = ref(frame.f_locals["self"]), places[end, name]
