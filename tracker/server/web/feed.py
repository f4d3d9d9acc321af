"""One standing response for each open page, so that it hears the outcome before the tracker exits."""

import asyncio
import contextlib
import json
import time
import zlib
from collections.abc import AsyncIterator

from aiohttp import web

from tracker.core import queries
from tracker.server.auth import Auth
from tracker.server.runtime import JobRuntime
from tracker.server.web import tail, view
from tracker.server.web.logins import Logins

_SECONDS = 1.0
_LEAST_SECONDS = 0.1
_LAST_WORD_SECONDS = 0.5
_GZIP = 16 + zlib.MAX_WBITS
_MOST_PAGES, _PACKED_PAGES = 256, 32  # Packing takes the tracker's time for each page.
_STREAMS_OF_A_BROWSER = 4  # It opens six connections to a server at most, and needs some for all else.


class Feed:
    def __init__(self, auth: Auth, logins: Logins) -> None:
        self._auth = auth
        self._logins = logins
        self._runtime: JobRuntime | None = None
        self._pages: dict[asyncio.Task[object], web.Request] = {}
        self._news = asyncio.Event()
        self._is_closing = False
        self._view, self._view_until, self._view_is_final = "", 0.0, False
        self._drawing = asyncio.Lock()

    def wake(self) -> None:
        self._runtime = self._auth.runtime or self._runtime
        self._news.set()
        self._news = asyncio.Event()

    async def close(self) -> None:
        """A page that does not read holds the exit up only briefly."""
        self._is_closing = True
        self.wake()
        if self._pages:
            await asyncio.wait(list(self._pages), timeout=_LAST_WORD_SECONDS)

    async def _job(self, runtime: JobRuntime) -> str:
        """However many pages are open, they get at most a tenth of the tracker's time."""
        async with self._drawing:
            started, is_final = time.monotonic(), runtime.over
            if started >= self._view_until or is_final != self._view_is_final:
                self._view = json.dumps(await view.job_view(runtime), separators=(",", ":"))
                self._view_until, self._view_is_final = started + 10 * (time.monotonic() - started), is_final
        return self._view

    async def serve(self, request: web.Request, response: web.StreamResponse) -> None:
        if len(self._pages) >= _MOST_PAGES:
            raise web.HTTPServiceUnavailable(text=f"{_MOST_PAGES} pages are open already.\n")
        position, must_poll, page = tail.position_of(request), self._is_crowded(request), asyncio.current_task()
        assert page is not None
        self._pages[page] = request
        try:
            # aiohttp's own compression may hold a line back. This makes those of a large job a tenth as long.
            packs = "gzip" in request.headers.get("Accept-Encoding", "") and len(self._pages) <= _PACKED_PAGES
            packer = zlib.compressobj(1, wbits=_GZIP) if packs else None
            if packer:
                response.headers["Content-Encoding"] = "gzip"
            await response.prepare(request)
            async for line in self._lines(request, position, must_poll):
                await response.write(packer.compress(line) + packer.flush(zlib.Z_SYNC_FLUSH) if packer else line)
            await response.write_eof(packer.flush() if packer else b"")
        except ConnectionError:
            pass
        finally:
            del self._pages[page]

    async def _lines(self, request: web.Request, position: tail.LogPosition, must_poll: bool) -> AsyncIterator[bytes]:
        """A line of JSON every second, and at once when something happens. One that must poll gets only the first."""
        term, began = request.query.get("term"), time.monotonic()
        login = self._logins.name_cookie(request) if self._logins.is_logged_in(request) else None
        while True:
            news, is_last, runtime = self._news, self._is_closing, self._current()
            head: dict[str, object] = {"login": login, "must_poll": must_poll, "after": time.monotonic() - began}
            job = await self._job(runtime) if runtime else "null"
            if login and not self._logins.is_logged_in(request):
                yield b'{"is_logged_out":true}\n'
                return
            if runtime:
                log = tail.since(runtime.relay.history, position if term == runtime.term else position.at(0))
                position, term = position.at(log["end"]), runtime.term
                head |= {"instance": runtime.identity.instance, "log": {**log, "term": term}}
            if runtime or not is_last:
                yield f'{json.dumps(head)[:-1]},"job":{job}}}\n'.encode()
            if is_last or must_poll:
                return
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(news.wait(), _SECONDS)
            await asyncio.sleep(0 if self._is_closing else _LEAST_SECONDS)

    def _is_crowded(self, request: web.Request) -> bool:
        """Whether its browser's other tabs have all the streams that it can spare."""
        browser = request.query.get("browser")
        others = [other for other in self._pages.values() if other.transport and other.query.get("browser") == browser]
        return bool(browser) and len(others) >= _STREAMS_OF_A_BROWSER

    def _current(self) -> JobRuntime | None:
        """One whose term is over counts only if the job ended in it."""
        last = self._runtime
        return self._auth.runtime or (last if last and queries.ending(last.job) else None)
