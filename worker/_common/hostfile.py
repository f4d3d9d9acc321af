"""Host files: `gpu1 slots=8` for Open MPI and DeepSpeed, a line for each slot for PBS and LSF, or LSF's `gpu1 8`."""

import os
import re
from typing import NamedTuple

from tracker_proto import limits
from worker._common import hostlist

_COMMENT = re.compile(r"#.*")
_WORD = re.compile(r"(?:[^\[\],;\s]|\[[^\[\]]*\])+|\S")
_SEPARATORS = (",", ";")
_SPACED_EQUALS = re.compile(r"[ \t]*=[ \t]*")
_SLOTS = ("slots", "slot", "cpu", "count")


class Host(NamedTuple):
    name: str
    slots: int
    login: str
    """For ssh: the name, after any user."""


def read(path: str) -> list[Host]:
    """Raises ValueError."""
    try:
        with open(os.path.expanduser(path), encoding="utf-8-sig") as file:
            text = file.read(limits.ADDRESS_FILE_BYTES + 1)
    except OSError as error:
        raise ValueError(f"{path} cannot be read ({error.strerror})") from None
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8; save it as UTF-8") from None
    if len(text) > limits.ADDRESS_FILE_BYTES:
        raise ValueError(f"{path} is over 16 MiB; is this the right file?")
    return parse(text)


def parse(text: str) -> list[Host]:
    """In the order in which they first appear. A host that appears again adds its slots."""
    hosts: dict[str, Host] = {}
    for number, line in enumerate(text.splitlines(), 1):
        try:
            for host in _parse_line(_SPACED_EQUALS.sub("=", _COMMENT.sub("", line))):
                earlier = hosts.get(host.name.lower(), host._replace(slots=0))
                hosts[host.name.lower()] = earlier._replace(slots=earlier.slots + host.slots)
        except ValueError as error:
            raise ValueError(f"line {number}: {error}") from None
        if len(hosts) > limits.HOST_LIST:
            raise ValueError(f"it lists more than {limits.HOST_LIST:,} hosts")
    if not hosts:
        raise ValueError("it lists no host")
    return list(hosts.values())


def _parse_line(line: str) -> list[Host]:
    hosts: list[Host] = []
    latest: list[Host] = []
    for word in (word.strip("\"'") for word in _WORD.findall(line) if word not in _SEPARATORS):
        key, equals, value = ("slots", "=", word) if word.isdecimal() else word.lower().partition("=")
        if not equals:
            if re.fullmatch(r"[^:]+:\d+", word):
                raise ValueError(f"in {word[:100]!r} the number could be a port or a count; write HOST slots=N")
            user, at, names = word.rpartition("@")
            hosts += latest
            latest = [Host(name, 1, f"{user}{at}{name}") for name in hostlist.expand(names)]
        elif not latest or not re.fullmatch(r"slots?|cpu|count|max[-_]?slots", key):
            raise ValueError(f"{word[:100]!r} is not understood; write HOST or HOST slots=N")
        elif key in _SLOTS:
            if not (value.isdecimal() and int(value[:9]) > 0):
                raise ValueError(f"slots must be a number above 0, not {value[:100]!r}")
            latest = [host._replace(slots=int(value[:9])) for host in latest]
    return hosts + latest
