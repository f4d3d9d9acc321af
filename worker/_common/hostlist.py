"""Slurm's host lists: `n[08-10,12],r[1-2]n[1-2]-ib,login`. A plain list of hosts is one too."""

import itertools
import math
import re

from tracker_proto import limits
from tracker_proto.addresses import as_ip, parse_address

_ENTRY = re.compile(r"(?:[^\[\],;\s]|\[[^\[\]]*\])+|[\[\]]")
_BRACKETS = re.compile(r"\[([^\[\]]*)\]")
_SPAN = re.compile(r"\s*([0-9]{1,18})\s*(?:-\s*([0-9]{1,18})\s*)?")


def expand(text: str) -> list[str]:
    """Raises ValueError for a malformed, empty or oversized list."""
    hosts: list[str] = []
    for entry in _ENTRY.findall(text):
        hosts += _expand_entry(entry, room=limits.HOST_LIST - len(hosts))
    if not hosts:
        raise ValueError(f"{text[:100]!r} lists no host")
    return hosts


def _expand_entry(entry: str, room: int) -> list[str]:
    if entry in "[]":
        raise ValueError("its brackets do not match")
    if ":" in entry and not as_ip(entry.strip("[]")):
        raise ValueError(f"in {entry[:100]!r} the number could be a port or a count of slots; list hosts only")
    parts = [entry] if ":" in entry else _BRACKETS.split(entry)
    brackets = [_spans(inside) for inside in parts[1::2]]
    if math.prod(sum(len(numbers) for numbers, _ in spans) for spans in brackets) > room:
        raise ValueError(f"it expands to more than {limits.HOST_LIST:,} hosts")
    choices = [[part] for part in parts]
    choices[1::2] = [[str(n).zfill(width) for numbers, width in spans for n in numbers] for spans in brackets]
    parse_address("".join(choice[-1] for choice in choices))
    return ["".join(pieces) for pieces in itertools.product(*choices)]


def _spans(inside: str) -> list[tuple[range, int]]:
    """Each span's numbers, and the width that its lower bound sets."""
    spans = []
    for text in inside.split(","):
        span = _SPAN.fullmatch(text)
        if not span or int(span[2] or span[1]) < int(span[1]):
            raise ValueError(f"[{inside[:100]}] must hold numbers and ascending ranges, as in [01-04,7]")
        spans.append((range(int(span[1]), int(span[2] or span[1]) + 1), len(span[1])))
    return spans
