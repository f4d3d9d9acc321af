"""What the handlers of all gRPC calls share."""

import asyncio
import contextlib
import urllib.parse
from collections.abc import AsyncIterator, Iterator
from typing import Any, NoReturn

from tracker_proto import channel as wire
from tracker_proto import reasons
from tracker_proto.addresses import as_ip
from tracker_proto.errors import ProtocolError
from worker._common import install
from worker._common.rpc import grpc

Call = Any  # grpc.aio.ServicerContext, over bytes.

_DETAIL_BYTES = 1500  # Escaping triples it, and gRPC drops a status at random above 8 KiB.
_STUCK_SECONDS = 1.0


async def read(call: Call) -> bytes:
    data = await call.read()
    if not isinstance(data, bytes):
        raise ProtocolError("the call ended before its request")
    return data


async def read_rest(call: Call) -> AsyncIterator[bytes]:
    """Until the caller has no more to send, or has gone."""
    with contextlib.suppress(grpc.aio.BaseError):
        while isinstance(data := await call.read(), bytes):
            yield data


async def end(call: Call, code: grpc.StatusCode, detail: str, refusal: str = "") -> NoReturn:
    short = detail.encode(errors="replace")[:_DETAIL_BYTES].decode(errors="ignore")
    own = install.with_origin() if refusal == reasons.VERSION else install.own()
    await call.abort(code, short, ((wire.REFUSAL_KEY, refusal), (wire.INSTALL_KEY, own.encode())) if refusal else ())
    raise AssertionError("abort() always raises")


@contextlib.contextmanager
def callers_fault() -> Iterator[None]:
    """Around a check of what a caller sent. Any other ValueError is a bug of ours."""
    try:
        yield
    except ValueError as error:
        raise ProtocolError(str(error)) from None


def origin_of(call: Call) -> str:
    """From `ipv4:10.0.0.1:5000` or `ipv6:%5B::1%5D:5000`."""
    host = urllib.parse.unquote(call.peer()).partition(":")[2].rpartition(":")[0].strip("[]")
    return str(as_ip(host) or host) if ":" in host else host


class TransferLimit:
    """Bounds how many large transfers are in memory at once."""

    def __init__(self, count: int) -> None:
        self._free = asyncio.Semaphore(count)

    @contextlib.asynccontextmanager
    async def take(self) -> AsyncIterator[None]:
        """A transfer that is stuck gives up its slot, so that a few frozen peers cannot hold up the rest."""
        await self._free.acquire()
        held = True

        def release() -> None:
            nonlocal held
            if held:
                held = False
                self._free.release()

        overdue = asyncio.get_running_loop().call_later(_STUCK_SECONDS, release)
        try:
            yield
        finally:
            overdue.cancel()
            release()
