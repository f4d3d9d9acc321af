"""With --warm: which modules of some packages the script has loaded."""

from __future__ import annotations

import sys

from .base import Reader, View

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ..warm.compiler import Compiler

_MOST_AT_ONCE = 4000  # The launcher takes a message of this many names.


class Imports(Reader):
    subject = "the script's imports"

    def __init__(self, view: View, packages: str, compiler: Compiler) -> None:
        super().__init__(view)
        self._packages = frozenset(name.partition(".")[0] for name in packages.split(","))
        self._compiler = compiler
        self._known: set[str] = set()
        self._told: dict[str, str] = {}

    def report(self, sample: dict[str, Any]) -> None:
        """Reports what is new."""
        new = [name for name in list(sys.modules) if name not in self._known][:_MOST_AT_ONCE]
        self._known.update(new)
        sample["imports"] = [name for name in new if name.partition(".")[0] in self._packages]
        sample["arguments"] = sys.orig_argv[1:]
        if (met := self._compiler.met) is not self._told:
            sample["compiler_met"] = self._told = met
