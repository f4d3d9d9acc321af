"""What users log, as text and JSON."""

import json
import math
from collections.abc import Iterable, Mapping
from typing import Any

from tracker_proto import limits
from worker._common.console import warn
from worker._common.text import cut, encodable

_MOST_WARNINGS = 1000
_MOST_ITEMS = limits.LOG_FIELDS_CHARS // 2  # Each takes two characters at least. It also ends a walk round a cycle.
_encode = json.JSONEncoder(ensure_ascii=False).encode
_warned: set[str] = set()


def as_text(message: object) -> str:
    try:
        text = message.decode(errors="backslashreplace") if isinstance(message, bytes | bytearray) else str(message)
    except Exception as error:
        text = f"<{type(message).__name__} whose str() raised {type(error).__name__}>"
    return cut(text, limits.LOG_LINE_CHARS)


def json_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    """What JSON can hold of the fields."""
    kept = {}
    for key, value in fields.items():
        try:
            kept[str(key)] = _Converter(str(key)).convert(value, limits.LOG_FIELD_DEPTH)
        except Exception as error:
            warn_once(f"field {key}", f"dropped log field {key!r}: {error}")
    return kept


def encode_fields(fields: Mapping[str, Any]) -> str:
    """As a JSON object within the limit, without the largest fields if need be."""
    parts = {key: encodable(_encode({key: value})[1:-1]).encode() for key, value in json_fields(fields).items()}
    size = sum(len(part) + 1 for part in parts.values())
    if size > limits.LOG_FIELDS_CHARS:
        for key in sorted(parts, key=lambda key: -len(parts[key])):
            if size > limits.LOG_FIELDS_CHARS:
                size -= len(parts.pop(key)) + 1
                warn_once(f"field {key}", f"dropped log field {key[:100]!r}: a line's fields are limited to 256 KiB")
    return f"{{{b','.join(parts.values()).decode()}}}"


def warn_once(topic: str, text: str) -> None:
    if topic not in _warned and len(_warned) < _MOST_WARNINGS:
        _warned.add(topic)
        warn(text)


class _TooLarge(ValueError):
    pass


class _Converter:
    """One field. A part that JSON cannot hold costs only itself: a dict loses the entry, and a list holds None."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._items_left = _MOST_ITEMS

    def convert(self, value: Any, depth: int) -> Any:
        self._items_left -= 1
        if depth < 0 or self._items_left < 0:
            raise _TooLarge("it is too deep or too large")
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, str):
            return str.__str__(value)
        if isinstance(value, int):
            return int(int.__repr__(value))  # Raises for one that is too long to write.
        if isinstance(value, float):  # JSON has no nan, but a nan loss matters.
            return float(value) if math.isfinite(value) else str(float(value))
        if isinstance(value, list | tuple):
            return list(map(self._entries(enumerate(value), depth).get, map(str, range(len(value)))))
        if isinstance(value, dict):
            return self._entries(value.items(), depth)
        return self.convert(scalar(value), depth - 1)

    def _entries(self, entries: Iterable[tuple[Any, Any]], depth: int) -> dict[str, Any]:
        kept = {}
        for key, item in entries:
            try:
                if not isinstance(key, str | int):
                    raise TypeError(f"{type(key).__name__} is not a JSON key")
                kept[str(key)] = self.convert(item, depth - 1)
            except _TooLarge:
                raise
            except Exception as error:
                warn_once(f"field {self._name}", f"dropped a part of log field {self._name!r}: {error}")
        return kept


def scalar(value: Any) -> Any:
    """The number in a NumPy-style scalar."""
    if getattr(value, "shape", None) == () and isinstance(item := value.item(), int | float):
        return item
    raise TypeError(f"{type(value).__name__} is not a JSON type")
