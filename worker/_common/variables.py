"""Typed environment variables, which `worker.env` makes public."""

import contextlib
import math
import os
import re
from collections.abc import Iterator
from typing import Generic, TypeVar

_T = TypeVar("_T")
_Default = TypeVar("_Default")


class Var(Generic[_T, _Default]):
    _types: tuple[type, ...]
    _expected: str

    def __init__(self, name: str, default: _Default) -> None:
        self.name = name
        self.default = default

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r}, {self.default!r})"

    def get(self) -> _T | _Default:
        text = read(self.name)
        return self._checked(text) if text else self.default

    def set(self, value: _T) -> None:
        """Writes the environment, so child processes see the value too."""
        os.environ[self.name] = self._text_of(value)

    @contextlib.contextmanager
    def guard(self, value: _T) -> Iterator[None]:
        """Sets the variable for a block, then puts back what was there."""
        earlier = os.environ.get(self.name)
        self.set(value)
        try:
            yield
        finally:
            if earlier is None:
                os.environ.pop(self.name, None)
            else:
                os.environ[self.name] = earlier

    def _checked(self, text: str) -> _T:
        try:
            return self._parse(text)
        except (ValueError, KeyError):
            raise ValueError(f"{self.name} must be {self._expected}, not {text[:100]!r}") from None

    def _text_of(self, value: _T) -> str:
        if not isinstance(value, self._types) or (isinstance(value, bool) and bool not in self._types):
            raise TypeError(f"{self.name} takes {self._types[0].__name__}, not {type(value).__name__}")
        text = self._format(value)
        self._checked(text)
        return text

    def _parse(self, text: str) -> _T:
        raise NotImplementedError

    def _format(self, value: _T) -> str:
        return str(value)


def read(name: str) -> str:
    # A file of variables that was saved on Windows leaves a byte-order mark and carriage returns behind.
    return os.environ.get(name, "").lstrip("\ufeff").strip()


class StrVar(Var[str, _Default]):
    _types = (str,)

    def _parse(self, text: str) -> str:
        return text


class BoolVar(Var[bool, _Default]):
    _types = (bool,)
    _expected = "true/false, on/off, yes/no or 1/0"

    def _parse(self, text: str) -> bool:
        return ("false", "off", "no", "0", "true", "on", "yes", "1").index(text.lower()) >= 4

    def _format(self, value: bool) -> str:
        return str(int(value))


class IntVar(Var[int, _Default]):
    _types = (int,)
    _expected = "a whole number"

    def _parse(self, text: str) -> int:
        return int(text)


class FloatVar(Var[float, _Default]):
    _types = (float, int)
    _expected = "a number"

    def _parse(self, text: str) -> float:
        if math.isnan(number := float(text)):
            raise ValueError(text)
        return number


class ExtrasVar(Var[dict[str, list[str]], _Default]):
    """`a[x, y], b` is `{"a": ["x", "y"], "b": []}`. A default given as text is read the same way."""

    _types = (dict,)
    _expected = "a list like a[x, y], b"
    _ENTRY = re.compile(r"[,\s]*([^,\[\]\s]+)\s*(?:\[|(?![^,\s]))|[,\s]*\Z")
    # Items may hold stray brackets, so a list ends at the first ] after which only whole entries can follow.
    _LIST_END = re.compile(r"\](?=\s*\Z|\s*,[^\[\]]*(?:\[|\Z))")

    def get(self) -> dict[str, list[str]] | _Default:
        value = super().get()
        return self._checked(value) if isinstance(value, str) else value

    def _parse(self, text: str) -> dict[str, list[str]]:
        extras: dict[str, list[str]] = {}
        position = 0
        while (entry := self._ENTRY.match(text, position)) and entry[1]:
            items, position = extras.setdefault(entry[1], []), entry.end()
            if entry[0].endswith("["):
                if not (end := self._LIST_END.search(text, position)):
                    raise ValueError(text)
                items += filter(None, map(str.strip, text[position : end.start()].split(",")))
                position = end.end()
        if entry is None:
            raise ValueError(text)
        return extras

    def _format(self, value: dict[str, list[str]]) -> str:
        if not all(isinstance(items, list | tuple) for items in value.values()):
            raise TypeError(f"{self.name} takes a dict of lists of strings")
        return ",".join(f"{name}[{','.join(items)}]" if items else name for name, items in value.items())
