"""The modules that the script has loaded."""

from __future__ import annotations

import os
import sys

from .base import Reader, View

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ..warm.compiler import Compiler

_OUR_OWN = ("worker", "tracker", "tracker_proto", "sitecustomize")  # A job may mix our releases.
_MOST, _PER_REPORT, _PATH_CHARS, _VERSION_CHARS = 1000, 200, 500, 60
_ModuleType = type(sys)
_namespace_of = vars(_ModuleType)["__dict__"].__get__  # Asking a lazy module for any attribute would load it.
_MOST_AT_ONCE = 4000  # The launcher takes a message of this many names.


class Modules(Reader):
    """The user's own modules and the packages, for the record and for comparing hosts."""

    subject = "the script's modules"

    def __init__(self, view: View) -> None:
        super().__init__(view)
        self._library = os.path.dirname(os.__file__) + os.sep
        self._seen: set[str] = set()
        self._settled_at = self._reported = 0
        self._python = sys.version.split()[0]

    def report(self, sample: dict[str, Any]) -> None:
        """Reports those that are new, once their import is over."""
        if len(sys.modules) == self._settled_at or self._reported >= _MOST:
            return
        modules = sys.modules.copy()
        new: list[tuple[str, str, str]] = []
        self._settled_at = len(modules)
        for name in modules.keys() - self._seen:
            namespace = _namespace_of(modules[name]) if issubclass(type(modules[name]), _ModuleType) else {}
            is_loading = getattr(namespace.get("__spec__"), "_initializing", False)
            if is_loading or len(new) >= _PER_REPORT or (name == "__main__" and "__file__" not in namespace):
                self._settled_at = 0
                continue
            self._seen.add(name)
            if type(name) is str and type(path := namespace.get("__file__")) is str and self._matters(name, path):
                new.append((name, path, "" if "." in name else _version(namespace)))
        if new or self._python:
            sample["loaded"] = {"python": self._python, "modules": new}
            self._python, self._reported = "", self._reported + len(new)

    def _matters(self, name: str, path: str) -> bool:
        if name.partition(".")[0] in _OUR_OWN or (name.startswith("_") and name != "__main__"):
            return False
        if len(name) + len(path) > _PATH_CHARS:
            return False
        return "." not in name if "-packages/" in path else not path.startswith(self._library)


def _version(namespace: dict[str, Any]) -> str:
    version: Any = namespace.get("__version__")
    return "".join([*str.__iter__(version)][:_VERSION_CHARS]) if issubclass(type(version), str) else ""


class Imports(Reader):
    """With --warm: the loaded modules of the packages that a parked process may import early."""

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
