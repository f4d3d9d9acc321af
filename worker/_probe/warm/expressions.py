"""Tells whether an expression of the script's is harmless, and works out its value where that is safe to do early.

Harmless means that no import could notice whether it has run. Whatever is not known to be so raises `Noticeable`. The
tables below therefore only make more scripts warm, and a gap in them costs time but never changes a result.
"""

from __future__ import annotations

import _ast
import builtins
import os
import sys

from .early import Early, Noticeable, PerGeneration, Variables

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import Any

    Scope = dict[str, Any]


class Unknown:
    """Stands for a value that exists only once the script runs, such as one of its functions."""


class OwnModule(Unknown):
    """A module that is read, and not run."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope


UNKNOWN = Unknown()
INERT = Unknown()
"""One that leads to no code of the script's, such as a logger or the time. Its methods are harmless."""

# These only compute, so they are called early.
_PURE = {
    *(f"builtins.{name}" for name in "bool dict float frozenset int isinstance len list max min set".split()),  # noqa: SIM905
    *("builtins.sorted", "builtins.str", "builtins.tuple", "builtins.object", "typing.TypeVar", "posix.getcwd"),
    *("pathlib.Path", "posix.fspath", "posix._path_normpath", "posix.cpu_count", "os.cpu_count"),
}
_PURE_MODULES = ("posixpath", "math")
_PURE_PATH_METHODS = ("absolute", "as_posix", "cwd", "expanduser", "home", "joinpath", "resolve", "with_name")
# These touch only what is printed, or read what may have changed by the time of the restart. They are not called.
_QUIET = {
    *("builtins.print", "time.time", "time.monotonic", "time.perf_counter", "time.strftime", "re.compile"),
    *("posix.getpid", "socket.gethostname", "_socket.gethostname", "collections.namedtuple"),
}
_QUIET_MODULES = ("logging", "warnings", "_warnings", "_py_warnings", "argparse", "genericpath")
# These keep or wrap a function, and do not call it.
_DECLARING = {
    *("builtins.property", "builtins.staticmethod", "builtins.classmethod", "abc.abstractmethod", "typing.overload"),
    *("dataclasses.dataclass", "dataclasses.field", "contextlib.contextmanager", "functools.partial"),
    *("functools.cache", "functools.cached_property", "functools.lru_cache"),
    *(f"torch.autograd.grad_mode.{name}" for name in ("no_grad", "enable_grad", "inference_mode")),
}
_WRAPPER = Unknown()  # What one of those returns. As a decorator it is harmless too.
_DATA = (str, bytes, int, float, type(None))
_OPERATIONS = (
    *(_ast.BinOp, _ast.UnaryOp, _ast.Compare, _ast.Subscript, _ast.Slice, _ast.JoinedStr, _ast.FormattedValue),
    *(_ast.Tuple, _ast.List, _ast.Set, _ast.Dict, _ast.Starred),
)


