"""Slurm's host lists: `n[08-10,12],r[1-2]n[1-2]-ib,login`. A plain list of hosts is one too.

A few characters can stand for millions of names, so a list is counted before any of it is expanded.
"""

import itertools
import re
from collections.abc import Iterator

from tracker_proto import limits
from tracker_proto.addresses import as_ip, parse_address

# `re` takes memory for each repeat of a group. An entry with more pieces than these is too long for a name anyway.
ENTRY = rf"(?:[^\[\],;\s]+|\[[^\[\]]*\]){{1,{limits.NAME_BYTES + 1}}}"
_ENTRY_OR_BRACKET = re.compile(rf"{ENTRY}|[\[\]]")
_BRACKETS = re.compile(r"\[([^\[\]]*)\]")
_SPAN = re.compile(r"\s*([0-9]{1,18})\s*(?:-\s*([0-9]{1,18})\s*)?")


def expand(text: str) -> list[str]:
    """Raises ValueError for a malformed, empty or oversized list."""
    total = 0
    for entry in _entries(text):
        check_count(total := total + count_entry(entry))
    if not total:
        raise ValueError(f"{text[:100]!r} lists no host")
    return [host for entry in _entries(text) for host in expand_entry(entry)]


def check_count(hosts: int) -> None:
    if hosts > limits.HOST_LIST:
        raise ValueError(f"it lists more than {limits.HOST_LIST:,} hosts")


def count_entry(entry: str) -> int:
    """Returns how many hosts one entry names. Raises ValueError if they are too many, or their names too long."""
    total, longest = 1, len(entry)
    ranges = _BRACKETS.findall(entry) if _has_ranges(entry) else []
    for inside in ranges:
        check_count(total * (inside.count(",") + 1))
        numbers = digits = 0
        for span, width in _spans(inside):
            numbers, digits = numbers + len(span), max(digits, width, len(str(span[-1])))
        check_count(total := total * numbers)
        longest += digits - len(f"[{inside}]")
    if longest > limits.NAME_BYTES:
        raise ValueError(f"{entry[:40]!r}… is longer than the {limits.NAME_BYTES} bytes that a host's name may have")
    return total


def expand_entry(entry: str) -> list[str]:
    """Returns the hosts of an entry that has been counted. Raises ValueError."""
    if entry in ("[", "]"):
        raise ValueError("its brackets do not match")
    if ":" in entry and not as_ip(entry.strip("[]")):
        raise ValueError(f"in {entry[:100]!r} the number could be a port or a count of slots; list hosts only")
    if not _has_ranges(entry):
        parse_address(entry)
        return [entry]
    parts = _BRACKETS.split(entry)
    choices = [[part] for part in parts]
    choices[1::2] = [[str(n).zfill(width) for span, width in _spans(inside) for n in span] for inside in parts[1::2]]
    parse_address("".join(choice[-1] for choice in choices))
    return list(map("".join, itertools.product(*choices)))


def _entries(text: str) -> Iterator[str]:
    return (found[0] for found in _ENTRY_OR_BRACKET.finditer(text))


def _has_ranges(entry: str) -> bool:
    """The brackets of `[::1]` hold an address."""
    return "[" in entry and ":" not in entry


def _spans(inside: str) -> Iterator[tuple[range, int]]:
    """Yields each span's numbers, and the width that its lower bound sets."""
    for text in inside.split(","):
        span = _SPAN.fullmatch(text)
        if not span or int(span[2] or span[1]) < int(span[1]):
            raise ValueError(f"[{inside[:100]}] must hold numbers and ascending ranges, as in [01-04,7]")
        yield range(int(span[1]), int(span[2] or span[1]) + 1), len(span[1])
