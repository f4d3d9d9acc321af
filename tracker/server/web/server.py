"""Routes, and who may use them."""

import base64
import hashlib
import json
import logging
from collections.abc import Callable
from importlib import resources

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_LATEST

from tracker.config import Config
from tracker.core import queries
from tracker.core.model.notices import Notice, Refused, RoundOver
from tracker.records.html import STYLE as _SHARED_STYLE
from tracker.server import listen, tls
from tracker.server.auth import Auth, bearer
from tracker.server.runtime import JobRuntime
from tracker.server.web.feed import Feed
from tracker.server.web.logins import Logins
from tracker.server.web.metrics import Metrics
from tracker.status_json import as_json, worker_as_json
from tracker.tasks import paced
from tracker_proto import limits
from tracker_proto.addresses import Address

_OPEN_PATHS = ("/healthz", "/login", "/logout")


def _read(*names: str) -> str:
    return "".join(resources.files(__package__).joinpath(name).read_text("utf-8") for name in names)


_PAGE, _LOGIN = _read("page.html"), _read("login.html")
_STYLE, _SCRIPT = _SHARED_STYLE + _read("page.css"), _read("job.js", "log.js", "tracker.js")


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


_HEADERS = {
    "Content-Security-Policy": f"default-src 'none'; style-src {_digest(_STYLE)}; script-src {_digest(_SCRIPT)}; "
    "connect-src 'self'; img-src data:; form-action 'self'; frame-ancestors 'none'; base-uri 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class WebServer:
    def __init__(self, config: Config, auth: Auth) -> None:
        self._options = config.options
        self._auth = auth
        self._metrics = Metrics(auth)
        self._logins = Logins(auth)
        self._feed = Feed(auth, self._logins)
        app = web.Application(middlewares=[self._guard], client_max_size=16 * limits.KIB)
        app.add_routes(
            [
                web.get("/healthz", _plain(lambda: web.Response(text="ok\n"))),
                web.get("/login", _plain(lambda: _html(_LOGIN))),
                web.post("/login", self._log_in),
                web.get("/", _plain(lambda: _html(_PAGE))),
                web.get("/api/status", self._status),
                web.get("/metrics", self._render_metrics),
                web.get("/page/stream", self._stream),
                web.post("/logout", self._log_out),
            ]
        )
        unheard = logging.Logger("tracker.web", logging.CRITICAL)  # aiohttp logs a traceback for each stray request.
        self._runner = web.AppRunner(app, access_log=None, logger=unheard, shutdown_timeout=0.2)

    async def open(self, host: str) -> str:
        """Returns the page's URL."""
        listener = listen.bind_plain(self._options.host, self._options.http_port or 0, "--http-port")
        port, secured = listener.getsockname()[1], tls.context(self._options)
        self._logins.port = port
        await self._runner.setup()
        await web.SockSite(self._runner, listener, ssl_context=secured).start()
        return f"{'https' if secured else 'http'}://{Address(host, port)}/"

    async def close(self) -> None:
        await self._feed.close()
        await self._runner.cleanup()

    def notice(self, notice: Notice) -> None:
        self._metrics.notice(notice)
        if not isinstance(notice, RoundOver | Refused):
            self._feed.wake()

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        token = bearer(request.headers.get("Authorization", ""))
        if request.path in _OPEN_PATHS or self._logins.is_logged_in(request) or self._auth.may_read(token):
            response = await handler(request)
        elif request.path == "/":
            response = _html(_LOGIN, 401)
        else:
            response = web.Response(status=401, text="Send what `tracker token` prints as `Authorization: Bearer …`.\n")
        if response.status == 401:
            response.headers["WWW-Authenticate"] = "Bearer"
        response.headers.update(_HEADERS)
        return response

    async def _log_in(self, request: web.Request) -> web.Response:
        if not self._auth.may_read(str((await request.post()).get("token", ""))):
            return _html(_LOGIN.replace('role="alert" hidden', 'role="alert"'), 401)
        response = web.Response(status=303, headers={"Location": "./"})
        self._logins.log_in(request, response)
        return response

    async def _log_out(self, request: web.Request) -> web.Response:
        response = web.Response(status=303, headers={"Location": "./"})
        await self._logins.log_out(request, response)
        self._feed.wake()
        return response

    def _runtime(self) -> JobRuntime:
        if self._auth.runtime is None:
            raise web.HTTPServiceUnavailable(text="This tracker stands by; ask the leader.\n")
        return self._auth.runtime

    async def _render_metrics(self, request: web.Request) -> web.Response:
        return web.Response(body=await self._metrics.render(), headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def _status(self, request: web.Request) -> web.StreamResponse:
        """In pieces, since a million workers make a hundred megabytes."""
        runtime, response = self._runtime(), _stream("application/json")
        head = as_json(runtime.summary())
        del head["workers"]
        await response.prepare(request)
        await response.write(f'{json.dumps(head)[:-1]}, "workers": ['.encode())
        comma = ""
        async for block in paced(queries.blocks(runtime.job)):
            workers = json.dumps([worker_as_json(*worker) for worker in block.workers(block.states)])
            await response.write(f"{comma}{workers[1:-1]}".encode())
            comma = ", "
        await response.write(b"]}")
        return response

    async def _stream(self, request: web.Request) -> web.StreamResponse:
        response = _stream("application/x-ndjson")
        await self._feed.serve(request, response)
        return response


def _stream(kind: str) -> web.StreamResponse:
    return web.StreamResponse(headers={**_HEADERS, "Content-Type": kind, "X-Accel-Buffering": "no"})


def _plain(respond: Callable[[], web.Response]) -> Handler:
    """For a route that needs nothing from the request."""

    async def handler(request: web.Request) -> web.Response:
        return respond()

    return handler


def _html(page: str, status: int = 200) -> web.Response:
    styled = page.replace("<style></style>", f"<style>{_STYLE}</style>")
    text = styled.replace("<script></script>", f"<script>{_SCRIPT}</script>")
    return web.Response(text=text, status=status, content_type="text/html")
