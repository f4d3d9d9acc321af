"""The address file: addresses, then optional `key=value` lines. docs/reference.md describes the format."""

import re
from dataclasses import dataclass, field

from tracker_proto.addresses import Address, parse_addresses

_KEYS = ("instance", "job", "token", "state")
_TRAILING_COMMENT = re.compile(r"\s#.*")


@dataclass(frozen=True)
class AddressFile:
    addresses: tuple[Address, ...]
    instance: str = ""
    job: str = ""
    token: str = field(default="", repr=False)
    state: str = ""

    @property
    def has_ended(self) -> bool:
        return self.state in ("finished", "failed")

    def __str__(self) -> str:
        settings = [f"{key}={getattr(self, key)}" for key in _KEYS if getattr(self, key)]
        return "".join(f"{line}\n" for line in (*self.addresses, *settings))


def parse(text: str) -> AddressFile:
    addresses: list[Address] = []
    values: dict[str, str] = {}
    for line in text.splitlines():
        head = line.partition("#")[0]
        if "=" not in head:
            addresses += parse_addresses(head)
            continue
        key, _, value = _TRAILING_COMMENT.sub("", line).partition("=")
        key, value = key.strip().lower(), value.strip()
        if key in _KEYS:
            values[key] = value.lower() if key in ("instance", "state") else value
    return AddressFile(tuple(dict.fromkeys(addresses)), **values)
