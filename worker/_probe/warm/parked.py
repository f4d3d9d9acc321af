"""A process that waits for the next generation, before the first line of the user's code.

The launcher tells it what the running process has imported, and at last sends its variables. An import is done early
only if that cannot be told from the script doing it later. Wherever that turns out to be in doubt, the process replaces
itself with a cold one.
"""

from __future__ import annotations

import marshal
import os
import sys

from . import compiler, opening
from .early import Early, Noticeable
from .preload import Unsafe

# Of the variables that a launcher may change between generations, those that native code reads during an import.
_READ_NATIVELY = {"OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES"}
_FEW_LEFT = 0.1  # A framework always loads a few of its modules late, which is not worth a message.


class _Parked:
    def __init__(self, watch: compiler.Compiler, early: Early) -> None:
        self.doubt = ""
        self._watch = watch
        self._early = early
        self._end: str | None = None

    def preload(self, loaded: list[str], met: dict[str, str]) -> str:
        """Takes what the running process has loaded, and what `Compiler` has met there. Returns the reply."""
        try:
            if not self.doubt:
                if self._end is None:
                    self._end = opening.follow(self._early)
                return self._reply(loaded, self._load_compiler(met))
        except Unsafe as unsafe:
            self.doubt = str(unsafe)
        return f"unsafe {self._early.steps} {self.doubt}"

    def adopt(self, variables: dict[str, str]) -> None:
        """Takes on the new generation's variables. Whatever the imports have set stays, as it would have."""
        early, first = self._early, self._watch.first_variables
        early.take_back()
        wanted = {os.fsencode(name): os.fsencode(value) for name, value in variables.items()}
        changed = {name for name in {*first, *wanted} if first.get(name) != wanted.get(name)} - {b"LC_CTYPE"}
        if stale := sorted({*map(os.fsdecode, changed)} & (early.reads.names | early.variables.read | _READ_NATIVELY)):
            self.doubt = self.doubt or f"{stale[0]} has changed since an import read it"
        if edited := early.files.first_changed():
            self.doubt = self.doubt or f"{edited} has changed since it was imported"
        for name in changed:
            if name in wanted:
                first[name] = os.environb[name] = wanted[name]
            else:
                del first[name]
                os.environb.pop(name, None)

    def _load_compiler(self, met: dict[str, str]) -> str:
        """Returns the end of a sentence that says why not."""
        if not met or "torch" not in sys.modules or compiler.NAME in sys.modules:
            return ""
        if different := self._watch.first_difference(met):
            return f", and {different} changes before {compiler.NAME} is imported"
        try:
            self._early.load_compiler(compiler.NAME, self._watch.other_variables(met))
        except Noticeable:
            pass
        return ""

    def _reply(self, loaded: list[str], further: str) -> str:
        left = [name for name in loaded if name not in sys.modules]
        if len(left) <= _FEW_LEFT * len(loaded):
            return "ready 0 "
        verb = "partly" if len(left) < len(loaded) else "useless"
        return f"{verb} 0 {self._end or 'the script imports modules in a way of its own'}{further}"


def wait(descriptor: int, watch: compiler.Compiler) -> None:
    """Returns when the script may run. Raises if the launcher has gone."""
    os.set_inheritable(descriptor, False)
    with open(descriptor, "rb") as orders:
        parked = _Parked(watch, Early(*marshal.load(orders)))
        while (order := marshal.load(orders))[0] == "import":
            os.write(descriptor, _line(parked.preload(*order[1:])))
        _, command, variables = order
        parked.adopt(variables)
        if parked.doubt:
            os.write(descriptor, _line(f"cold 0 {parked.doubt}"))
            os.execvpe(command[0], command, variables)


def _line(text: str) -> bytes:
    return text.replace("\n", " ").encode(errors="replace") + b"\n"
