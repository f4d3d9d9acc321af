"""Notes which modules of some packages the script imports, in order, and what it had changed before each."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class ImportLog:
    """It sits in `sys.meta_path`, and finds nothing."""

    def __init__(self, packages: str) -> None:
        self.entries: list[tuple[str, list[str], list[str]]] = []
        """A module, the variables that were changed, and the folders that were put first on the path."""
        self._packages = frozenset(name.partition(".")[0] for name in packages.split(","))
        self._path = frozenset(sys.path)
        self._reported = 0
        self._raw: dict[bytes, bytes] = os.environ._data  # type: ignore[attr-defined]
        self.first_variables = self._raw.copy()
        self._latest: tuple[dict[bytes, bytes], list[str]] = (self._raw.copy(), [])
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name.partition(".")[0] in self._packages:
            self.entries.append((name, self.changed_variables(), self.first_paths()))

    def changed_variables(self) -> list[str]:
        now, first = self._raw, self.first_variables
        if now != self._latest[0]:
            changed = sorted(os.fsdecode(name) for name in {*now, *first} if now.get(name) != first.get(name))
            self._latest = now.copy(), changed
        return self._latest[1]

    def first_paths(self) -> list[str]:
        own = next((index for index, entry in enumerate(sys.path) if entry in self._path), 0)
        return [os.path.abspath(entry) for entry in sys.path[:own] if isinstance(entry, str)]

    def report(self, most: int = 2000) -> dict[str, Any]:
        """What is new since the last one. A module that was only looked for is left out."""
        new = self.entries[self._reported : self._reported + most]
        self._reported += len(new)
        loaded = [entry for entry in new if entry[0] in sys.modules]
        return {"imports": loaded, "first_paths": self.first_paths(), "arguments": sys.orig_argv[1:]}
