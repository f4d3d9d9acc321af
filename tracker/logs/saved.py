"""Reads what --log-file saved."""

import os
import time
from collections.abc import Callable, Iterator
from typing import TextIO

from tracker.logs.record import Record, from_json
from tracker_proto import limits

_PAGE_CHARS = 256 * limits.KIB
_POLL_SECONDS = 0.1


def read(path: str, follow: bool, report: Callable[[str], None]) -> Iterator[list[Record]]:
    """Pages of records, and empty pages while it waits for more. A damaged line is reported and skipped."""
    try:
        with open(os.path.expanduser(path), encoding="utf-8-sig", errors="replace") as file:
            yield from _pages(file, path, follow, report)
    except OSError as error:
        raise ValueError(f"Cannot read --file {path}: {error.strerror}") from None


def _pages(file: TextIO, path: str, follow: bool, report: Callable[[str], None]) -> Iterator[list[Record]]:
    page: list[Record] = []
    number = chars = sound = damaged = 0
    for line in _lines(file, follow):
        number, chars = number + bool(line), chars + len(line)
        try:
            if line.strip():
                page.append(from_json(line))
                sound += 1
        except ValueError:
            if (damaged := damaged + 1) > 10 and not sound:
                break
            report(f"skipped line {number} of {path}, which is not a log record")
        if chars >= _PAGE_CHARS or not line:
            yield page
            page, chars = [], 0
    if damaged and not sound:
        raise ValueError(f"{path} is not a saved log: expected JSON lines in UTF-8, as --log-file writes them")
    if page:
        yield page


def _lines(file: TextIO, follow: bool) -> Iterator[str]:
    """Whole lines. When following, an empty string says that there is nothing new."""
    line = ""
    while (more := file.readline(limits.MESSAGE_BYTES)) or follow:
        line += more
        if line.endswith("\n") or len(line) >= limits.MESSAGE_BYTES or not follow:
            yield line
            line = ""
        elif not more:
            yield ""
            time.sleep(_POLL_SECONDS)
