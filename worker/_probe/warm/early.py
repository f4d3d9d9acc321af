"""What a parked process really does for the script's opening: imports, and changes of the path and the variables.

The script will run its opening again, with every import done already. So the changes are taken back before it starts,
and no import may alter anything that an earlier line of the opening has read or set.
"""

from __future__ import annotations

import _ast
import _warnings
import os
import sys

from .preload import Files, Guard, Unsafe, VariableReads

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

# The opening takes these for unknown. Any other that it reads must stay the same, or the process starts cold.
_PER_GENERATION = ("MASTER_", "TORCHELASTIC_", "TRACKER_", "GROUP_", "ROLE_", "RANK", "WORLD_SIZE")


class Noticeable(Exception):
    """The opening ends here. Nothing has been spoilt, and what is imported so far may stay."""


class PerGeneration(Exception):
    """The value of this variable is not known yet."""


class _Perhaps:
    """While it is entered, the script may or may not run the code that is followed."""

    depth = 0

    def __enter__(self) -> None:
        self.depth += 1

    def __exit__(self, *exception: object) -> None:
        self.depth -= 1


class Variables:
    """The opening's `os.environ`."""

    __iter__ = None

    def __init__(self, must_be_sure: Callable[[], None]) -> None:
        self.seen: dict[str, str | None] = {}
        """What the opening has last read or set."""
        self.read: set[str] = set()
        self.replaced: dict[str, str | None] = {}
        self._must_be_sure = must_be_sure

    def get(self, key: str, default: Any = None) -> Any:
        if key.startswith(_PER_GENERATION):
            raise PerGeneration
        self.read.add(key)
        self.seen[key] = os.environ.get(key)
        return os.environ.get(key, default)

    def __contains__(self, key: str) -> bool:
        return self.get(key) is not None

    def __getitem__(self, key: str) -> str:
        self.get(key)
        return os.environ[key]

    def __setitem__(self, key: str, value: str) -> None:
        self._must_be_sure()
        if key.startswith(_PER_GENERATION):  # With MASTER_ADDR, an import could join the running job.
            raise Noticeable
        self.replaced.setdefault(key, os.environ.get(key))
        self.seen[key] = os.environ[key] = value

    def setdefault(self, key: str, value: str) -> str:
        if key.startswith(_PER_GENERATION) or key not in self:
            self[key] = value
        return self[key]

    def update(self, values: Any = (), **more: str) -> None:
        for key, value in dict(values, **more).items():
            self[key] = value


