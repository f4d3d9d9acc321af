"""XGBoost's tracker protocol, from 2.1 on: a magic number, then frames of a length and that much JSON."""

import asyncio
import json
import re
import struct
from typing import Any, TypeVar

from tracker_proto import limits

START, SHUTDOWN, ERROR, PRINT = 1, 2, 3, 4

_T = TypeVar("_T", int, str)
_INT = struct.Struct("=i")
MAGIC = _INT.pack(0xFF99)
ABORT = _INT.pack(1)  # XGBoost's own tracker sends -1, which aborts nothing.
# A worker escapes control characters as \u00XX, but sends any other backslash before a u as it is.
_ESCAPE = re.compile(r"\\(?:u00[01][0-9a-fA-F]|[^u]|(u))", re.DOTALL)


class Frame:
    def __init__(self, data: bytes) -> None:
        text = _ESCAPE.sub(lambda match: r"\\u" if match[1] else match[0], data.decode(errors="replace"))
        try:
            self._values = json.loads(text, strict=False)
        except (ValueError, RecursionError):
            raise ValueError("its frame is not JSON; XGBoost before 2.1 speaks another protocol") from None

    def get(self, key: str, kind: type[_T]) -> _T:
        value = self._values.get(key) if isinstance(self._values, dict) else None
        if not isinstance(value, kind):
            raise ValueError(f"its frame has no {key}")
        return value

    def port(self, key: str) -> int:
        if not 0 < (port := self.get(key, int)) < 65536:
            raise ValueError(f"its {key} is not a port")
        return port


async def read_frame(reader: asyncio.StreamReader) -> Frame:
    (size,) = _INT.unpack(await reader.readexactly(_INT.size))
    if not 2 <= size <= limits.VALUE_BYTES:
        raise ValueError(f"it announced a frame of {size:,} bytes; XGBoost before 2.1 speaks another protocol")
    return Frame(await reader.readexactly(size))


def frame(**values: Any) -> bytes:
    data = json.dumps(values).encode()
    return _INT.pack(len(data)) + data
