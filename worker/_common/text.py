"""Text that is safe to send and to show."""

import re
from collections.abc import Sequence

from tracker_proto import limits

LEVELS = ("debug", "info", "warning", "error", "critical")
STREAMS, QUIET = (None, "stdout", "stderr"), 4
LEVEL_NUMBERS = {name: number for number, name in enumerate(LEVELS)} | {"warn": 2, "fatal": 4}

_DIGIT_RUNS = re.compile(r"([0-9]+)")
_COLOUR_CODES = re.compile(r"\x1b\[[0-9;]*[mK]")
# Controls, the Unicode line separators, and the marks that reverse the direction of text.
_ACTIVE = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_LINE_END = re.compile(r"\r*\n|\r")
_NOTE = r"… \[([0-9][0-9,]{0,15}) characters cut\]"
_CUT_NOTE, _MIDDLE_NOTE = re.compile(rf"{_NOTE}\Z"), re.compile(rf"\n{_NOTE}\n")
_LONGEST_NOTE = 40


def natural_key(text: str) -> list[str | int]:
    """Sorts `n2` before `n10`."""
    return [int(part) if index % 2 else part for index, part in enumerate(_DIGIT_RUNS.split(text))]


def encodable(text: str) -> str:
    """Without lone surrogates, which protobuf refuses."""
    return text.encode(errors="backslashreplace").decode()


def cut(text: str, length: int) -> str:
    """A text may be cut again on its way. The note then counts all that is missing from the original."""
    if len(text) <= length:
        return text
    note = _CUT_NOTE.search(text, max(len(text) - _LONGEST_NOTE, 0))
    kept, earlier = (note.start(), _counted(note)) if note else (len(text), 0)
    return text if kept <= length else f"{text[:length]}… [{kept - length + earlier:,} characters cut]"


def quotable(line: str) -> str:
    """A printed line, for a report. Far longer than is shown, since a secret that is cut in two slips past `redact`."""
    return encodable(cut(line, 8 * limits.LAST_LINE_CHARS))


def short(text: str, length: int) -> str:
    """For a glance, where how much is missing does not matter."""
    return text if len(text) <= length else f"{text[: length - 1]}…"


def cut_middle(text: str, length: int) -> str:
    """For tracebacks, whose two ends both matter. Like `cut`, it counts what an earlier cut has taken."""
    if len(text) <= length:
        return text
    start, end = length // 2, len(text) - (length - length // 2)
    earlier = 0
    if note := _MIDDLE_NOTE.search(text, max(start - _LONGEST_NOTE, 0), end + _LONGEST_NOTE):
        start, end, earlier = min(start, note.start()), max(end, note.end()), _counted(note) - len(note[0])
    return f"{text[:start]}\n… [{end - start + earlier:,} characters cut]\n{text[end:]}"


def _counted(note: re.Match[str]) -> int:
    return int(note[1].replace(",", ""))


def without_colours(text: str) -> str:
    return _COLOUR_CODES.sub("", text)


def inert(text: str) -> str:
    """One line that cannot act on a terminal."""
    if text.isprintable():
        return text
    return _ACTIVE.sub(lambda match: ascii(match[0])[1:-1], without_colours(text))


def inert_lines(text: str) -> list[str]:
    return [inert(line) for line in _LINE_END.split(text.rstrip("\r\n"))]


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def some(items: Sequence[str], total: int = 0, shown: int = 8) -> str:
    """`a, b, c and 97 more`."""
    rest = max(total, len(items)) - min(shown, len(items))
    return ", ".join(items[:shown]) + (f" and {rest:,} more" if rest else "")