class Evaluator:
    def __init__(self, early: Early) -> None:
        self._early = early

    def value(self, node: _ast.expr, scope: Scope) -> Any:
        match node:
            case _ast.Constant():
                return node.value
            case _ast.Name():
                return scope[node.id] if node.id in scope else getattr(builtins, node.id, UNKNOWN)
            case _ast.Attribute():
                return self.attribute(self.value(node.value, scope), node.attr)
            case _ast.Call():
                return self._call(node, scope)
            case _ast.Lambda():
                self.values([*node.args.defaults, *node.args.kw_defaults], scope)
                return UNKNOWN
            case _ast.BoolOp():
                return self._first_decisive(node, scope)
            case _ast.IfExp():
                if not isinstance(test := self.value(node.test, scope), Unknown):
                    return self.value(node.body if test else node.orelse, scope)
                with self._early.perhaps:
                    return _blend(self.values([node.body, node.orelse], scope))
        if isinstance(node, _OPERATIONS):
            return self._operate(node, scope)
        raise Noticeable

    def values(self, nodes: Iterable[_ast.expr | None], scope: Scope) -> list[Any]:
        return [self.value(node, scope) for node in nodes if node]

    def attribute(self, owner: Any, name: str) -> Any:
        if isinstance(owner, OwnModule):
            return owner.scope[name]
        if isinstance(owner, Unknown):
            return INERT if owner is INERT else UNKNOWN
        return self._early.read(owner, name)

    def check_decorator(self, node: _ast.expr, scope: Scope) -> None:
        if isinstance(node, _ast.Attribute) and node.attr == "setter" and self.value(node.value, scope) is UNKNOWN:
            return  # Of a property that the class has just defined.
        decorator = self.value(node, scope)
        if decorator is not _WRAPPER and _name_of(decorator) not in _DECLARING:
            raise Noticeable

    def _first_decisive(self, node: _ast.BoolOp, scope: Scope) -> Any:
        for number, operand in enumerate(node.values, 1):
            if isinstance(value := self.value(operand, scope), Unknown):
                with self._early.perhaps:
                    return _blend([value, *self.values(node.values[number:], scope)])
            if bool(value) == isinstance(node.op, _ast.Or):
                break
        return value

    def _operate(self, node: _ast.expr, scope: Scope) -> Any:
        """Leaves the operation to Python, with a name in place of each operand."""
        operands: Scope = {}

        def plain(part: Any) -> Any:
            if isinstance(part, list):
                return [*map(plain, part)]
            if isinstance(part, _OPERATIONS):
                return _node(type(part), **{field: plain(getattr(part, field)) for field in part._fields})
            if isinstance(part, _ast.expr) and not isinstance(part, _ast.Constant):
                operands[name := f"_{len(operands)}"] = self.value(part, scope)
                return _node(_ast.Name, id=name, ctx=_ast.Load())
            return part

        code = compile(_ast.Expression(plain(node)), "", "eval")
        if any(isinstance(operand, Unknown) for operand in operands.values()):
            return _blend(operands.values())
        try:
            return eval(code, operands)
        except PerGeneration:
            return INERT

    def _call(self, node: _ast.Call, scope: Scope) -> Any:
        function, positional = self.value(node.func, scope), self.values(node.args, scope)
        keywords = {str(keyword.arg): self.value(keyword.value, scope) for keyword in node.keywords}
        arguments, name = [*positional, *keywords.values()], _name_of(function)
        if name in _DECLARING:
            return _WRAPPER
        if not all(map(_runs_nothing, arguments)):
            raise Noticeable
        if function is INERT or name in _QUIET or name.rpartition(".")[0] in _QUIET_MODULES:
            if name.startswith("logging."):  # basicConfig does nothing once an import has added a handler.
                self._early.read(sys.modules["logging"].root, "handlers")
            return INERT
        owner, method = getattr(function, "__self__", None), getattr(function, "__name__", "")
        is_known = not any(argument is INERT for argument in arguments)
        if is_known and owner is sys.path and method in ("insert", "append", "extend"):
            return self._early.change_path(lambda: function(*positional))
        reads_variable = isinstance(owner, Variables) and method == "get"
        if not (_is_pure(function) or reads_variable or (is_known and isinstance(owner, Variables))):
            raise Noticeable
        try:
            return function(*positional, **keywords) if is_known else _blend(arguments)
        except PerGeneration:
            return INERT


def _node(kind: Any, **fields: Any) -> Any:
    return kind(**fields, lineno=1, col_offset=0)


def _name_of(function: Any) -> str:
    """Such as `os.getenv`. A method's has its class too."""
    module, name = getattr(function, "__module__", ""), getattr(function, "__qualname__", "")
    return f"{module}.{name}".replace("pathlib._local.", "pathlib.")


def _is_path(value: Any) -> bool:
    return _name_of(value if isinstance(value, type) else type(value)).startswith("pathlib.")


def _is_pure(function: Any) -> bool:
    name, owner = _name_of(function), getattr(function, "__self__", None)
    if name in _PURE or name.rpartition(".")[0] in _PURE_MODULES:
        return True
    if _is_path(owner):
        return function.__name__ in _PURE_PATH_METHODS
    return type(owner) in (str, bytes) or function is os.path.normpath


def _runs_nothing(argument: Any) -> bool:
    """Whether a harmless function stays so with this argument, which it may call, as `sorted` calls its key."""
    if isinstance(argument, Unknown):
        return argument is INERT
    is_category = isinstance(argument, type) and issubclass(argument, Warning)
    return not callable(argument) or is_category or _is_pure(argument) or _name_of(argument).startswith("argparse.")


def _blend(parts: Iterable[Any]) -> Unknown:
    """What is made of these, when some are not known."""
    is_inert = all(part is INERT or isinstance(part, _DATA) or _is_path(part) for part in parts)
    return INERT if is_inert else UNKNOWN
