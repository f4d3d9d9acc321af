"""Bounds how many large transfers are in memory at once."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

_STUCK_SECONDS = 1.0


class TransferLimit:
    def __init__(self, count: int) -> None:
        self._free = asyncio.Semaphore(count)

    @asynccontextmanager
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
