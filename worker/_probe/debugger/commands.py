"""The standard library's pdb, but for this: nothing that is typed ends the rank, and it begins in the user's frame."""

from __future__ import annotations

import os
import sys

from ..script import shadowed_modules
from ..waits import is_users

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from pdb import Pdb as _Base
    from typing import Any
else:
    _Base = object  # pdb takes 30 ms to import, so it comes in when a session begins.

_MOST_COMPLETIONS = 500
BETWEEN_WORDS = " \t`@#%^&*()=+[{]}\\|;:'\",<>?"


class PdbCommands(_Base):
    def __init__(
        self, stdin: Any, stdout: Any, on_quit: Callable[[], None], evaluate: Callable[[Callable[[], Any]], Any]
    ) -> None:
        """`evaluate` runs a command so that Ctrl-C can end it. Steps skip the probe's own code."""
        super().__init__(stdin=stdin, stdout=stdout, skip=[f"{__name__.partition('.')[0]}.*"], nosigint=True)
        self.use_rawinput = False
        self.begins_in_users_frame = False
        self.has_continued = False
        """The last prompt was left by `continue`, and not by a step."""
        self._on_quit = on_quit
        self._evaluate = evaluate

    def setup(self, f: Any, tb: Any) -> None:
        super().setup(f, tb)
        own = [index for index, (frame, _) in enumerate(self.stack) if is_users(frame.f_code.co_filename)]
        if self.begins_in_users_frame and own:
            self.curindex, self.curframe = own[-1], self.stack[own[-1]][0]
            if "curframe_locals" in vars(self):  # Until Python 3.14.
                vars(self)["curframe_locals"] = self.curframe.f_locals
        self.begins_in_users_frame = self.has_continued = False

    def onecmd(self, line: str) -> bool:
        run = super().onecmd
        try:
            return bool(self._evaluate(lambda: run(line)))
        except (Exception, SystemExit) as error:  # As from `exit()` under `interact`, or `debug exit()`.
            self.error(type(error).__name__ if isinstance(error, SystemExit) else f"{type(error).__name__}: {error}")
            return False

    def set_continue(self) -> None:
        super().set_continue()
        self.has_continued = True

    def do_quit(self, arg: str) -> bool:
        """q(uit) | exit

        End the session. The rank goes on.
        """
        self._on_quit()
        return True

    do_q = do_exit = do_EOF = do_quit

    def do_run(self, arg: str) -> None:
        """One rank cannot be run again alone. `tracker restart` restarts them all."""
        self.error("One rank cannot be run again alone. `tracker restart` restarts them all.")

    do_restart = do_run

    def completions(self, line: str) -> list[str]:
        start = max(map(line.rfind, BETWEEN_WORDS)) + 1
        command = self.parseline(line)[0] if line[:start].strip() else None
        complete = getattr(self, f"complete_{command}", self._complete_expression) if command else self.completenames
        try:
            return sorted(set(complete(line[start:], line, start, len(line))))[:_MOST_COMPLETIONS]
        except Exception:  # It may have run a property of the user's.
            return []


def debugger_class() -> type[PdbCommands]:
    return type("Pdb", (PdbCommands, _import_pdb().Pdb), {})


def _import_pdb() -> Any:
    """Many projects have a `code.py` or a `cmd.py`. Then pdb gets the standard one, and the script keeps its own."""
    if not (shadowed := shadowed_modules()):
        return __import__("pdb")
    path, own = sys.path[:], {name: sys.modules.pop(name) for name in shadowed if _is_users_module(name)}
    absent = shadowed - sys.modules.keys()
    del sys.path[: path.index(os.path.dirname(os.__file__))]
    try:
        return __import__("pdb")
    finally:
        sys.path[:] = path
        for name in absent:
            sys.modules.pop(name, None)
        sys.modules.update(own)


def _is_users_module(name: str) -> bool:
    return is_users(getattr(sys.modules.get(name), "__file__", None) or "<built-in>")
