"""How the script's loops advance: a framework's by its own step, and any other by its bytecode."""

from __future__ import annotations

import sys
from _weakref import ref
from opcode import hasjabs, opname
from time import clock_gettime

from ..frames import frames_of, is_standard, mark
from ..waits import is_users, loaders_wait, waits_for_threads
from .base import STILL_SECONDS, Reader, View

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType
    from typing import Any

_PACKAGES = ("lightning", "pytorch_lightning", "transformers")
_GENERATOR = 0x20
_LIGHT_CPU_SHARE, _SMOOTHING = 0.01, 0.5
_MOST_THREADS, _THREADS_CLOCK = 16, 6
_LONGEST_CODE = 20_000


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


def _loop_reader(file: str, function: str) -> Callable[[Any], dict[str, Any]] | None:
    if function == "run" and file.endswith("/loops/fit_loop.py"):
        return _of_lightning
    return _of_trainer if function == "train" and file.endswith("/transformers/trainer.py") else None


class Loops(Reader):
    """The step of Lightning's and the transformers Trainer's own loops. Off a terminal, they may print none."""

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
        calls = [read for file, _, function in self.view.stack if (read := _loop_reader(file, function))]
        was_inside, self._is_inside = self._is_inside, bool(calls)
        if not calls or (was_inside and self._loop() is not None):
            return
        for frame in frames_of(self.view.thread):
            if _loop_reader(frame.f_code.co_filename, frame.f_code.co_name) is calls[-1]:
                self._loop, self._read = ref(frame.f_locals["self"]), calls[-1]


class Turns(Reader):
    """Whether a thread that mostly sleeps is going through its items, in a `for` loop or a pool.

    That tells light work, such as calls to a slow service, from polling: a `for` loop comes to an end, and a `while`
    loop waits for something. The loop's variable would say more, but reading a frame's variables keeps them alive.
    """

    subject = "the script's loops"

    def __init__(self, view: View) -> None:
        super().__init__(view)
        self._turned_at = self._share = 0.0
        self._threads_cpu: dict[int, float] = {}

    def tick(self) -> None:
        view = self.view
        self._share += (view.cpu_share - self._share) * _SMOOTHING
        if view.cpu_share and view.now - view.arrived_at >= view.step:  # Otherwise it sleeps, or plainly moves.
            is_python = self._share < _LIGHT_CPU_SHARE or view.stepped_at >= view.now - view.step
            if not loaders_wait(view.stack) and _has_turned(view.thread, is_python):
                self._turned_at = view.now

    def report(self, sample: dict[str, Any]) -> None:
        view, earlier = self.view, self._threads_cpu
        is_joining = view.now - view.arrived_at >= STILL_SECONDS and waits_for_threads(view.stack)
        self._threads_cpu = _threads_cpu() if is_joining else {}
        for thread, cpu in self._threads_cpu.items():
            if thread != view.thread and cpu - earlier.get(thread, cpu) > 0 and _has_turned(thread, True):
                self._turned_at = view.now
        sample["turned"] = view.now - self._turned_at


def _has_turned(thread: int, is_python: bool) -> bool:
    """For a thread that has run. `is_python` says that it was not a native call that spins."""
    frames = frames_of(thread)
    own = [depth for depth, frame in enumerate(frames) if is_users(frame.f_code.co_filename)]
    if not own:
        return False
    libraries = frames[: own[0]]
    # A library may poll within one call, so the call must be a new one. A marked frame is deaf to a debugger that comes
    # later, so only the standard library's are marked.
    calls = [frame for frame in libraries if not frame.f_code.co_flags & _GENERATOR and is_standard(frame)]
    is_new_call = bool(calls) and mark(calls[-1])
    if not (is_new_call if libraries else is_python):
        return False
    loop = next(filter(None, (innermost_loop(frames[depth]) for depth in own)), "")
    return loop == "for" or (not loop and all(map(is_standard, libraries)))  # The loop may be in `list` or in a pool.


def _threads_cpu() -> dict[int, float]:
    """By the kernel's id, since `pthread_getcpuclockid` may crash on a thread that has just ended."""
    seconds, threads = {}, list(sys.modules["threading"]._active.items()) if sys.platform == "linux" else []
    for ident, thread in threads[:_MOST_THREADS]:
        try:
            seconds[ident] = clock_gettime(~thread.native_id << 3 | _THREADS_CLOCK)
        except (OSError, TypeError, AttributeError):
            continue
    return seconds


def innermost_loop(frame: FrameType) -> str:
    """Gives `for`, `while` or nothing. A loop ends with a jump back, and only that of a `for` leads to FOR_ITER."""
    code, here, argument = frame.f_code.co_code, frame.f_lasti, 0
    for offset in range(here, min(len(code), here + _LONGEST_CODE), 2):
        name, argument = opname[code[offset]], argument << 8 | code[offset + 1]
        if name == "EXTENDED_ARG":
            continue
        is_relative = "BACKWARD" in name and "NO_INTERRUPT" not in name
        target = offset + 2 - 2 * argument if is_relative else 2 * argument if code[offset] in hasjabs else offset + 2
        if target <= here:
            # From Python 3.13 the jump counts from one instruction later, and a long loop begins with EXTENDED_ARG.
            first = [opname[byte] for byte in code[max(target, 0) : target + 6 : 2] if opname[byte] != "EXTENDED_ARG"]
            return "for" if "FOR_ITER" in first[:2] else "while"
        argument = 0
    return ""
