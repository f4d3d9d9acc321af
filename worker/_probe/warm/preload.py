"""Imports modules early, for a parked process. It runs none of the user's unasked, and notes what may go stale."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from importlib.machinery import ModuleSpec
    from typing import Any

_MOST_FILES = 20_000
_INSTALLED = ("/site-packages/", "/dist-packages/", "/lib-dynload/")


class Unsafe(BaseException):
    """An import must be left to the script. This is no Exception, so that a package's own `except` lets it through."""


class Files:
    """What the early imports came from."""

    def __init__(self) -> None:
        self._stamps: dict[str, object] = {}
        self._folders: list[str] = []

    def add(self, path: str) -> None:
        if path not in self._stamps:
            self._stamps[path] = _stamp(path)

    def add_folder(self, folder: str) -> None:
        """A package that is being worked on may read any of its files as it is imported."""
        self._folders.append(folder)
        for number, path in enumerate(_walk(folder)):
            if number == _MOST_FILES:
                raise Unsafe(f"{folder} has over {_MOST_FILES:,} files to check for changes")
            self.add(path)

    def first_changed(self) -> str:
        edited = (path for path, stamp in self._stamps.items() if _stamp(path) != stamp)
        added = (path for folder in self._folders for path in _walk(folder) if path not in self._stamps)
        return next(edited, "") or next(added, "")


class Guard:
    """While it is entered, it is first in `sys.meta_path`, and sees each module before that runs."""

    def __init__(self, packages: list[str], named: list[str], files: Files) -> None:
        """`packages` may run early if they are installed, and those `named` by --preload in any case."""
        self.refusal = ""
        """It is kept here too, in case a bare `except` swallows the exception."""
        self._packages = packages
        self._named = {name.partition(".")[0] for name in named}
        self._files = files
        self._standard = os.path.join(os.path.realpath(os.path.dirname(os.__file__)), "")

    def __enter__(self) -> None:
        sys.meta_path.insert(0, self)

    def __exit__(self, *exception: object) -> None:
        sys.meta_path.remove(self)

    def may_import(self, spec: ModuleSpec) -> bool:
        """False where the name of a framework is that of the user's own module, or of an editable install."""
        package = spec.name.partition(".")[0]
        if package in self._named:
            return True
        places = [spec.origin] if spec.has_location else spec.submodule_search_locations
        is_known = package in self._packages or package in sys.stdlib_module_names
        return is_known and (places is None or any(self.is_installed(str(place)) for place in places))

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = self.find(name, path, target)
        if spec is None or not (spec.has_location and spec.origin):  # Built in, or a namespace, which has no code.
            return spec
        self._files.add(spec.origin)
        if self.is_installed(spec.origin):
            return spec
        if name.partition(".")[0] not in self._named:
            spec.loader = _Refusing(self, spec)  # type: ignore[assignment]
        elif "." not in name:
            for folder in spec.submodule_search_locations or ():
                self._files.add_folder(folder)
        return spec

    def find(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
        later = finders[finders.index(self) + 1 :] if self in finders else finders
        return next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)

    def is_installed(self, path: str) -> bool:
        """A link from site-packages to the user's own folder is an editable install too."""
        real = os.path.realpath(path)
        return real.startswith(self._standard) or any(mark in real for mark in _INSTALLED)


class _Refusing:
    """Stands in for the loader of a module of the user's. A package may look that up, as long as it does not run it."""

    def __init__(self, guard: Guard, spec: ModuleSpec) -> None:
        self._guard = guard
        self._loader = spec.loader
        self._package = spec.name.partition(".")[0]
        self._origin = spec.origin

    def __getattr__(self, name: str) -> Any:
        if name in ("create_module", "load_module") and self._guard in sys.meta_path:
            self._guard.refusal = (
                f"it would run your own {self._origin}; to allow that, add {self._package} to --preload"
            )
            raise Unsafe(self._guard.refusal)
        return getattr(self._loader, name)


class VariableReads:
    """While it is entered, it notes which variables Python code asks for by name. A copy of them all does not count."""

    def __init__(self) -> None:
        self.names: set[str] = set()
        self._listed: set[str] = set()
        self._kind: Any = type(os.environ)
        self._get, self._list = self._kind.__getitem__, self._kind.__iter__

    def __enter__(self) -> None:
        def get(variables: Any, name: str) -> Any:
            if name not in self._listed:
                self.names.add(os.fsdecode(name) if isinstance(name, bytes) else name)
            self._listed.discard(name)
            return self._get(variables, name)

        def list_(variables: Any) -> Iterator[str]:
            if sys._getframe(1).f_code.co_name == "__iter__":  # Of items() or keys(), whose callers then ask for each.
                self._listed.update(self._list(variables))
            return iter(self._list(variables))

        self._kind.__getitem__, self._kind.__iter__ = get, list_

    def __exit__(self, *exception: object) -> None:
        self._kind.__getitem__, self._kind.__iter__ = self._get, self._list
        self._listed.clear()


def _walk(folder: str) -> Iterator[str]:
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if name != "__pycache__" and not name.startswith(".")]
        yield from (os.path.join(parent, name) for name in names if not name.startswith("."))


def _stamp(path: str) -> object:
    try:
        status = os.stat(path)
    except NotADirectoryError:  # It is inside an archive.
        return _stamp(os.path.dirname(path))
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size, status.st_ino
