"""Addresses as people write them: `host`, `host:port`, `[::1]:port`, and lists of those."""

import ipaddress
import re
from typing import NamedTuple

from tracker_proto import limits

DEFAULT_PORT = 29600

_HOST_AND_PORT = re.compile(r"(?:\[(?P<bracketed>[^\]]+)\]|(?P<plain>[^:]+))(?::(?P<port>.*))?")
_NAME = re.compile(r"(?:[\w-]{1,63}\.)*[\w-]{1,63}\.?", re.ASCII)
_ONLY_DIGITS_AND_DOTS = re.compile(r"[\d.]+")
_SEPARATORS = re.compile(r"[,;\s]+")
# A run of spaces is tried only from its start. Otherwise the time would grow with the square of its length.
_SPACED_COLON = re.compile(r"(?<![ \t])[ \t]+:[ \t]*(?=\d)|(?<!:):[ \t]+(?=\d)")


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def as_ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    """The address that `host` spells, with IPv4-mapped ones unwrapped. None for a name."""
    if ":" not in host and not host[:1].isdigit():  # Being refused by `ipaddress` takes twenty times as long.
        return None
    try:
        ip = ipaddress.ip_address(host)
    except ValueError:
        return None
    return getattr(ip, "ipv4_mapped", None) or ip


def is_loopback(host: str) -> bool:
    ip = as_ip(host)
    return ip.is_loopback if ip else host == "localhost"


def short_name(host: str) -> str:
    """Without its domain, for telling whether two names may be one machine's."""
    return host if as_ip(host) else host.lower().partition(".")[0]


def split_list(text: str) -> list[str]:
    """Raises ValueError if the list is longer than any list of hosts may be."""
    pieces = _SEPARATORS.split(_SPACED_COLON.sub(":", text), maxsplit=limits.HOST_LIST + 1)
    if len(entries := list(filter(None, pieces))) > limits.HOST_LIST:
        raise ValueError(f"it lists more than {limits.HOST_LIST:,} entries")
    return entries


def parse_address(text: str, default_port: int = DEFAULT_PORT) -> Address:
    """Raises ValueError, with the fix, for anything but `host[:port]`."""
    text = text.strip()
    if "://" in text:
        raise ValueError(f"{text[:100]!r} is a URL; write just HOST:PORT")
    if text.count(":") > 1 and as_ip(text):
        return Address(text.lower(), default_port)
    match = _HOST_AND_PORT.fullmatch(text)
    host = (match["bracketed"] or match["plain"]) if match else ""
    is_name = len(host) <= limits.NAME_BYTES and _NAME.fullmatch(host) and not _ONLY_DIGITS_AND_DOTS.fullmatch(host)
    if match is None or not (is_name or as_ip(host)):
        raise ValueError(f"{text[:100]!r} is not an address; write HOST, HOST:PORT or [IPV6]:PORT")
    port = match["port"]
    if port is None:
        return Address(host.lower(), default_port)
    if not (port.isascii() and port.isdigit() and len(port) <= 5 and 1 <= int(port) <= 65535):
        raise ValueError(f"{text[:100]!r} has a bad port; write HOST:PORT with a port from 1 to 65535")
    return Address(host.lower(), int(port))


def parse_addresses(text: str, default_port: int = DEFAULT_PORT) -> list[Address]:
    """The distinct addresses of a list, in order."""
    return list(dict.fromkeys(parse_address(entry, default_port) for entry in split_list(text)))
