"""Text that is safe to send and to show."""

import re
from collections.abc import Sequence

LEVELS = ("debug", "info", "warning", "error", "critical")
STREAMS, QUIET = (None, "stdout", "stderr"), 4
LEVEL_NUMBERS = {name: number for number, name in enumerate(LEVELS)} | {"warn": 2, "fatal": 4}

_DIGIT_RUNS = re.compile(r"([0-9]+)")
_COLOUR_CODES = re.compile(r"\x1b\[[0-9;]*[mK]")
# Controls, the Unicode line separators, and the marks that reverse the direction of text.
_ACTIVE = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_LINE_END = re.compile(r"\r*\n|\r")


def natural_key(text: str) -> list[str | int]:
    """Sorts `n2` before `n10`."""
    return [int(part) if index % 2 else part for index, part in enumerate(_DIGIT_RUNS.split(text))]


def encodable(text: str) -> str:
    """Without lone surrogates, which protobuf refuses."""
    return text.encode(errors="backslashreplace").decode()


def cut(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[:length]}… [{len(text) - length:,} characters cut]"


def cut_middle(text: str, length: int) -> str:
    """For tracebacks, whose two ends both matter."""
    if len(text) <= length:
        return text
    return f"{text[: length // 2]}\n… [{len(text) - length:,} characters cut]\n{text[-length // 2 :]}"


def inert(text: str) -> str:
    """One line that cannot act on a terminal."""
    if text.isprintable():
        return text
    return _ACTIVE.sub(lambda match: ascii(match[0])[1:-1], _COLOUR_CODES.sub("", text))


def inert_lines(text: str) -> list[str]:
    return [inert(line) for line in _LINE_END.split(text.rstrip("\r\n"))]


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def some(items: Sequence[str], total: int = 0, shown: int = 8) -> str:
    """`a, b, c and 97 more`."""
    rest = max(total, len(items)) - min(shown, len(items))
    return ", ".join(items[:shown]) + (f" and {rest:,} more" if rest else "")
