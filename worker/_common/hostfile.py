"""Host files: `gpu1 slots=8` for Open MPI and DeepSpeed, a line for each slot for PBS and LSF, or LSF's `gpu1 8`."""

import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tracker_proto import limits
from worker._common import hostlist
from worker._common.files import read_text

_WORD = re.compile(rf"{hostlist.ENTRY}|[\[\]]")
_ONLY_A_NAME = re.compile(r"[a-zA-Z][\w.-]*\n?")
# A run of spaces is tried only from its start. Otherwise the time would grow with the square of its length.
_SPACED_EQUALS = re.compile(r"(?:(?<![ \t])[ \t]+)?=[ \t]*")
_HOST_AND_NUMBER = re.compile(r"[^:]+:\d+")
_SLOTS = ("slots", "slot", "cpu", "count")
_USER = re.compile(r"user[-_]?name")
_IGNORED = re.compile(
    r"max[-_]?(slots|cpu|count)|(slots|cpu|count)[-_]max|boards|sockets([-_]per[-_]board)?|cores([-_]per[-_]socket)?"
)


class Host(NamedTuple):
    name: str
    slots: int
    login: str
    """What ssh is given: the name, with any `user@` before it."""
    port: int = 0
    """Of its sshd, if the file gives one."""


@dataclass(slots=True)
class _Entry:
    """A word that names hosts, such as `me@gpu[1-4]`, with the line on which it first appears."""

    word: str
    line: int
    slots: int = 1
    port: int = 0


def read(path: str) -> list[Host]:
    """Raises ValueError."""
    try:
        text = read_text(path)
    except ValueError as error:
        raise ValueError(f"{path} cannot be read: {error}") from None
    return parse(text)


def parse(text: str) -> list[Host]:
    """Returns the hosts in the order in which they first appear. A host that appears again adds its slots."""
    hosts: dict[str, Host] = {}
    for entry in _counted_entries(text):
        user, at, listed = entry.word.rpartition("@")
        try:
            names = hostlist.expand_entry(listed)
        except ValueError as error:
            raise ValueError(f"line {entry.line}: {error}") from None
        for name in names:
            if earlier := hosts.get(name.lower()):
                hosts[name.lower()] = earlier._replace(slots=earlier.slots + entry.slots)
            else:
                hosts[name.lower()] = Host(name, entry.slots, user + at + name, entry.port)
    if not hosts:
        raise ValueError("it lists no host")
    return list(hosts.values())


def _counted_entries(text: str) -> list[_Entry]:
    """Checks the file's size in hosts, and expands nothing. An entry that is repeated, as by PBS, counts once."""
    entries: dict[str, _Entry] = {}
    total = 0
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        try:
            for entry in _parse_line(line, number):
                if earlier := entries.get(entry.word):
                    earlier.slots += entry.slots
                else:
                    hostlist.check_count(total := total + _count(entry.word))
                    entries[entry.word] = entry
        except ValueError as error:
            raise ValueError(f"line {number}: {error}") from None
    return list(entries.values())


def _count(word: str) -> int:
    user, _, listed = word.rpartition("@")
    if user:
        limits.check_name("the user", user)
    return hostlist.count_entry(listed)


def _parse_line(line: str, number: int) -> Iterator[_Entry]:
    if _ONLY_A_NAME.fullmatch(line):  # For speed: PBS writes such a line for every slot.
        yield _Entry(line.rstrip(), number)
        return
    latest = None
    line = line.partition("#")[0]
    for found in _WORD.finditer(_SPACED_EQUALS.sub("=", line) if "=" in line else line):
        word = found[0].strip("\"'")
        key, equals, value = ("slots", "=", word) if word.isdecimal() else word.partition("=")
        if not equals:
            if _HOST_AND_NUMBER.fullmatch(word):
                raise ValueError(f"in {word[:100]!r} the number could be a port or a count; write HOST slots=N")
            if latest:
                yield latest
            latest = _Entry(word, number)
        elif not (latest and _apply(latest, key.lower(), value.strip("\"'"))):
            raise ValueError(f"{word[:100]!r} is not understood; write HOST or HOST slots=N")
    if latest:
        yield latest


def _apply(entry: _Entry, key: str, value: str) -> bool:
    """Returns whether Open MPI has such a key."""
    if key in _SLOTS:
        entry.slots = _number("slots", value, limits.WORLD_SIZE)
    elif key == "port":
        entry.port = _number("port", value, 65535)
    elif _USER.fullmatch(key) and value:
        entry.word = f"{value}@{entry.word.rpartition('@')[2]}"
    else:
        return bool(_IGNORED.fullmatch(key))
    return True


def _number(name: str, text: str, most: int) -> int:
    if not (text.isdecimal() and len(text) < 10 and 0 < int(text) <= most):
        raise ValueError(f"{name} must be a number above 0 and at most {most:,}, not {text[:100]!r}")
    return int(text)
