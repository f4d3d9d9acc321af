"""Users' values as they travel: log messages, log fields, and the values of collectives. Never pickle."""

import json
import math
from collections.abc import Mapping
from typing import Any

from tracker_proto import limits
from tracker_proto.text import cut
from worker._report import say

_BYTES, _JSON = b"b", b"j"
_MOST_WARNINGS = 1000
_warned: set[str] = set()


def pack(value: Any) -> bytes:
    if isinstance(value, bytes | bytearray | memoryview):
        data = _BYTES + bytes(value)
    else:
        try:
            data = _JSON + json.dumps(value, separators=(",", ":"), default=_scalar).encode()
        except (TypeError, ValueError) as error:
            raise TypeError(f"A collective takes bytes or JSON types: {error}") from None
    limits.check_value(data)
    return data


def unpack(data: bytes) -> Any:
    return data[1:] if data.startswith(_BYTES) else json.loads(data[1:])


def as_text(message: object) -> str:
    try:
        text = message.decode(errors="backslashreplace") if isinstance(message, bytes | bytearray) else str(message)
    except Exception as error:
        text = f"<{type(message).__name__} whose str() raised {type(error).__name__}>"
    return cut(text, limits.LOG_LINE_CHARS)


def json_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The fields that JSON can hold."""
    kept = {}
    for key, value in fields.items():
        try:
            kept[str(key)] = _plain(value, limits.LOG_FIELD_DEPTH, [limits.LOG_LINE_CHARS])
        except Exception as error:
            warn_once(f"field {key}", f"dropped log field {key!r}: {error}")
    return kept


def encode_fields(fields: Mapping[str, Any]) -> str:
    """As a JSON object within the limit, without the largest fields if need be."""
    parts = {key: json.dumps({key: value})[1:-1] for key, value in json_fields(fields).items()}
    size = sum(len(part) + 1 for part in parts.values())
    if size > limits.LOG_FIELDS_CHARS:
        for key in sorted(parts, key=lambda key: -len(parts[key])):
            if size > limits.LOG_FIELDS_CHARS:
                size -= len(parts.pop(key)) + 1
                warn_once(f"field {key}", f"dropped log field {key[:100]!r}: a line's fields are limited to 256 KiB")
    return f"{{{','.join(parts.values())}}}"


def warn_once(topic: str, text: str) -> None:
    if topic not in _warned and len(_warned) < _MOST_WARNINGS:
        _warned.add(topic)
        say(text)


def _plain(value: Any, depth: int, items_left: list[int]) -> Any:
    items_left[0] -= 1
    if depth < 0 or items_left[0] < 0:
        raise ValueError("it is too deep or too large")
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return cut(str.__str__(value), limits.LOG_LINE_CHARS)
    if isinstance(value, int):
        return int(int.__repr__(value))  # Raises for one that is too long to write.
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(float(value))  # JSON has no nan, but a nan loss matters.
    if isinstance(value, list | tuple):
        return [_plain(item, depth - 1, items_left) for item in value]
    if isinstance(value, dict) and all(isinstance(key, str | int) for key in value):
        return {str(key): _plain(item, depth - 1, items_left) for key, item in value.items()}
    return _plain(_scalar(value), depth - 1, items_left)


def _scalar(value: Any) -> Any:
    if getattr(value, "shape", None) == () and isinstance(item := value.item(), int | float):
        return item
    raise TypeError(f"{type(value).__name__} is not a JSON type")
