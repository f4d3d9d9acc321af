"""Follows the script's source, without running it, up to the first statement that an import could notice.

Up to there the script only imports, defines and computes. So the imports can be made beforehand, in the same order,
with the same path and the same variables. The user's own modules are followed in the same way. The source is read, and
not a record of the last run, because a restart often takes a branch that the first start did not.
"""

from __future__ import annotations

import _ast
import os
import sys

from .early import Early, Noticeable, Variables
from .expressions import INERT, UNKNOWN, Evaluator, OwnModule, Unknown

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from typing import Any

    from .expressions import Scope

_PLAIN_BASES = ("builtins", "abc", "typing", "enum")  # Their hooks tell nobody of a new subclass.
_CLASS_HOOKS = {"__init_subclass__", "__class_getitem__"}
_OWN_CLASS = Unknown()
_LAZY_ANNOTATIONS = "lazy annotations"  # A key of a scope, which no variable can have.


class _Missing(Noticeable):
    """There is no such module."""


class _OwnFunction(Unknown):
    def __init__(self, node: _ast.FunctionDef, scope: Scope) -> None:
        self.node, self.scope = node, scope


def follow(early: Early) -> str:
    """Returns where the opening ends, and why; or nothing, if it is the whole script. Raises Unsafe."""
    opening = _Opening(early)
    try:
        opening.follow_command()
    except Exception:  # An error of the script's own ends it too.
        return opening.describe_place()
    return ""


