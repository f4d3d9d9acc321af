"""PyTorch imports `torch._dynamo` when the first optimizer is made, which takes as long as importing torch itself.

That is far beyond any script's opening. But this one import is known: it draws no random number and makes no tensor, so
seeds and defaults are nothing to it, and a test on real torch holds it to that. What it does take in are the
variables, the working folder, and torch's functions and classes. So the running process notes those as it comes to the
import, and a parked process makes the import early only if its own are the same. Only a variable that the import does
not touch may differ.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

NAME = "torch._dynamo"
_FUNCTION = type(lambda: None)
_MODULE = type(sys)
_VARIABLE = "the variable "
# We see which variables Python reads, but not which native code does. So any that begins like this counts as read.
_NATIVE_PREFIXES = (
    *("CUDA", "NVIDIA", "HIP_", "ROCR_", "TORCH", "PYTORCH", "TRITON"),
    *("OMP_", "MKL_", "LD_", "LC_", "LANG"),
)


class Compiler:
    """It sits in `sys.meta_path`, and finds nothing."""

    def __init__(self) -> None:
        self.met: dict[str, str] = {}
        """A digest of each thing that the import could take in, as it was when the import began."""
        self.first_variables = dict(os.environb)

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == NAME:
            try:
                self.met = self._surroundings()
            except Exception:  # This runs in the script's own import, which must not fail.
                pass

    def first_difference(self, met: dict[str, str]) -> str:
        """`met` is from a running process, which may have loaded more of torch."""
        native = (_VARIABLE + name for name in self.other_variables(met) if name.startswith(_NATIVE_PREFIXES))
        rest = (name for name, digest in self._surroundings().items() if met.get(name) != digest)
        return next(native, "") or next((name for name in rest if not name.startswith(_VARIABLE)), "")

    def other_variables(self, met: dict[str, str]) -> list[str]:
        """Those that the running process had set differently."""
        own = self._changed_variables()
        names = (name for name in {*own, *met} if name.startswith(_VARIABLE) and own.get(name) != met.get(name))
        return sorted(name.removeprefix(_VARIABLE) for name in names)

    def _changed_variables(self) -> dict[str, str]:
        return {
            _VARIABLE + os.fsdecode(name): _digest([repr(os.environb.get(name))])
            for name in self.first_variables.keys() | os.environb.keys()
            if os.environb.get(name) != self.first_variables.get(name)
        }

    def _surroundings(self) -> dict[str, str]:
        found = {**self._changed_variables(), "the working folder": _digest([os.getcwd()])}
        home = os.path.dirname(sys.modules["torch"].__file__ or "")
        for name, module in list(sys.modules.items()):
            if name.partition(".")[0] == "torch" and issubclass(type(module), _MODULE):
                found[f"something in {name}"] = _digest(_callables(vars(module), name, home))
        return found


def _callables(members: Any, module: str, home: str) -> list[str]:
    """Says what each is, in the same words in every process. It runs none of their code."""
    found = []
    for name, value in list(members.items()):
        kind = type(value)
        if (module, name) == ("torch", "Storage"):  # It only follows the default dtype.
            continue
        if kind is _FUNCTION:
            found.append(f"{name} {value.__qualname__} {value.__code__.co_filename.startswith(home)}")
        elif issubclass(kind, type):
            own = type.__getattribute__(value, "__dict__")
            found.append(f"{name} {type.__repr__(value)}")
            if module and own.get("__module__") == module:
                found += [f"{name}.{member}" for member in _callables(own, "", home)]
        elif callable(value):
            found.append(f"{name} {value.__name__ if kind is type(len) else kind.__name__}")
    return found


def _digest(texts: list[str]) -> str:
    """The remainder by a large prime. `hash` differs between processes, and hashlib is not ours to import."""
    return f"{int.from_bytes(ascii(sorted(texts)).encode(), 'big') % 0xFFFFFFFFFFFFFFC5:x}"
