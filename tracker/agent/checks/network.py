"""Both ends of a dial between two launchers.

The caller sends the first half of the listener's secret, and gets the second. It then sends more bytes than fit any
packet, and gets as many back. Only the job's launchers know the secret, and anyone else is sent nothing.
"""

import asyncio
import contextlib
import errno
import hmac
import os
import socket
import struct
import time
from collections.abc import Collection
from typing import TypeAlias, cast

from tracker.tasks import in_thread
from tracker_proto import limits
from tracker_proto.addresses import as_ip, is_loopback
from tracker_proto.v1.preflight_pb2 import Dialled

Outcome: TypeAlias = "Dialled.Outcome.ValueType"

_HALF = 16
_LARGE = 72 * limits.KIB  # IP over InfiniBand has packets of up to 64 KiB.
_ROUND_TRIPS_FOR_LARGE = 10
_CALL_SECONDS = 5.0
_ADDRESSES_OF_A_NAME = 4
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)
_OUTCOME_OF_ERROR = {
    **dict.fromkeys((errno.ECONNREFUSED, errno.EPERM, errno.EACCES), Dialled.REFUSED),
    **dict.fromkeys((errno.ENETUNREACH, errno.EHOSTUNREACH, errno.EAFNOSUPPORT), Dialled.NO_ROUTE),
}


class DialListener:
    """It answers until it is closed, and leaves nothing behind that could keep a rank from binding its port."""

    def __init__(self, secret: bytes) -> None:
        self.secret = secret
        self.calls: dict[_IncomingCall, None] = {}
        """Oldest first."""
        self.is_closed = False
        self._server: asyncio.Server | None = None

    async def open(self, address: str, port: int = 0) -> int:
        """An empty address stands for all. Returns the port, or raises OSError."""
        is_dual = not address and socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if is_dual or ":" in address else socket.AF_INET
        listening = socket.create_server((address, port), family=family, dualstack_ipv6=is_dual)
        listening.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
        port = int(listening.getsockname()[1])
        self._server = await asyncio.get_running_loop().create_server(
            lambda: _IncomingCall(self), sock=listening, start_serving=False
        )
        await self._server.start_serving()
        return port

    def close(self) -> None:
        self.is_closed = True
        if self._server:
            self._server.close()
        for call in list(self.calls):
            call.hang_up()


class _IncomingCall(asyncio.Protocol):
    def __init__(self, listener: DialListener) -> None:
        self._listener = listener
        self._greeting = b""
        self._received = 0
        self._is_known = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._deadline = asyncio.get_running_loop().call_later(_CALL_SECONDS, self.hang_up)
        calls = self._listener.calls
        calls[self] = None
        if self._listener.is_closed:
            self.hang_up()
        elif len(calls) > limits.CHECK_CALLS:  # Strays that say nothing must not keep a launcher out.
            next(call for call in calls if not call._is_known).hang_up()

    def data_received(self, data: bytes) -> None:
        self._received += len(data)
        if not self._is_known:
            self._greeting += data
            self._is_known = hmac.compare_digest(self._greeting, self._listener.secret[:_HALF])
            if self._is_known:
                self._transport.write(self._listener.secret[_HALF:])
        if (self._received >= _HALF and not self._is_known) or self._received > _HALF + _LARGE:
            self.hang_up()
        elif self._received == _HALF + _LARGE:
            self._transport.write(bytes(_LARGE))

    def connection_lost(self, error: Exception | None) -> None:
        self.hang_up()

    def hang_up(self) -> None:
        self._listener.calls.pop(self, None)
        self._deadline.cancel()
        self._transport.abort()


def make_secret() -> bytes:
    return os.urandom(2 * _HALF)


async def dial(host: str, port: int, secret: bytes, own: Collection[str], seconds: float) -> Outcome:
    """`own` has this machine's addresses. Each step gets `seconds`."""
    if not host:
        return Dialled.NO_ADDRESS
    try:
        addresses = [host] if as_ip(host) else await asyncio.wait_for(in_thread(_resolve, host), seconds)
    except asyncio.TimeoutError:
        return Dialled.UNKNOWN
    except (OSError, ValueError):
        return Dialled.UNRESOLVED
    if not (addresses := [one for one in addresses if one not in own and not is_loopback(one)]):
        return Dialled.OWN_ADDRESS
    outcomes = await asyncio.gather(*(call(address, port, secret, seconds) for address in addresses))
    return next((best for best in (Dialled.REACHED, Dialled.UNKNOWN) if best in outcomes), outcomes[0])


async def call(address: str, port: int, secret: bytes, seconds: float, is_brief: bool = False) -> Outcome:
    """A listener that takes the call and is then slow may only be busy, which says nothing of the link."""
    try:
        with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as connection:
            connection.setblocking(False)
            if not await _connect(connection, address, port, seconds):
                return Dialled.NO_ANSWER
            began = time.monotonic()
            if await asyncio.wait_for(_exchange(connection, secret[:_HALF]), seconds) != secret[_HALF:]:
                return Dialled.STRANGER
            if is_brief:
                return Dialled.REACHED
            patience = seconds + min(_ROUND_TRIPS_FOR_LARGE * (time.monotonic() - began), seconds)
            return await _send_large(connection, address, port, secret, patience)
    except asyncio.TimeoutError:
        return Dialled.UNKNOWN
    except OSError as error:
        return _OUTCOME_OF_ERROR.get(error.errno or 0, Dialled.UNKNOWN)


async def _connect(connection: socket.socket, address: str, port: int, seconds: float) -> bool:
    with contextlib.suppress(asyncio.TimeoutError):
        await asyncio.wait_for(asyncio.get_running_loop().sock_connect(connection, (address, port)), seconds)
    with contextlib.suppress(OSError):  # The kernel knows better than a timer, if this process was held up.
        return bool(connection.getpeername())
    return False


async def _send_large(connection: socket.socket, address: str, port: int, secret: bytes, seconds: float) -> Outcome:
    exchange = asyncio.ensure_future(_exchange(connection, bytes(_LARGE)))
    try:
        await asyncio.wait([exchange], timeout=seconds)
        # The large packets are to blame only if small ones, sent later, overtake them.
        is_overtaken = not exchange.done() and await call(address, port, secret, seconds, True) == Dialled.REACHED
        if exchange.done():
            return Dialled.REACHED if len(exchange.result()) == _LARGE else Dialled.UNKNOWN
        return Dialled.LARGE_LOST if is_overtaken else Dialled.UNKNOWN
    finally:
        exchange.cancel()
        await asyncio.wait([exchange])  # It must let go of the socket before that is closed.


async def _exchange(connection: socket.socket, data: bytes) -> bytes:
    """Returns as many bytes as it has sent, or fewer if the other side hangs up."""
    loop, answer = asyncio.get_running_loop(), b""
    with contextlib.suppress(OSError):
        await loop.sock_sendall(connection, data)
        while len(answer) < len(data) and (more := await loop.sock_recv(connection, len(data) - len(answer))):
            answer += more
    return answer


def _resolve(name: str) -> list[str]:
    found = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
    return [str(entry[4][0]) for entry in found[:_ADDRESSES_OF_A_NAME]]
