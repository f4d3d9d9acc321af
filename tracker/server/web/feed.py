"""One standing response for each open page, so that it hears the outcome before the tracker exits."""

import asyncio
import contextlib
import json
import re
import time

from aiohttp import web

from tracker.core import queries
from tracker.server.auth import Auth
from tracker.server.runtime import JobRuntime
from tracker.server.web import view

_SECONDS = 1.0
_LEAST_SECONDS = 0.1
_LAST_WORD_SECONDS = 0.5
_MOST_PAGES = 256
_SPAN = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9}))?")


class Feed:
    def __init__(self, auth: Auth) -> None:
        self._auth = auth
        self._runtime: JobRuntime | None = None
        self._pages: set[asyncio.Task[object]] = set()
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
            await asyncio.wait(self._pages, timeout=_LAST_WORD_SECONDS)

    async def job(self, runtime: JobRuntime) -> str:
        """However many pages are open, they get at most a tenth of the tracker's time."""
        async with self._drawing:
            started, is_final = time.monotonic(), runtime.over
            if started >= self._view_until or is_final != self._view_is_final:
                self._view = json.dumps(await view.job_view(runtime), separators=(",", ":"))
                self._view_until, self._view_is_final = started + 10 * (time.monotonic() - started), is_final
        return self._view

    async def serve(self, request: web.Request, response: web.StreamResponse, has_login: bool) -> None:
        if len(self._pages) >= _MOST_PAGES:
            raise web.HTTPServiceUnavailable(text=f"{_MOST_PAGES} pages are open already.\n")
        after, picked, wanted = positions(request)
        term = request.query.get("term")
        page = asyncio.current_task()
        assert page is not None
        self._pages.add(page)
        try:
            await response.prepare(request)
            while True:
                news, is_last, runtime = self._news, self._is_closing, self._current()
                head: dict[str, object] = {"has_login": has_login}
                job = await self.job(runtime) if runtime else "null"
                if runtime:
                    if term != runtime.term:
                        after, picked, term = 0, 0, runtime.term
                    log = view.log_view(runtime.relay.history, after, picked, wanted)
                    after = picked = log["end"]
                    head |= {"instance": runtime.identity.instance, "log": {**log, "term": term}}
                if runtime or not is_last:
                    await response.write(f'{json.dumps(head)[:-1]},"job":{job}}}\n'.encode())
                if is_last:
                    return
                with contextlib.suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(news.wait(), _SECONDS)
                await asyncio.sleep(0 if self._is_closing else _LEAST_SECONDS)
        except ConnectionError:
            pass
        finally:
            self._pages.discard(page)

    def _current(self) -> JobRuntime | None:
        """One whose term is over counts only if the job ended in it."""
        last = self._runtime
        return self._auth.runtime or (last if last and queries.ending(last.job) else None)


def positions(request: web.Request) -> tuple[int, int, list[range]]:
    """Where the reader is in the log, for all ranks and for those that it wants; and which those are."""
    words = request.query.get("ranks", "").replace(",", " ").split()
    spans = [span for word in words[:256] if (span := _SPAN.fullmatch(word))]
    after = request.query.get("after", "0")
    picked = request.query.get("picked", after)
    if len(spans) < len(words) or not all(re.fullmatch("[0-9]{1,18}", text) for text in (after, picked)):
        raise web.HTTPBadRequest(text="Give ranks as numbers or ranges, as in 0-7, 12")
    return int(after), int(picked), [range(int(span[1]), int(span[2] or span[1]) + 1) for span in spans]
