"""The probe's connection to the launcher.

Each message is one line of JSON. Any other line is faulthandler's. The launcher sends single bytes.
"""

from __future__ import annotations

import _json
import _socket
import os
import select
from os import fstat  # By name, because a script's tests may replace it in `os`.
from time import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

GLANCES = 128
"""A request of this byte plus N asks for N glances a second."""
PROFILING = 127
"""The number of glances a second that asks for whole stacks too."""
SAMPLE, LOOK, LOOK_FOR_BLAME = b".", b"?", b"!"
"""The other requests. A look reads more than a sample does, at more cost."""
LOCALS = b"$"
"""It asks for a look with the variables."""
ATTACH = b"@"
"""It asks for a debugger's session. Without --debug, it is a mere look."""
_CONNECT_SECONDS = 1.0
_MOST_DESCRIPTORS = 8192  # The kernel's table grows to the highest number in use, and each fork copies it.
_NO_SIGPIPE = getattr(_socket, "MSG_NOSIGNAL", 0)
_INFINITY = float("inf")


class _Socket(_socket.socket):
    __del__ = _socket.socket.detach  # By then its number may be the script's, so it must not be closed.


class Channel:
    def __init__(self, path: str) -> None:
        """Raises OSError. The descriptor takes a high number, which `open` gives out last."""
        first = _socket.socket(_socket.AF_UNIX)
        try:
            first.settimeout(_CONNECT_SECONDS)
            first.connect(path)
            self.descriptor = os.dup2(first.fileno(), _highest_free_descriptor(), inheritable=False)
        finally:
            first.close()
        self._socket = _Socket(fileno=self.descriptor)
        self._socket.settimeout(None)
        self._identity = _identity_of(self.descriptor)
        self._poll = select.poll()
        self._poll.register(self.descriptor, select.POLLIN)

    @property
    def is_ours(self) -> bool:
        """A script may close every descriptor, and then use this number for a file of its own."""
        return _identity_of(self.descriptor) == self._identity

    def receive(self, seconds: float | None) -> bytes | None:
        """Returns nothing if the time runs out, and None once the connection is gone.

        The time also runs out if the script has closed the descriptor and reused its number. Only `is_ours` tells that.
        """
        if not self._poll.poll(None if seconds is None else 1000 * seconds):
            return b""
        try:
            return (self._socket.recv(4096) or None) if self.is_ours else None
        except OSError:
            return None

    def send(self, message: dict[str, Any], may_wait: bool = True) -> None:
        """A lost connection shows in `receive` or `is_ours`, and not here."""
        line = f"\n{as_json({**message, 'sent_at': time()})}\n".encode()
        try:
            if self.is_ours:
                self._socket.sendall(line, _NO_SIGPIPE | (0 if may_wait else _socket.MSG_DONTWAIT))
        except OSError:
            pass

    def stop_receiving(self) -> None:
        self._socket.shutdown(_socket.SHUT_RD)

    def close(self) -> None:
        if self.is_ours:
            self._socket.close()


def as_json(value: Any) -> str:
    """Whatever JSON cannot hold, such as infinity, becomes null."""
    if isinstance(value, str):
        return _json.encode_basestring_ascii(value)
    if isinstance(value, dict):
        return "{" + ",".join([f"{as_json(str(key))}:{as_json(item)}" for key, item in value.items()]) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(as_json, value)) + "]"
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, int | float) and -_INFINITY < value < _INFINITY:
        return int.__repr__(value) if isinstance(value, int) else float.__repr__(value)
    return "null"


def _highest_free_descriptor() -> int:
    limit = os.sysconf("SC_OPEN_MAX")
    limit = limit if 0 < limit < _MOST_DESCRIPTORS else _MOST_DESCRIPTORS
    return next(number for number in reversed(range(limit)) if _identity_of(number) is None)


def _identity_of(descriptor: int) -> tuple[int, int] | None:
    try:
        status = fstat(descriptor)
    except OSError:
        return None
    return status.st_dev, status.st_ino
