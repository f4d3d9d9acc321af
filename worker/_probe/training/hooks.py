"""Has torch tell us of each wrapped module, optimizer step and batch.

Searching the heap for these objects would hold a large process for hundreds of milliseconds. So two are torch's own
global hooks, and the third is a setter on the count that a DataLoader's iterator raises after each batch. None is
around any call of the script's, so none shows in a traceback.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import TracebackType
    from typing import Any

    Observer = Callable[[Any, Any], None]

_OLDEST_TORCH = (2, 5)
_COUNT = "_num_yielded"
_FOLDER = os.path.dirname(os.path.dirname(__file__))


class TorchHooks:
    def __init__(self, on_wrapped: Observer, on_step: Observer, on_batch: Observer) -> None:
        self.error = ""
        """The type of the first that an observer has raised. No observer is called after it."""
        self._missing: dict[tuple[str, str], tuple[Callable[..., None], Observer]] = {
            ("torch.nn.modules.module", "_global_module_registration_hooks"): (_hear_modules, on_wrapped),
            ("torch.optim.optimizer", "_global_optimizer_post_hooks"): (_register, on_step),
            ("torch.utils.data.dataloader", "_BaseDataLoaderIter"): (_hear_batches, on_batch),
        }

    def install(self) -> None:
        """Call it often. Each goes in as soon as its part of torch is loaded, and so before the script can use that."""
        if not self._missing or not (version := getattr(sys.modules.get("torch.version"), "__version__", "")):
            return
        if tuple(int(part) for part in version.split(".")[:2]) < _OLDEST_TORCH:
            self._missing.clear()
        for (module, name), (attach, observe) in list(self._missing.items()):
            if (place := getattr(sys.modules.get(module), name, None)) is not None:
                attach(place, self._shielded(observe))
                del self._missing[module, name]

    def _shielded(self, observe: Observer) -> Callable[..., None]:
        """From torch.compile, and from our own mistakes."""
        torch = sys.modules["torch"]
        set_eval_frame = torch._C._dynamo.eval_frame.set_eval_frame

        def hook(subject: Any, detail: Any, _: Any = None) -> None:
            if torch.compiler.is_dynamo_compiling() or self.error:
                return
            compiler = set_eval_frame(None)
            try:
                observe(subject, detail)
            except Exception as error:
                if not _is_ours(error.__traceback__):  # A signal's handler has raised it, for the script.
                    raise
                self.error = type(error).__name__
            finally:
                set_eval_frame(compiler)

        return hook


def _register(hooks: dict[object, object], hook: Callable[..., None]) -> None:
    """If there are others, the script may be going through them just now, and a change would raise there."""
    if not hooks:
        hooks["cluster-tracker"] = hook


def _hear_modules(hooks: dict[object, object], hook: Callable[..., None]) -> None:
    def registered(parent: Any, name: str, child: Any) -> None:
        if name == "module":
            hook(parent, child)

    _register(hooks, registered)


def _hear_batches(iterator_class: type, hook: Callable[..., None]) -> None:
    class Count:
        """With no `__get__`, the count is read from the instance as ever."""

        def __set__(self, iterator: Any, count: int) -> None:
            iterator.__dict__[_COUNT] = count
            hook(iterator, count)

    if not hasattr(iterator_class, _COUNT):
        setattr(iterator_class, _COUNT, Count())


def _is_ours(trace: TracebackType | None) -> bool:
    while trace:
        file = trace.tb_frame.f_code.co_filename
        if not (file.startswith(_FOLDER) or file.endswith("/distributed_c10d.py")):
            return False
        trace = trace.tb_next
    return True
