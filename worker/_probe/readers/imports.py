"""With --warm: which modules of some packages the script imports, in order, and what it had changed before each."""

from __future__ import annotations

import _frozen_importlib
import os
import sys

from .base import Reader, View

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    Import = tuple[str, list[str], list[str]]

_REPORT_CHARS = 128 * 1024  # Even with every character escaped, the launcher takes a message of this size.
_VALUE_CHARS = 256


class ImportLog:
    """It sits in `sys.meta_path`, and finds nothing."""

    def __init__(self, packages: str) -> None:
        self.entries: list[Import] = []
        """Each has a module's name, and what `changed_variables` and `added_paths` gave just before its import."""
        self._packages = frozenset(name.partition(".")[0] for name in packages.split(","))
        self._path: list[str] = []
        self._raw: dict[bytes, bytes] = os.environ._data  # type: ignore[attr-defined]
        self.first_variables = self._raw.copy()
        self._latest: tuple[dict[bytes, bytes], list[str]] = (self._raw.copy(), [])

    def begin(self) -> None:
        self._path = list(sys.path)
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name.partition(".")[0] in self._packages and _is_being_imported(name):
            try:
                self.entries.append((name, self.changed_variables(), self.added_paths()))
            except OSError:  # The working folder is gone. This runs in the script's own import, which must not fail.
                pass

    def changed_variables(self) -> list[str]:
        """Returns `NAME=value` for each that has been set since the process began, and `NAME` for each that is gone."""
        if self._raw != self._latest[0]:
            now, first = self._raw.copy(), self.first_variables
            changed = [name + b"=" + _short(value) for name, value in now.items() if value != first.get(name)]
            self._latest = now, sorted(map(os.fsdecode, [*changed, *(first.keys() - now.keys())]))
        return self._latest[1]

    def added_paths(self) -> list[str]:
        """Returns the folders that were put before the original path, then "" for that path, and then the rest."""
        path = [entry for entry in sys.path if isinstance(entry, str)]
        # The script's folder may be on PYTHONPATH too, and then the original is the later of the two.
        start = max((index for index, entry in enumerate(path) if [entry] == self._path[:1]), default=0)
        later = [entry for entry in path[start:] if entry not in self._path]
        return [*map(os.path.abspath, path[:start]), "", *map(os.path.abspath, later)]


class Imports(Reader):
    subject = "the script's imports"

    def __init__(self, view: View, log: ImportLog) -> None:
        super().__init__(view)
        self._log = log
        self._reported = 0

    def report(self, sample: dict[str, Any]) -> None:
        """Reports those that are new. A module whose import has failed is left out."""
        new, size = [], 0
        while self._reported < len(self._log.entries) and size < _REPORT_CHARS:
            name, changed, paths = entry = self._log.entries[self._reported]
            self._reported += 1
            if name in sys.modules:
                new.append(entry)
                size += sum(map(len, (name, *changed, *paths)))
        sample.update(imports=new, arguments=sys.orig_argv[1:])


def _is_being_imported(name: str) -> bool:
    """A script may look a package up first, and then set its variables. Only an import takes the module's lock."""
    return name in getattr(_frozen_importlib, "_module_locks", (name,))


def _short(value: bytes) -> bytes:
    """A long value is only compared, so its remainder by a large prime stands for it."""
    return value if len(value) <= _VALUE_CHARS else b"%d" % (int.from_bytes(value, "big") % (2**127 - 1))
