"""Reads what --log-file saved."""

import io
import math
import os
import time
from collections.abc import Callable, Iterator
from typing import IO

from tracker.logs.record import Record, from_json
from tracker_proto import limits

PAGE_CHARS = 256 * limits.KIB
POLL_SECONDS = 0.1


def read(
    path: str, follow: bool, report: Callable[[str], None], start: int = 0, end: float = math.inf
) -> Iterator[list[Record]]:
    """Pages of records, and empty pages while it waits for more. A damaged line is reported and skipped.

    `start` and `end` are in bytes.
    """
    try:
        with open(os.path.expanduser(path), "rb") as file:
            if start:
                file.seek(start)
            yield from _pages(_lines(file, follow, end - start), path, report)
    except OSError as error:
        raise ValueError(f"Cannot read --file {path}: {error.strerror}") from None


def read_from(file: IO[bytes], name: str, report: Callable[[str], None]) -> Iterator[list[Record]]:
    """The same, of all that an open file holds."""
    return _pages(_lines(file, False, math.inf), name, report)


def _pages(lines: Iterator[str], path: str, report: Callable[[str], None]) -> Iterator[list[Record]]:
    page: list[Record] = []
    number = chars = sound = damaged = 0
    for line in lines:
        number, chars = number + bool(line), chars + len(line)
        try:
            if line.strip():
                page.append(from_json(line))
                sound += 1
        except ValueError:
            if (damaged := damaged + 1) > 10 and not sound:
                break
            report(f"skipped line {number} of {path}, which is not a log record")
        if chars >= PAGE_CHARS or not line:
            yield page
            page, chars = [], 0
    if damaged and not sound:
        raise ValueError(f"{path} is not a saved log: expected JSON lines in UTF-8, as --log-file writes them")
    if page:
        yield page


def _lines(file: IO[bytes], follow: bool, length: float) -> Iterator[str]:
    """Whole lines. When following, an empty string says that there is nothing new."""
    line = b""
    while length > 0 and ((more := file.readline(limits.SAVED_LINE_BYTES)) or follow):
        line, length = line + more, length - len(more)
        if line.endswith(b"\n") or len(line) >= limits.SAVED_LINE_BYTES or not follow:
            yield from io.StringIO(line.decode("utf-8-sig", "replace"), newline=None)  # Any line end will do.
            line = b""
        elif not more:
            yield ""
            time.sleep(POLL_SECONDS)
