"""A process that waits for the next generation, before the first line of the user's code.

The launcher sends it batches of the imports that the running process has made, and at last its variables. An import is
done early only if that cannot be told from the script doing it later. Wherever that turns out to be in doubt, the
process replaces itself with a cold one.
"""

from __future__ import annotations

import marshal
import os
import sys

from .preload import Files, Guard, Unsafe, VariableReads

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .readers.imports import Import, ImportLog

# Of the variables that a launcher sets, and that may differ between generations.
_READ_NATIVELY = {"OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES"}


class _Parked:
    def __init__(self, log: ImportLog) -> None:
        self.doubt = ""
        self._log = log
        self._reads = VariableReads()
        self._files = Files()
        if os.path.isfile(sys.argv[0]):  # After an edit, the script may set a variable before its imports.
            self._files.add(os.path.abspath(sys.argv[0]))

    def preload(self, first: int, imports: list[Import], named: list[str]) -> str:
        """`first` is the number of the first import. The reply has the number of the first that is unsafe."""
        guard = Guard(named, self._files)
        for number, (name, changed, paths) in enumerate(imports, first):
            if name in sys.modules:
                continue
            split = paths.index("")
            sys.path[:] = [*paths[:split], *sys.path, *paths[split + 1 :]]
            try:
                if guard.may_import(name.partition(".")[0]):
                    self._import(name, changed, guard)
            except Unsafe as unsafe:
                self.doubt = str(unsafe)
                return f"unsafe {number} {self.doubt}"
            finally:
                _remove_paths(paths[:split], paths[split + 1 :])
        return "ready 0 "

    def adopt(self, variables: dict[str, str]) -> None:
        """Takes on the new generation's variables. Whatever the imports have set stays, as it would have."""
        first = self._log.first_variables
        wanted = {os.fsencode(name): os.fsencode(value) for name, value in variables.items()}
        changed = {name for name in {*first, *wanted} if first.get(name) != wanted.get(name)} - {b"LC_CTYPE"}
        if stale := sorted({os.fsdecode(name) for name in changed} & (self._reads.names | _READ_NATIVELY)):
            self.doubt = self.doubt or f"{stale[0]} has changed since an import read it"
        if edited := self._files.first_changed():
            self.doubt = self.doubt or f"{edited} has changed since it was imported"
        for name in changed:
            if name in wanted:
                first[name] = os.environb[name] = wanted[name]
            else:
                del first[name]
                os.environb.pop(name, None)

    def _import(self, name: str, changed: list[str], guard: Guard) -> None:
        # Any import may call native code, and what that reads cannot be seen. So every variable must be the same.
        if different := set(changed) ^ set(self._log.changed_variables()):
            variable = min(different).partition("=")[0]
            raise Unsafe(f"{variable} is set before {name} is imported; set it before the launcher starts")
        try:
            with guard, self._reads:
                __import__(name)
        except Unsafe as unsafe:
            guard.refusal = str(unsafe)
        except BaseException as error:
            if not guard.refusal:
                raise Unsafe(f"{name} cannot be imported early ({type(error).__name__}: {error})"[:500]) from None
        if guard.refusal:
            raise Unsafe(f"{name} cannot be imported early: {guard.refusal}")
        if _holds_a_device():
            raise Unsafe(f"importing {name} starts to use a device")


def wait(descriptor: int, log: ImportLog) -> None:
    """Returns when the script may run. Raises if the launcher has gone."""
    os.set_inheritable(descriptor, False)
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


def _remove_paths(first: list[str], last: list[str]) -> None:
    """Leaves whatever an import has added meanwhile, and any copy that was on the path already."""
    for paths in (first, last):
        for path in paths:
            if path in sys.path:
                sys.path.remove(path)
        sys.path.reverse()


def _line(text: str) -> bytes:
    return text.replace("\n", " ").encode(errors="replace") + b"\n"


def _holds_a_device() -> bool:
    """Such a process would keep memory from the running rank, and ignore a later choice of devices."""
    cuda, jax = sys.modules.get("torch.cuda"), sys.modules.get("jax._src.xla_bridge")
    return bool(getattr(cuda, "_initialized", False) or getattr(jax, "_backends", None))