class _Opening:
    def __init__(self, early: Early) -> None:
        self._early = early
        self._evaluator = Evaluator(early)
        self._own: dict[str, OwnModule] = {}
        self._places: list[tuple[Scope, int]] = []
        """The statements that are under way, outermost first."""

    def describe_place(self) -> str:
        if not self._places:
            return "the script's source cannot be read"
        files = [(str(scope.get("__file__", "<string>")), scope, line) for scope, line in self._places]
        for file, scope, _ in files:
            if self._early.guard.is_installed(file) and (package := scope["__name__"].partition(".")[0]) != "__main__":
                return f"importing {package} may do something that later imports notice (--preload can name it)"
        return f"{os.path.basename(files[-1][0])}:{files[-1][2]} may do something that later imports notice"

    def follow_command(self) -> None:
        for name in ("sitecustomize", "usercustomize")[: 2 if sys.modules["site"].ENABLE_USER_SITE else 1]:
            if spec := self._early.guard.find(name, None):
                self._read_module(spec, name)
        kind, word = sys.argv[0], sys.orig_argv[-len(sys.argv)]
        folder = {"-c": "", "-m": os.getcwd()}.get(kind, os.path.dirname(os.path.realpath(kind)))
        if not getattr(sys.flags, "safe_path", False):
            self._early.change_path(lambda: sys.path.insert(0, folder))
        if kind == "-c":
            self._follow_source(word.removeprefix("-c"), {"__name__": "__main__"})
        elif kind == "-m":
            spec = self._find(name := word.removeprefix("-m"))
            is_package = spec.submodule_search_locations is not None
            self._read_module(self._find(f"{name}.__main__") if is_package else spec, "__main__")
        else:
            self._follow_file({"__name__": "__main__", "__file__": os.path.abspath(kind)})

    # ---- Modules ----

    def _import(self, name: str) -> Any:
        parent, _, last = name.rpartition(".")
        if name not in self._own and name not in sys.modules:
            spec = self._find(name)
            if name not in self._own and name not in sys.modules:  # Its package may have imported it just now.
                if parent not in self._own and self._early.guard.may_import(spec):
                    self._early.load(name)
                else:
                    self._read_module(spec, name)
                    if parent:
                        self._own[parent].scope[last] = self._own[name]
        return self._own.get(name) or sys.modules[name]

    def _find(self, name: str) -> Any:
        """Imports the packages above it."""
        parent = name.rpartition(".")[0]
        path = (
            self._evaluator.attribute(self._import(parent), "__path__") if parent and name not in sys.modules else None
        )
        spec = self._early.guard.find(name, path)
        if spec is None and name not in sys.modules:
            raise _Missing
        return spec

    def _read_module(self, spec: ModuleSpec, name: str) -> None:
        self._early.must_be_sure()
        scope: Scope = {"__name__": name, "__package__": spec.parent, "__file__": spec.origin}
        if spec.submodule_search_locations is not None:
            # A namespace's own list would look for its parent in sys.modules.
            scope["__path__"] = [*getattr(spec.submodule_search_locations, "_path", spec.submodule_search_locations)]
        self._own[name] = OwnModule(scope)
        if spec.origin:
            self._follow_file(scope)

    def _follow_file(self, scope: Scope) -> None:
        if not os.path.isfile(scope["__file__"]):  # Reading a pipe would take its text from the script.
            raise Noticeable
        self._early.files.add(scope["__file__"])
        with open(scope["__file__"], "rb") as file:
            self._follow_source(file.read(), scope)

    def _follow_source(self, source: str | bytes, scope: Scope) -> None:
        scope[_LAZY_ANNOTATIONS] = sys.version_info >= (3, 14)
        self._follow(self._early.parse(source), scope)

    def _import_from(self, node: _ast.ImportFrom, scope: Scope) -> None:
        above = [scope["__package__"].rsplit(".", node.level - 1)[0]] if node.level else []
        name = ".".join(filter(None, [*above, node.module]))
        module, wanted = self._import(name), {alias.asname or alias.name: alias.name for alias in node.names}
        held = module.scope if isinstance(module, OwnModule) else vars(module)
        if "*" in wanted:
            wanted = {one: one for one in held.get("__all__", [one for one in held if not one.startswith("_")])}
        if name == "__future__" and "annotations" in wanted:
            scope[_LAZY_ANNOTATIONS] = True
        for target, attribute in wanted.items():
            try:
                value = self._evaluator.attribute(module, attribute)
            except (AttributeError, KeyError):
                if isinstance(module, OwnModule) and "__getattr__" in held:
                    raise
                value = self._import(f"{name}.{attribute}")
            self._bind(scope, target, value)

    # ---- Statements ----

    def _follow(self, statements: list[_ast.stmt], scope: Scope) -> None:
        for statement in statements:
            self._places.append((scope, statement.lineno))
            self._follow_one(statement, scope)
            self._places.pop()

    def _follow_one(self, node: _ast.stmt, scope: Scope) -> None:
        value = self._evaluator.value
        match node:
            case _ast.Import():
                for alias in node.names:
                    module, top = self._import(alias.name), alias.name.partition(".")[0]
                    self._bind(scope, alias.asname or top, module if alias.asname else self._import(top))
            case _ast.ImportFrom():
                self._import_from(node, scope)
            case _ast.FunctionDef() | _ast.AsyncFunctionDef():
                self._define_function(node, scope)
            case _ast.ClassDef():
                self._define_class(node, scope)
            case _ast.Assign():
                assigned = value(node.value, scope)
                for target in node.targets:
                    self._assign(target, assigned, scope)
            case _ast.AnnAssign():
                if node.value:
                    self._assign(node.target, value(node.value, scope), scope)
                self._annotate([node.annotation], scope)
            case _ast.Expr(value=_ast.Call(func=_ast.Name(id=name), args=[], keywords=[])) if isinstance(
                function := scope.get(name), _OwnFunction
            ):
                self._follow(function.node.body, {**function.scope})
            case _ast.Expr(value=expression) | _ast.Assert(test=expression):
                value(expression, scope)
            case _ast.If():
                if isinstance(test := value(node.test, scope), Unknown):
                    with self._early.perhaps:
                        self._follow([*node.body, *node.orelse], scope)
                else:
                    self._follow(node.body if test else node.orelse, scope)
            case _ast.Try():
                self._try(node, scope)
            case _ast.With(items=[_ast.withitem(context_expr=context, optional_vars=None)]) if (
                value(context, scope) is INERT
            ):
                self._follow(node.body, scope)
            case _ast.Pass():
                pass
            case _:
                raise Noticeable

    def _bind(self, scope: Scope, name: str, value: Any) -> None:
        if self._early.perhaps.depth:
            value = INERT if value is INERT and scope.get(name, INERT) is INERT else UNKNOWN
        scope[name] = value

    def _assign(self, target: _ast.expr, value: Any, scope: Scope) -> None:
        match target:
            case _ast.Name():
                self._bind(scope, target.id, value)
            case _ast.Tuple():
                for part in target.elts:
                    self._assign(part, UNKNOWN, scope)
            case _ast.Subscript() if isinstance(owner := self._evaluator.value(target.value, scope), Variables):
                owner[self._evaluator.value(target.slice, scope)] = value
            case _:
                raise Noticeable

    def _annotate(self, annotations: list[_ast.expr | None], scope: Scope) -> None:
        if not scope[_LAZY_ANNOTATIONS]:
            self._evaluator.values(annotations, scope)

    def _define_function(self, node: _ast.FunctionDef | _ast.AsyncFunctionDef, scope: Scope) -> None:
        for decorator in node.decorator_list:
            self._evaluator.check_decorator(decorator, scope)
        given = node.args
        parameters = [*given.posonlyargs, *given.args, *given.kwonlyargs, *filter(None, (given.vararg, given.kwarg))]
        self._evaluator.values([*given.defaults, *given.kw_defaults], scope)
        self._annotate([*(parameter.annotation for parameter in parameters), node.returns], scope)
        # A plain `main()` is followed, since many scripts make their imports there.
        if isinstance(node, _ast.FunctionDef) and not (parameters or node.decorator_list or _yields(node)):
            self._bind(scope, node.name, _OwnFunction(node, scope))
        else:
            self._bind(scope, node.name, UNKNOWN)

    def _define_class(self, node: _ast.ClassDef, scope: Scope) -> None:
        for decorator in node.decorator_list:
            self._evaluator.check_decorator(decorator, scope)
        bases = self._evaluator.values([*node.bases, *(keyword.value for keyword in node.keywords)], scope)
        inner = {**scope}
        self._follow(node.body, inner)
        is_metaclass = any(isinstance(base, type) and issubclass(base, type) for base in bases[: len(node.bases)])
        if is_metaclass or _CLASS_HOOKS & inner.keys() or not all(map(_is_plain_base, bases)):
            raise Noticeable
        self._bind(scope, node.name, _OWN_CLASS)

    def _try(self, node: _ast.Try, scope: Scope) -> None:
        depth = len(self._places)
        try:
            self._follow(node.body, scope)
        except _Missing:
            self._early.must_be_sure()
            handler = next(filter(lambda one: self._catches_missing(one, scope), node.handlers), None)
            if handler is None:
                raise Noticeable from None
            del self._places[depth:]
            self._follow(handler.body, scope)
        else:
            if not all(isinstance(one, _ast.Import | _ast.ImportFrom) or _sets_constant(one) for one in node.body):
                with self._early.perhaps:  # What has not been worked out here may raise in the script.
                    self._follow([one for handler in node.handlers for one in handler.body], scope)
            self._follow(node.orelse, scope)
        self._follow(node.finalbody, scope)

    def _catches_missing(self, handler: _ast.ExceptHandler, scope: Scope) -> bool:
        caught = self._evaluator.value(handler.type, scope) if handler.type else Exception
        return issubclass(ModuleNotFoundError, caught)


def _sets_constant(node: _ast.stmt) -> bool:
    return isinstance(node, _ast.Assign) and isinstance(node.value, _ast.Constant)


def _yields(node: Any) -> bool:
    parts = node if isinstance(node, list) else [getattr(node, field, None) for field in getattr(node, "_fields", ())]
    return isinstance(node, _ast.Yield | _ast.YieldFrom) or any(map(_yields, parts))


def _is_plain_base(base: Any) -> bool:
    """Deriving from any other may register the new class somewhere."""
    base = getattr(base, "__origin__", base)
    if not isinstance(base, type):
        return base is _OWN_CLASS or getattr(base, "__module__", "") == "typing"
    hooked = [kind for kind in base.__mro__ if "__init_subclass__" in vars(kind)]
    return all(kind.__module__ in _PLAIN_BASES for kind in (base if issubclass(base, type) else type(base), *hooked))
