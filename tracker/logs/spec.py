"""The pipeline language: `level('warning') | ranks(0, 1) | redact('hf_\\w+')`. It is parsed, and never evaluated."""

import ast
import dataclasses
import importlib
import inspect
import os
import re
import sys
from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import Any

from tracker.logs import ops as built_in
from tracker.logs.ops import Op, Transform
from tracker.logs.patterns import Pattern, check_size
from tracker.logs.pipeline import Pipeline

_LONGEST_SPEC = 64 * 1024
_STRING_OR_SPACE = re.compile(r"""(?:(?<!\w)([rR]))?('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")|[\s\ufeff]+|#""", re.DOTALL)
_WORD_START = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")


def all_ops(module: ModuleType | str = built_in) -> dict[str, type]:
    """A module's ops by their names in a spec: its public dataclasses that derive from Op or define `__call__`."""
    members = vars(importlib.import_module(module) if isinstance(module, str) else module)
    return {
        _WORD_START.sub("_", name).lower(): member
        for name, member in members.items()
        if isinstance(member, type) and dataclasses.is_dataclass(member) and member is not Op
        if not name.startswith("_") and any("__call__" in vars(base) for base in member.__mro__)
    }


def parse(spec: str, ops: Mapping[str, type] | None = None) -> Pipeline:
    """`ops` adds to the built-in ones. Raises ValueError."""
    available = {**all_ops(), **(ops or {})}
    steps, size = [], 0
    for call in _calls(spec):
        steps.append(step := _build(*call, available))
        size += sum(held.size for held in getattr(step, "__dict__", {}).values() if isinstance(held, Pattern))
        check_size("Together, the pipeline's patterns", size)
    return Pipeline(tuple(steps))


def load(spec: str, modules: Iterable[str]) -> Pipeline:
    """For the command line, where a module may be in the current directory."""
    ops: dict[str, type] = {}
    for module in modules:
        folder, name = os.path.split(module.removesuffix(".py"))
        if module.endswith(".py") and not os.path.isfile(module):
            raise ValueError(f"--log-ops {module}: there is no such file")
        sys.path.append(os.path.abspath(folder))
        try:
            ops |= all_ops(name)
        except Exception as error:
            raise ValueError(f"--log-ops cannot import {module!r}: {type(error).__name__}: {error}") from None
    return parse(spec, ops)


def _calls(spec: str) -> list[tuple[str, list[Any], dict[str, Any]]]:
    try:
        if len(spec) > _LONGEST_SPEC:
            raise ValueError("it is over 64 KiB")
        source = _STRING_OR_SPACE.sub(_as_python, spec).strip()
        nodes = [ast.parse(source, mode="eval").body] if source else []
        while nodes and isinstance(nodes[0], ast.BinOp) and isinstance(nodes[0].op, ast.BitOr):
            nodes[:1] = nodes[0].left, nodes[0].right
        return [_call(node) for node in nodes]
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError) as error:
        why = error.msg if isinstance(error, SyntaxError) else str(error).partition(":")[0]
        why = why.replace("malformed node or string on line 1", "arguments must be literals, with text in quotes")
        raise ValueError(f"{spec[:200]!r} is not a valid pipeline spec ({why}); write op(argument) | op(…)") from None


def _as_python(match: re.Match[str]) -> str:
    """A pattern's backslashes mean what they say. Only a doubled one, or one before the closing quote, escapes."""
    if not match[2]:
        return "$" if match[0] == "#" else " "  # A comment would hide the ops after it in silence.
    quote, text = match[2][0], match[2][1:-1]
    return repr(text if match[1] else re.sub(rf"\\([\\{quote}])", r"\1", text))


def _call(node: ast.expr) -> tuple[str, list[Any], dict[str, Any]]:
    if isinstance(node, ast.Name):
        return node.id, [], {}
    if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Name)):
        raise ValueError("each step must be the name of an op")
    keywords = {keyword.arg: ast.literal_eval(keyword.value) for keyword in node.keywords if keyword.arg}
    if len(keywords) != len(node.keywords):
        raise ValueError("each keyword must be named, and once")
    return node.func.id, [ast.literal_eval(argument) for argument in node.args], keywords


def _build(name: str, positional: list[Any], keywords: dict[str, Any], available: Mapping[str, type]) -> Transform:
    if (op := available.get(name) or available.get(name.lower())) is None:
        raise ValueError(f"There is no log op {name!r}; available ops: {', '.join(sorted(available))}")
    names = [field.name for field in dataclasses.fields(op) if field.init]
    for field, value in zip(names, positional, strict=False):
        if field in keywords:
            raise ValueError(
                f"{name}: {field} is given both by position, as {value!r}, and by keyword, as {keywords[field]!r}"
            )
    try:
        inspect.signature(op).bind(*positional, **keywords)
        step: Transform = op(*positional, **keywords)
    except TypeError as error:
        raise ValueError(f"{name}({', '.join(names)}): {error}") from None
    return step
