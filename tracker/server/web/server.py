"""Routes, and who may use them."""

import base64
import hashlib
import hmac
import json
import logging
import secrets
import time
from collections.abc import Callable
from importlib import resources

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_LATEST

from tracker.config import Config
from tracker.core.events import Notice
from tracker.server import listen, tls
from tracker.server.auth import Auth, bearer
from tracker.server.runtime import JobRuntime
from tracker.server.web import view
from tracker.server.web.metrics import Metrics
from tracker.status_json import as_json
from tracker_proto import limits
from tracker_proto.addresses import Address, split_list

_OPEN_PATHS = ("/healthz", "/login")
_STYLE, _SCRIPT, _PAGE, _LOGIN = (
    resources.files(__package__).joinpath(name).read_text("utf-8")
    for name in ("page.css", "page.js", "page.html", "login.html")
)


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
        self._session = secrets.token_urlsafe(32)  # So that the browser never keeps the token itself.
        self._cookie = ""
        self._view = ("", 0.0)
        app = web.Application(middlewares=[self._guard], client_max_size=16 * limits.KIB)
        app.add_routes(
            [
                web.get("/healthz", _plain(lambda: web.Response(text="ok\n"))),
                web.get("/login", _plain(lambda: _html(_LOGIN))),
                web.post("/login", self._log_in),
                web.get("/", _plain(lambda: _html(_PAGE))),
                web.get("/api/status", _plain(lambda: web.json_response(as_json(self._runtime().status())))),
                web.get("/metrics", _plain(self._render_metrics)),
                web.get("/page/job", _plain(self._job_view)),
                web.get("/page/log", self._log_view),
            ]
        )
        unheard = logging.Logger("tracker.web", logging.CRITICAL)  # aiohttp logs a traceback for each stray request.
        self._runner = web.AppRunner(app, access_log=None, logger=unheard, shutdown_timeout=0.2)

    async def open(self, host: str) -> str:
        """Returns the page's URL."""
        listener = listen.bind_plain(self._options.host, self._options.http_port or 0, "--http-port")
        port, secured = listener.getsockname()[1], tls.context(self._options)
        self._cookie = f"tracker-{port}"  # A browser sends a host's cookies to all its ports.
        await self._runner.setup()
        await web.SockSite(self._runner, listener, ssl_context=secured).start()
        return f"{'https' if secured else 'http'}://{Address(host, port)}/"

    async def close(self) -> None:
        await self._runner.cleanup()

    def notice(self, notice: Notice) -> None:
        self._metrics.notice(notice)

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        session = request.cookies.get(self._cookie, "").encode(errors="replace")
        token = bearer(request.headers.get("Authorization", ""))
        if (
            request.path in _OPEN_PATHS
            or hmac.compare_digest(session, self._session.encode())
            or self._auth.accepts(token)
        ):
            response = await handler(request)
        elif request.path == "/":
            response = _html(_LOGIN, 401)
        else:
            response = web.Response(status=401, text="Send the tracker's token as `Authorization: Bearer TOKEN`.\n")
        if response.status == 401:
            response.headers["WWW-Authenticate"] = "Bearer"
        response.headers.update(_HEADERS)
        return response

    async def _log_in(self, request: web.Request) -> web.Response:
        if not self._auth.accepts(str((await request.post()).get("token", ""))):
            return _html(_LOGIN.replace('role="alert" hidden', 'role="alert"'), 401)
        response = web.Response(status=303, headers={"Location": "./"})
        response.set_cookie(self._cookie, self._session, httponly=True, samesite="Strict", secure=request.secure)
        return response

    def _runtime(self) -> JobRuntime:
        if self._auth.runtime is None:
            raise web.HTTPServiceUnavailable(text="This tracker stands by; ask the leader.\n")
        return self._auth.runtime

    def _render_metrics(self) -> web.Response:
        return web.Response(body=self._metrics.render(), headers={"Content-Type": CONTENT_TYPE_LATEST})

    def _job_view(self) -> web.Response:
        """However many pages are open, they get at most a tenth of the tracker's time."""
        runtime, started = self._runtime(), time.monotonic()
        if started >= self._view[1]:
            text = json.dumps(view.job_view(runtime.status()), separators=(",", ":"))
            self._view = text, started + 10 * (time.monotonic() - started)
        return web.json_response(text=self._view[0])

    async def _log_view(self, request: web.Request) -> web.Response:
        try:
            after, ranks = int(request.query.get("after", 0)), set(map(int, split_list(request.query.get("ranks", ""))))
        except ValueError:
            raise web.HTTPBadRequest(text="Give ranks as numbers, as in 0, 3") from None
        return web.json_response(view.log_view(self._runtime().relay.history, after, ranks))


def _plain(respond: Callable[[], web.Response]) -> Handler:
    """For a route that needs nothing from the request."""

    async def handler(request: web.Request) -> web.Response:
        return respond()

    return handler


def _html(page: str, status: int = 200) -> web.Response:
    text = page.replace("<style></style>", f"<style>{_STYLE}</style>").replace(
        "<script></script>", f"<script>{_SCRIPT}</script>"
    )
    return web.Response(text=text, status=status, content_type="text/html")
