"""What Linux tells of TCP sockets: who owns one, and the bytes that they have carried, which /proc/PID/io omits."""

import contextlib
import os
import socket
import struct
from collections.abc import Iterable, Iterator

# From sock_diag(7), and `struct tcp_info` in linux/tcp.h.
_SOCK_DIAG, _BY_FAMILY, _DUMP_REQUEST, _INFO = 4, 20, 0x301, 2
_CARRYING = sum(1 << state for state in (1, 4, 5, 8, 9, 11))  # Established, or closed in one direction only.
_HEADER, _REQUEST, _ATTRIBUTE = struct.Struct("=IHHII"), struct.Struct("=BBBxI48x"), struct.Struct("=HH")
_INODE, _ACKED_AND_RECEIVED = struct.Struct("=68xI"), struct.Struct("=120xQQ")
_ONE_REQUEST, _LISTENER, _OWNER = 1, struct.Struct("!BB6xH2x16s20x8s"), struct.Struct("=64xI")
_ANSWER_SECONDS = 0.5
_UNTOLD = (AttributeError, OSError, struct.error)  # Only Linux has `socket.AF_NETLINK`.


def sockets_of(pids: Iterable[int]) -> set[int]:
    """The inodes of their sockets, of any kind."""
    inodes = set()
    for pid in pids:
        with contextlib.suppress(OSError):
            for name in os.listdir(f"/proc/{pid}/fd"):
                with contextlib.suppress(OSError):
                    if (target := os.readlink(f"/proc/{pid}/fd/{name}")).startswith("socket:["):
                        inodes.add(int(target[8:-1]))
    return inodes


def bytes_by_socket() -> dict[int, int]:
    """For every connection of this network namespace, by inode. Empty where the system does not say."""
    carried: dict[int, int] = {}
    for family in (socket.AF_INET, socket.AF_INET6):
        request = _REQUEST.pack(family, socket.IPPROTO_TCP, 1 << _INFO - 1, _CARRYING)
        with contextlib.suppress(*_UNTOLD):
            carried.update(map(_read_connection, _ask_kernel(_DUMP_REQUEST, request)))
    return carried


def owner_of_port(packed_ip: bytes, port: int) -> int | None:
    """The user who listens at this address of this machine. None where the system does not say."""
    family, no_cookie = socket.AF_INET if len(packed_ip) == 4 else socket.AF_INET6, b"\xff" * 8
    request = _LISTENER.pack(family, socket.IPPROTO_TCP, port, packed_ip, no_cookie)
    with contextlib.suppress(*_UNTOLD):
        for listener in _ask_kernel(_ONE_REQUEST, request):
            return int(_OWNER.unpack_from(listener)[0])
    return None


def _ask_kernel(flags: int, request: bytes) -> Iterator[bytes]:
    """Yields a message for each socket that the request matches."""
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _SOCK_DIAG) as kernel:
        kernel.settimeout(_ANSWER_SECONDS)
        kernel.send(_HEADER.pack(_HEADER.size + len(request), _BY_FAMILY, flags, 0, 0) + request)
        while data := kernel.recv(1 << 16):
            start = 0
            while start < len(data):
                size, kind = _HEADER.unpack_from(data, start)[:2]
                if kind != _BY_FAMILY:  # The end of the dump, or an error.
                    return
                yield data[start + _HEADER.size : start + size]
                start += size + -size % 4


def _read_connection(message: bytes) -> tuple[int, int]:
    (inode,), start = _INODE.unpack_from(message), _INODE.size
    while start < len(message):
        size, kind = _ATTRIBUTE.unpack_from(message, start)
        if kind == _INFO:
            return inode, sum(_ACKED_AND_RECEIVED.unpack_from(message, start + _ATTRIBUTE.size))
        start += size + -size % 4
    return inode, 0