class Early:
    def __init__(self, packages: list[str], named: list[str], most_steps: int | None) -> None:
        """A step is one thing that imports. An earlier process has found the one after `most_steps` to be unsafe."""
        self.steps = 0
        self.perhaps = _Perhaps()
        self.files = Files()
        self.reads = VariableReads()
        self.guard = Guard(packages, named, self.files)
        self.variables = Variables(self.must_be_sure)
        self._most_steps = most_steps
        self._seen: dict[tuple[int, str], tuple[Any, Any, list[int]]] = {}
        self._added_paths: list[tuple[str, bool]] = []  # Each with whether it is before the original path.
        self._first_path = sys.path[0]

    def must_be_sure(self) -> None:
        if self.perhaps.depth:
            raise Noticeable

    def parse(self, source: str | bytes) -> list[_ast.stmt]:
        """Says nothing, since the script will give its warnings itself."""
        filters = getattr(sys.modules.get("warnings", _warnings), "filters")  # noqa: B009
        filters.insert(0, ("ignore", None, Warning, None, 0))
        try:
            tree: Any = compile(source, "", "exec", _ast.PyCF_ONLY_AST, dont_inherit=True)
        finally:
            del filters[0]
        return list(tree.body)

    def load(self, name: str) -> None:
        self._step(name, lambda: __import__(name))

    def load_compiler(self, name: str, variables: list[str]) -> None:
        """The script sets these variables before this import, so the import must neither read nor set them."""

        def work() -> None:
            earlier, self.reads.names = self.reads.names, set()
            __import__(name)
            read, self.reads.names = self.reads.names, self.reads.names | earlier
            if touched := [one for one, value in before.items() if one in read or dict(os.environ).get(one) != value]:
                raise Unsafe(f"it uses {touched[0]}, which the script sets first")

        self._seen.clear()  # It wraps `torch.manual_seed` and the like, which then do what they did.
        before = {one: os.environ.get(one) for one in variables}
        self._step(name, work)

    def read(self, owner: Any, name: str) -> Any:
        """A package may import a part of itself when it is asked for an attribute."""
        is_module = isinstance(owner, type(sys))
        if (
            is_module
            and name not in vars(owner)
            and (hasattr(type(owner), "__getattr__") or "__getattr__" in vars(owner))
        ):
            value = self._step(f"{owner.__name__}.{name}", lambda: getattr(owner, name, self))
            if value is self:
                raise AttributeError(name)
        else:
            value = getattr(owner, name)
        if value is sys.modules:  # It would give away what has been imported.
            raise Noticeable
        if value is os.environ or value is os.getenv:
            return self.variables if value is os.environ else self.variables.get
        if value is not sys.path and getattr(owner, "__dict__", {}).get(name, self) is value:
            self._seen.setdefault((id(owner), name), (owner, value, _contents(value)))
        return value

    def change_path(self, change: Callable[[], object]) -> None:
        self.must_be_sure()
        before = list(sys.path)
        change()
        start = next(index for index, path in enumerate(sys.path) if path is self._first_path)
        for index, path in enumerate(sys.path):
            if path in before:
                before.remove(path)
            else:
                self._added_paths.append((path, index <= start or sys.path[0] == path))

    def take_back(self) -> None:
        """Leaves what the imports have added."""
        for path, is_first in self._added_paths:
            places = [index for index, one in enumerate(sys.path) if one == path]
            if places:
                del sys.path[places[0 if is_first else -1]]
            sys.path_importer_cache.pop(path, None)
        for name, value in self.variables.replaced.items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})

    def _step(self, name: str, work: Callable[[], Any]) -> Any:
        self.must_be_sure()
        if self.steps == self._most_steps:
            raise Noticeable
        first_path, folder = sys.path[0], os.getcwd()
        try:
            with self.guard, self.reads:
                result = work()
        except Unsafe as unsafe:
            self.guard.refusal = str(unsafe)
        except BaseException as error:
            if not self.guard.refusal:
                raise Unsafe(f"{name} cannot be imported early ({type(error).__name__}: {error})"[:500]) from None
        if self.guard.refusal:
            raise Unsafe(f"{name} cannot be imported early: {self.guard.refusal}")
        if _holds_a_device():
            raise Unsafe(f"importing {name} starts to use a device")
        if (sys.path[0], os.getcwd()) != (first_path, folder):
            raise Unsafe(f"importing {name} changes where modules or files are looked for")
        if altered := self._first_altered():
            raise Unsafe(f"importing {name} changes {altered}, which the script has used before")
        self.steps += 1
        return result

    def _first_altered(self) -> str:
        for (_, name), (owner, value, contents) in self._seen.items():
            if vars(owner).get(name) is not value or _contents(value) != contents:
                return f"{getattr(owner, '__name__', type(owner).__name__)}.{name}"
        return next((name for name, value in self.variables.seen.items() if os.environ.get(name) != value), "")


def _contents(value: Any) -> list[int]:
    return [*map(id, value.values() if isinstance(value, dict) else value if isinstance(value, list | set) else ())]


def _holds_a_device() -> bool:
    """Such a process would keep memory from the running rank, and ignore a later choice of devices."""
    cuda, jax = sys.modules.get("torch.cuda"), sys.modules.get("jax._src.xla_bridge")
    return bool(getattr(cuda, "_initialized", False) or getattr(jax, "_backends", None))
