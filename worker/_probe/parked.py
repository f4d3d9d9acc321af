"""A process that waits for the next generation, before the first line of its script.

The agent sends it batches of imports, and at last its variables. An import is done early only if that cannot be told
from the script doing it later. Wherever that turns out to be in doubt, the process replaces itself with a cold one.
"""

from __future__ import annotations

import marshal
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

    from .imports import ImportLog

_READ_NATIVELY = {
    "OMP_NUM_THREADS",
    "CUDA_VISIBLE_DEVICES",
}  # Of the variables that a launcher sets, and that may differ between generations.


class _Unsafe(Exception):
    pass


class _Reads:
    """Which variables Python code asks for by name. A copy of them all does not count."""

    def __init__(self) -> None:
        self.names: set[str] = set()
        self._listed: set[str] = set()
        self._kind: Any = type(os.environ)
        self._get, self._list = self._kind.__getitem__, self._kind.__iter__

    def __enter__(self) -> None:
        def get(variables: Any, name: str) -> Any:
            if name not in self._listed:
                self.names.add(name)
            self._listed.discard(name)
            return self._get(variables, name)

        def list_(variables: Any) -> Iterator[str]:
            if sys._getframe(1).f_code.co_name == "__iter__":  # Of items() or keys(), whose callers then ask for each.
                self._listed.update(self._list(variables))
            return iter(self._list(variables))

        self._kind.__getitem__, self._kind.__iter__ = get, list_

    def __exit__(self, *exception: object) -> None:
        self._kind.__getitem__, self._kind.__iter__ = self._get, self._list


class _Parked:
    def __init__(self, log: ImportLog) -> None:
        self.doubt = ""
        self._log = log
        self._read: set[str] = set()
        self._files: dict[str, float] = {}

    def preload(self, first: int, imports: list[Any], unseen: list[Any]) -> str:
        for number, (name, changed, paths) in enumerate([*imports, *unseen], first):
            try:
                if name not in sys.modules:
                    self._import(name, set(changed) - set(self._log.changed_variables()), paths)
            except _Unsafe as unsafe:
                self.doubt = str(unsafe)
                return f"unsafe {min(number, first + len(imports))} {self.doubt}"
        return "ready 0 "

    def adopt(self, variables: dict[str, str]) -> None:
        """Whatever the imports have set stays, as it would have."""
        first = self._log.first_variables
        wanted = {os.fsencode(name): os.fsencode(value) for name, value in variables.items()}
        changed = {name for name in {*first, *wanted} if first.get(name) != wanted.get(name)} - {b"LC_CTYPE"}
        if stale := sorted({os.fsdecode(name) for name in changed} & (self._read | _READ_NATIVELY)):
            self.doubt = self.doubt or f"{stale[0]} has changed since an import read it"
        if edited := [path for path, modified in self._files.items() if _modified(path) != modified]:
            self.doubt = self.doubt or f"{edited[0]} has changed since it was imported"
        for name in changed:
            if name in wanted:
                first[name] = os.environb[name] = wanted[name]
            else:
                del first[name]
                os.environb.pop(name, None)

    def _import(self, name: str, set_by_script: set[str], paths: list[str]) -> None:
        # A package's native libraries load with it, and what they read cannot be seen.
        if set_by_script and name.partition(".")[0] not in sys.modules:
            raise _Unsafe(f"{min(set_by_script)} is set before {name} is imported; set it before the launcher starts")
        reads, before = _Reads(), set(sys.modules)
        sys.path[:0] = paths
        try:
            with reads:
                __import__(name)
        except BaseException as error:
            raise _Unsafe(f"{name} cannot be imported early ({type(error).__name__}: {error})"[:500]) from None
        finally:
            for path in paths:
                sys.path.remove(path)
        self._read |= reads.names
        if missed := reads.names & set_by_script:
            raise _Unsafe(f"{min(missed)} is set before {name} is imported; set it before the launcher starts")
        if _holds_a_device():
            raise _Unsafe(f"importing {name} starts to use a device")
        for new in set(sys.modules) - before:  # The package may be upgraded, and the user's own modules edited.
            file = getattr(sys.modules[new], "__dict__", {}).get("__file__")
            if isinstance(file, str) and (new == name or (file.startswith(tuple(paths)) and "-packages" not in file)):
                self._files[file] = _modified(file)


def wait(descriptor: int, log: ImportLog) -> None:
    """Returns when the script may run. Raises if the launcher has gone."""
    os.set_inheritable(descriptor, False)
    if sys.modules["site"].ENABLE_USER_SITE:  # Python would load it next, and so before any import of the script's.
        sys.modules["site"].execusercustomize()
    parked = _Parked(log)
    with open(descriptor, "rb") as orders:
        while (order := marshal.load(orders))[0] == "import":
            reply = f"unsafe {order[1]} {parked.doubt}" if parked.doubt else parked.preload(*order[1:])
            os.write(descriptor, _line(reply))
        _, command, variables = order
        parked.adopt(variables)
        if parked.doubt:
            os.write(descriptor, _line(f"cold 0 {parked.doubt}"))
            os.execvpe(command[0], command, variables)


def _line(text: str) -> bytes:
    return text.replace("\n", " ").encode(errors="replace") + b"\n"


def _modified(path: str) -> float:
    try:
        return os.stat(path).st_mtime
    except OSError:
        return 0


def _holds_a_device() -> bool:
    """It would keep memory from the running rank, and ignore a later choice of devices."""
    cuda, jax = sys.modules.get("torch.cuda"), sys.modules.get("jax._src.xla_bridge")
    return bool(getattr(cuda, "_initialized", False) or getattr(jax, "_backends", None))
